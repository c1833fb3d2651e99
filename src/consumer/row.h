/*
 * row.h
 *	  A row of the table of consumers, as a struct and as a tuple.
 */
#ifndef SR_CONSUMER_ROW_H
#define SR_CONSUMER_ROW_H

#include "access/htup.h"
#include "access/tupdesc.h"
#include "datatype/timestamp.h"
#include "format/state.h"
#include "read/partition.h"

#define ROW_COLUMNS 25

/* A consumer has a head row, perhaps a gaps row, and one per partition. */
#define PART_GAPS (-2)
#define PART_HEAD (-1)

/* The fixed-size columns of stream_ring._consumer. */
typedef struct ConsumerRow
{
	Oid stream;
	int32 part;

	/*
	 * A shared consumer uses these three differently in each kind of row.
	 *
	 * head: where its partitions started; nothing; the loss before that start.
	 *
	 * partition: its position; the events acknowledged or dead-lettered since
	 * the start; nothing.
	 *
	 * gaps: the stream's end at the last report of loss; the events reported
	 * since the start; the numbers then in use from the start to that end.
	 * Its counted_through is how many may have been reported in excess.
	 */
	int64 acked_seq;
	int64 done_events;
	int64 lost_events; /* before acked_seq */

	int64 counted_through; /* a seek back finds no new loss up to here */
	TimestampTz created_at;
	TimestampTz unread_since; /* no unacknowledged event is older */
	TimestampTz last_ack_at;  /* 0: never */
	double drain_rate;		  /* as of last_ack_at */

	/* Partitions only.  The last three describe the latest lease, if unacked.
	 */
	int64 lease;			  /* 0: none */
	TimestampTz leased_until; /* with no lease, the end of a retry delay */
	int64 lease_last_seq;
	int64 retry_through; /* events up to here come one at a time */
	int32 lease_events;
	int32 attempts;

	/* The head row only. */
	int32 partitions; /* 0: not shared */
	int32 max_attempts;
	Oid owner;
	bool skip_gaps;
	bool bury_as_owner; /* the stream's owner chose dead_letter */
} ConsumerRow;

typedef struct Row
{
	ConsumerRow f;
	const char *name;
	const char *dead_letter;
	const char *last_error;
	LossList *gaps;
	ItemPointerData tid; /* invalid until stored */
} Row;

extern HeapTuple row_to_tuple(TupleDesc desc, const Row *row);
extern void row_from_tuple(TupleDesc desc, HeapTuple tuple, Row *row);

extern Datum words_to_array(const void *words, size_t bytes);
extern int64 words_from_array(Datum array, void *words, size_t item_bytes,
							  int max_items);

#endif
