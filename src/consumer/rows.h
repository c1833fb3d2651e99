/*
 * rows.h
 *	  The rows that say how far a consumer has come.
 */
#ifndef SR_CONSUMER_ROWS_H
#define SR_CONSUMER_ROWS_H

#include "consumer/definition.h"
#include "consumer/hints.h"
#include "consumer/table.h"
#include "stream/state_copy.h"

/* How fast events have been acknowledged. */
typedef struct Pace
{
	TimestampTz last_ack_at; /* 0: never */
	double drain_rate;		 /* as of then */
} Pace;

/* What has become of an event that failed. */
typedef struct Retry
{
	int32 attempts;
	TimestampTz at;
	int64 letter_bytes; /* at least; 0 unless it failed alone */
	const char *error;
} Retry;

typedef struct ConsumerRow
{
	RowHead head;
	int64 run; /* see HintKey; 0 while the consumer has no stored position */
	int32 partitions;
	int64 acked_seq; /* if shared, no partition is behind this */
	int64 lost_events;
	int64 counted_through; /* a seek back finds no new loss up to here */
	TimestampTz created_at;
	TimestampTz unread_since; /* no unacknowledged event is older */
	Pace pace;

	int64 buried_events; /* in earlier runs */
	int64 redriven_events;
	int64 redriven_seq; /* a position in the dead-letter stream */

	/*
	 * Where the partitions were each time that their number changed: a bigint[]
	 * of that number and as many positions, over and over.
	 */
	Datum earlier_layouts;
} ConsumerRow;

/* A consumer that is not shared has one, for the lease on its last delivery. */
typedef struct PartitionRow
{
	RowHead head;
	int32 part;
	int64 acked_seq;	 /* its events up to here need the stream no longer */
	int64 floor_seq;	 /* and so were every partition's, up to here */
	int64 passed_events; /* acknowledged, held, buried or found lost */
	int64 buried_events;
	Pace pace;

	/* The stream had counted_events from the run's start to counted_seq. */
	int64 counted_seq;
	int64 counted_events;

	/* Loss of any partition that was recorded under this one's lock. */
	int64 lost_events;
	int64 lost_through;
	int64 unreported_events; /* no worker has been told of these */
	int64 unreported_after;

	/*
	 * The loss that a worker was told of with the partition's next event in the
	 * stream.  It comes with that event again, until that is acknowledged.
	 */
	int64 missed;

	/* The clock's latest reading at a write; see lease_follow_clock. */
	TimestampTz stored_at;

	/* The lease.  When it ends, only id is cleared. */
	struct
	{
		int64 id;
		int32 attempt;
		int32 pid;
		TimestampTz since;
		TimestampTz until;
		int64 through;
		int64 events;
		int64 line; /* 0 unless its events are from the hold */
		bool barrier;
		Datum seqs; /* a seq_set; a lease from release 1.0.0 has none */
	} lease;

	/* A count, so that others can tell if an open transaction has had one. */
	int64 barrier_leases;

	/* Failed events that could not be held, and so keep their place. */
	int64 retry_seq;	 /* the one that retry describes */
	int64 retry_through; /* those up to here come one at a time */
	Retry retry;

	/* The next event, if its key is held and the hold had no room for it. */
	int64 waiting_seq;
	int64 waiting_bytes; /* the room it needs, or those that kept their place */

	/* The latest failure, for the views. */
	TimestampTz failed_at;
	int32 failed_attempts;
	const char *failed_error;

	/* The sum of its part of the hold. */
	struct
	{
		int64 events;
		int64 bytes;
		int64 keys;
		int64 parked_keys;
		int32 parked_attempts; /* at least, of each parked event */
		TimestampTz due_at;	   /* the next retry; 0: none */
		TimestampTz since;	   /* no event is older */
		int64 first_seq;	   /* or lower */
	} held;
} PartitionRow;

typedef struct GapRow
{
	RowHead head;
	Loss loss;
} GapRow;

/* Where a held event stands in its line. */
typedef enum HeldPlace
{
	HELD_NEXT,
	HELD_PARKED, /* next, but out of attempts */
	HELD_BEHIND
} HeldPlace;

typedef struct HeldRow
{
	RowHead head;
	int32 part;
	int64 shelf; /* its run and partition in one, for quicker indexes */
	int64 line;	 /* the same for the events of one key; never 0 */
	int64 seq;
	int32 place;
	Retry retry;
	int64 diverted_by; /* the lease that passed over it, or 0 */
	bool redriven;
	int64 missed; /* as in PartitionRow */
	int64 bytes;
	TimestampTz published_at;
	int64 txn;
	bool last_in_txn;
	const char *key;
	Datum headers;
	Datum text; /* one of these has the payload, unless that was erased */
	Datum binary;
} HeldRow;

/*
 * A dead letter that the consumer has sent.  Releases before 1.2.0 kept no such
 * rows, so one with seq 0 stands for all letters up to its sent_at.
 */
typedef struct LetterRow
{
	RowHead head;
	int64 number; /* counts up; workers that overlap may use the same */
	int64 seq;	  /* of its event */
	TimestampTz sent_at;
	int64 key_hash;
	Datum digest; /* SHA-256 of its key, headers and payload */
} LetterRow;

/* An open consumer.  Lives on the caller's stack; an error needs no close. */
typedef struct Consumer
{
	Stream *stream;
	Definition def;
	ConsumerRow row;
	Tables tables;
} Consumer;

extern const Table consumer_table;
extern const Table partition_table;
extern const Table gap_table;
extern const Table held_table;
extern const Table letter_table;
extern const Table *const all_tables[TABLE_COUNT];

extern RowHead rows_head(const Consumer *consumer);
extern HintKey rows_hint_key(const Consumer *consumer);
extern void rows_store_consumer(Consumer *consumer);
extern void rows_delete(Tables *tables, const Definition *def);

extern void partition_blank(const Consumer *consumer, int part,
							PartitionRow *row);
extern void partition_fetch(Consumer *consumer, int part, PartitionRow *row);
extern Attention partition_attention(const PartitionRow *row);
extern void partition_store(Consumer *consumer, PartitionRow *row);
extern void partition_lose(Consumer *consumer, PartitionRow *row,
						   const LossList *losses);
extern void partition_pass_on_missed(PartitionRow *row);

extern void gaps_explain(const Consumer *consumer, const StateCopy *copy,
						 Range lost, LossList *losses);
extern void gaps_load(Consumer *consumer, LossList *gaps);
extern void gaps_add(Consumer *consumer, const LossList *losses);

extern void pace_note(Pace *pace, int64 events, TimestampTz now);
extern double pace_decay(TimestampTz from, TimestampTz to);
extern bool retry_is_exhausted(const Consumer *consumer, const Retry *retry);

#endif
