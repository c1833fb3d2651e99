/*
 * catalog.h
 *	  The table of consumers.
 */
#ifndef SR_CATALOG_H
#define SR_CATALOG_H

#include "access/htup.h"
#include "stream/partition.h"
#include "stream/stream.h"
#include "utils/snapshot.h"

#define MAX_CONSUMERS 10000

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

typedef struct Consumer
{
	uint32 id; /* a hash of the name; never 0 */
	Row head;
	Row gaps; /* its gaps is never NULL */
	Row *parts;
} Consumer;

/* The table, open for one stream. */
typedef struct Catalog
{
	Relation table;
	Relation index; /* opened when needed */
	LOCKMODE lockmode;
	BlockNumber blocks;
	Oid stream;
} Catalog;

extern uint32 catalog_id(const char *name);
extern bool catalog_exists(void);
extern void catalog_open(Catalog *catalog, Oid stream, bool write);
extern void catalog_close(Catalog *catalog);

extern bool catalog_fetch(Catalog *catalog, const char *name, int part,
						  Row *row);
extern bool catalog_load(Catalog *catalog, const char *name,
						 Consumer *consumer);
extern void catalog_load_rest(Catalog *catalog, Consumer *consumer);
extern void catalog_peek_ahead(Catalog *catalog, Row *row);
extern List *catalog_load_all(Catalog *catalog);
extern List *catalog_latest_rows(Catalog *catalog, const char *name);
extern List *catalog_rows(Catalog *catalog, const char *name,
						  Snapshot snapshot);
extern int64 catalog_lowest_uncommitted(Catalog *catalog, const char **name);
extern void catalog_store(Catalog *catalog, Row *row);
extern void catalog_delete(Catalog *catalog, const char *name);

extern HeapTuple catalog_form(TupleDesc desc, const Row *row);
extern void catalog_deform(TupleDesc desc, HeapTuple tuple, Row *row);

extern Datum words_to_array(const void *words, size_t bytes);
extern int64 words_from_array(Datum array, void *words, size_t item_bytes,
							  int max_items);

#endif
