/*
 * stats.h
 *	  A stream's measurements since the server started.
 */
#ifndef SR_STREAM_STATS_H
#define SR_STREAM_STATS_H

#include "datatype/timestamp.h"
#include "format/state.h"
#include "format/trend.h"
#include "storage/lwlock.h"

#define RATE_SECONDS 10
#define HISTORY_PERIODS 60

typedef struct Flow
{
	int64 events;
	int64 bytes; /* with all framing */
} Flow;

typedef struct Traffic
{
	TimestampTz since;
	int64 second;				/* of the latest publish */
	Flow seconds[RATE_SECONDS]; /* indexed by second, modulo */
	Flow total;

	/* What a stream is sized by, which leaves out backfills. */
	Flow latest;  /* in that second */
	Flow peak[2]; /* indexed by day, modulo */
	Flow measured;
	int64 batches;
	int64 active_seconds;
} Traffic;

typedef struct Period
{
	TimestampTz start;
	int64 min_backlog;
	int64 max_backlog;
	int64 published;
	int64 drained;
} Period;

typedef struct Backlog
{
	uint32 slowest; /* the consumer whose acks count; 0: any */
	Period current; /* its published is the total at its start */
	int64 pressure; /* events lost or refused, in all, at its start */
	int64 periods;
	Period history[HISTORY_PERIODS];
	Trend trend;
	TimestampTz firing_since;
} Backlog;

/* Those who read with a position of their own, taken together. */
typedef struct Readers
{
	int64 age;	   /* microseconds plus one; 0 until someone reads */
	RangeSet gaps; /* the numbers that any of them missed */
	TimestampTz last_gap_at;
} Readers;

/* Under the stream's state lock, but for Readers.age. */
typedef struct Stats
{
	Traffic traffic;
	Backlog backlog;
	Readers readers;
} Stats;

extern int stats_recovery_periods;

extern void stats_init(Stats *stats);
extern void stats_published(Traffic *traffic, const Flow *flow,
							bool is_backfill, TimestampTz now);
extern Flow stats_peak(const Traffic *traffic, TimestampTz now);
extern void stats_rates(const Traffic *traffic, TimestampTz now, double *events,
						double *bytes);
extern void stats_acked(Backlog *backlog, uint32 consumer, int64 events,
						int64 lag_after);
extern void stats_close_period(Stats *stats, uint32 slowest, int64 events,
							   int64 pressure, TimestampTz now);

#endif
