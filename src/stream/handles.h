/*
 * handles.h
 *	  The small types through which others speak of a stream's shared state.
 */
#ifndef SR_STREAM_HANDLES_H
#define SR_STREAM_HANDLES_H

#include "format/state.h"

typedef struct StreamKey
{
	Oid database;
	Oid relid;
} StreamKey;

/* How far every consumer has acknowledged.  May be too low, never too high. */
typedef struct AckHorizon
{
	bool holds; /* the stream has consumers */
	Mark mark;	/* the first batch that one of them still needs */

	/* The void events from the mark on; unknown unless it starts there. */
	Range voids;
} AckHorizon;

/* What is safe to assume of consumers without looking. */
#define NOTHING_ACKNOWLEDGED ((AckHorizon){.holds = true})

#define UNSTORED_SLOTS 16

/*
 * The full ids of transactions that had events with no batch; see evict.c.
 */
typedef struct Unstored
{
	uint64 running[UNSTORED_SLOTS]; /* they had not ended when they lost one */
	uint64 overflow;				/* the highest such id that found no slot */
	uint64 evicted; /* the last to commit before the latest eviction */
} Unstored;

/* An amount of a stream's capacity. */
typedef struct Space
{
	int64 bytes; /* of batches as stored, without page headers */
	int64 events;
} Space;

#define UNLIMITED_SPACE ((Space){PG_INT64_MAX, PG_INT64_MAX})

/* Chunks of the memory pool. */
typedef struct Reservation
{
	int64 ring;
	int64 ids;
	int64 dedupe_ids; /* what those are for */
} Reservation;

static inline bool
space_fits(Space needed, Space room)
{
	return needed.bytes <= room.bytes && needed.events <= room.events;
}

#endif
