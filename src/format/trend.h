/*
 * trend.h
 *	  Whether a stream's backlog keeps returning to its baseline.
 */
#ifndef SR_FORMAT_TREND_H
#define SR_FORMAT_TREND_H

/* All zeroes is the initial state.  The caller serializes access. */
typedef struct Trend
{
	int64 last_min;	 /* the previous period's least backlog */
	int64 last_max;	 /* and its greatest */
	int64 low_level; /* the highest floor among low_periods */
	int low_periods; /* successive busy periods far below the baseline */
	int learned;	 /* busy periods spent on the first baseline */
	int strikes;	 /* periods without progress since the last return */
	int64 baseline;	 /* the backlog, in events, that counts as normal */
	bool firing;
} Trend;

extern void trend_observe(Trend *trend, int64 min_backlog, int64 max_backlog,
						  int64 published, bool pinned, int periods);

#endif
