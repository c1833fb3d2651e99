/*
 * rows.h
 *	  The rows that say how far a consumer has come.
 */
#ifndef SR_CONSUMER_ROWS_H
#define SR_CONSUMER_ROWS_H

#include "board/event_order.h"
#include "consumer/definition.h"
#include "catalog/table.h"
#include "stream/state_copy.h"

/* A step that names more events is stored as several. */
#define MAX_STEP_EVENTS 200

#define MAX_ERROR_BYTES 1000

/* How fast events have been acknowledged. */
typedef struct Pace
{
	TimestampTz last_ack_at; /* 0: never */
	double drain_rate;		 /* as of then */
} Pace;

typedef struct ConsumerRow
{
	RowHead head;

	/*
	 * A run lasts from one creation or seek to the next.  This random number
	 * names it, and is 0 while the consumer has no stored position.
	 */
	int64 run;
	int64 acked_seq; /* if shared, its steps have what is done beyond this */
	int64 lost_events;
	int64 counted_through; /* a seek back finds no new loss up to here */
	TimestampTz created_at;
	TimestampTz unread_since; /* no unacknowledged event is older */
	Pace pace;

	int64 buried_events; /* in earlier runs */
	int64 redriven_events;
	int64 redriven_seq; /* a position in the dead-letter stream */
} ConsumerRow;

/* What a step says.  The numbers are stored, and are part of a dump. */
typedef enum StepKind
{
	STEP_FREE,	   /* nothing; its slot can be used again */
	STEP_GRANT,	   /* the lease has these events too, and lasts to until */
	STEP_EXTEND,   /* extend_lease has made the lease last to until */
	STEP_RETURN,   /* these events are under no lease */
	STEP_CLOSE,	   /* the same, and the lease has ended */
	STEP_SUMMARY,  /* what a fold has kept of other steps' sums */
	STEP_DELIVERY, /* a plain consumer was handed passed, which ends at number
					*/
	STEP_OLD,	   /* a partition of an earlier release; see convert.c */
	STEP_END, /* as STEP_CLOSE, and all the lease's events have left it too */
	STEP_TAKEOVER /* as STEP_CLOSE, by others than the lease's worker */
} StepKind;

#define StepEndsLease(step) \
	((step)->kind == STEP_CLOSE || (step)->kind >= STEP_END)

/* What steps add up to. */
typedef struct Tally
{
	int64 lost_events;
	int64 buried_events;
	int64 untold_events; /* lost, and for a claim to report; may be negative */
	Pace pace;
	TimestampTz failed_at; /* the latest failure, for the views */
	const char *error;
} Tally;

/*
 * One thing that has happened to a shared consumer; see ledger.c.  A plain
 * consumer has a single step, in slot 0, for its last delivery.
 */
typedef struct StepRow
{
	RowHead head;
	int32 slot; /* with the head, the row's identity */
	int64 run;
	int64 number; /* gives the order of a run's steps */
	int32 kind;
	bool folded; /* a fold wrote it, so it says nothing new */
	TimestampTz at;
	int32 pid;

	int64 lease;
	TimestampTz until;
	const char *worker;
	int64 missed; /* came with the first event of a grant */

	/*
	 * Arrays of bigint, with an element for each event; see step_events.  An
	 * event with seq 0 says only that the step has changed its line.
	 */
	Datum seqs;
	Datum lines;
	Datum tables; /* 0 if all would be zero */

	/*
	 * A seq_set of numbers for which the consumer no longer needs the stream:
	 * done, copied to the hold, given up, counted as lost, unwanted or unused.
	 */
	Datum passed;
	Tally tally;
} StepRow;

typedef struct StepEvent
{
	int64 seq;
	EventOrder order;
} StepEvent;

typedef struct GapRow
{
	RowHead head;
	Loss loss;
} GapRow;

/*
 * An event that a shared consumer has set aside.  Its identity is its line and
 * its seq.  Two kinds of row stand for no event: seq 0 is the snooze of a whole
 * key, and VERDICT_LOST marks where a key has lost missed events.
 */
typedef struct HeldRow
{
	RowHead head;
	EventOrder order;
	int64 seq;
	Retry retry;
	TimestampTz stored_at; /* when retry.at was chosen */
	const char *error;
	bool redriven;
	bool trimmed; /* before a dump, whose restore knows of no trim */
	int64 missed; /* the loss that it comes with, until it is acknowledged */

	/*
	 * Unless it is copied, the event is still needed in the stream, the row
	 * takes no bytes of the hold, and the last three columns are null.
	 */
	bool copied;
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
	Datum digest;  /* SHA-256 of its key, headers and payload */
	bool returned; /* a redrive of its key has given it back */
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
extern const Table step_table;
extern const Table gap_table;
extern const Table held_table;
extern const Table letter_table;
extern const Table *const all_tables[CONSUMER_TABLES];

extern RowHead rows_head(const Consumer *consumer);
extern void rows_store_consumer(Consumer *consumer);
extern void rows_delete(Tables *tables, const Definition *def);
extern bool rows_lock_copies(Oid stream, LOCKMODE mode, bool wait);
extern void rows_unlock_copies(Oid stream);
extern void rows_keep_copies(const Definition *def);

extern StepRow step_blank(const Consumer *consumer, int slot);
extern StepEvent *step_events(const StepRow *step, int *count);
extern void step_set_events(StepRow *step, const StepEvent *events, int count);
extern void tally_add(Tally *sum, const Tally *part);
extern bool tally_is_empty(const Tally *tally);

extern void gaps_explain(const Consumer *consumer, const StateCopy *copy,
						 Range lost, LossList *losses);
extern void gaps_load(Consumer *consumer, LossList *gaps);
extern void gaps_add(Consumer *consumer, const LossList *losses);

extern void pace_note(Pace *pace, int64 events, TimestampTz now);
extern double pace_decay(TimestampTz from, TimestampTz to);
extern const char *rows_clip_error(const char *error);
extern TimestampTz rows_deadline(TimestampTz stored_at, TimestampTz deadline,
								 TimestampTz now);

#endif
