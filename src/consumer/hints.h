/*
 * hints.h
 *	  What is already known of a shared consumer's partitions.
 */
#ifndef SR_CONSUMER_HINTS_H
#define SR_CONSUMER_HINTS_H

#include "datatype/timestamp.h"

#define NOTHING_KNOWN (-1)

/* A run lasts from one creation, seek or change of partitions to the next. */
typedef struct HintKey
{
	Oid database;
	Oid stream;
	int64 run;
} HintKey;

/*
 * When a partition may need a claim for anything but new events.  These are
 * facts of its row, which a claim judges by the settings of its own time.
 */
typedef struct Attention
{
	TimestampTz due_at;
	TimestampTz held_since; /* no held event is older */
	int64 held_first_seq;	/* or has a lower number */
	int32 parked_attempts;	/* no parked event has fewer */
	TimestampTz stored_at;	/* the row was written no later */
} Attention;

#define NO_ATTENTION \
	((Attention){DT_NOEND, DT_NOEND, PG_INT64_MAX, PG_INT32_MAX, 0})

typedef struct Hint
{
	int64 done_seq;		 /* its events up to here are done, and committed */
	Attention attention; /* never less urgent than its row would say */
	uint64 stamp;		 /* changes whenever its row is written */
} Hint;

extern void hints_request_shmem(void);
extern void hints_init_shmem(void);

extern void hints_load(HintKey key, int partitions, Hint *hints);
extern void hints_advance(HintKey key, int partitions, const Hint *hints);
extern void hints_row_written(HintKey key, int part, Attention attention);
extern void hints_row_read(HintKey key, int part, uint64 stamp,
						   Attention attention);

#endif
