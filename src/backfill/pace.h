/*
 * pace.h
 *	  How much a backfill may publish without costing a consumer an event.
 */
#ifndef SR_BACKFILL_PACE_H
#define SR_BACKFILL_PACE_H

#include "datatype/timestamp.h"
#include "stream/state_copy.h"

#define STALLED_COMMIT "a commit that has stalled"

/* What one call of backfill has published, and how it has fared. */
typedef struct Pacing
{
	TimestampTz began;
	int64 events; /* published so far */
	int64 bytes;
	bool warned;
	int64 next_events; /* the most that a chunk should read; 0: no limit */

	/* How often in succession the next row has changed, and its last writer. */
	int changes;
	TransactionId changed_by;
} Pacing;

/* What the slowest consumer has yet to take. */
typedef struct PacedBacklog
{
	const char *blame; /* what to wait for; NULL: no consumer */
	Lag lag;
	Mark head; /* the stream's, when this was measured */
} PacedBacklog;

/* What the next chunk may have. */
typedef struct Allowance
{
	int64 events;
	int64 bytes;
	const char *held_up_by; /* if it may have nothing for now */
	PacedBacklog backlog;
} Allowance;

extern Allowance pace_allow(Pacing *pace, Stream *stream);
extern const char *pace_confirm(const Allowance *allowance, Stream *stream,
								int64 events, int64 bytes);

#endif
