/*
 * trend.c
 *	  The rule behind the alert backlog_not_recovering.
 *
 * A healthy consumer catches up now and then, so a period is judged by its
 * floor, the least backlog seen in it, and peaks do not matter.  A period
 * whose floor is neither near the baseline nor on its way there is a strike.
 * Enough strikes fire the alert, and only a return to the baseline forgives
 * them.
 *
 * The baseline is learned from the first periods with traffic.  After that it
 * can fall but never rises, so neither a slow leak nor a plateau becomes
 * normal.
 */
#include "c.h"

#include "format/trend.h"

#define LEARNING_PERIODS 3
#define LOWERING_PERIODS 6
#define MIN_SLACK_EVENTS 16

/* A backlog is draining if it would be gone within this many periods. */
#define DRAINING_PERIODS 60

StaticAssertDecl(sizeof(Trend) <= 64,
				 "Trend is part of every stream's shared state");

/* How far a floor may lie above the baseline and still have returned to it. */
static int64
slack(const Trend *trend, int64 published)
{
	int64 events =
		Max(MIN_SLACK_EVENTS, Max(trend->baseline / 2, published / 10));

	/* Clearing takes more than not firing does, so that noise cannot flap. */
	return trend->firing ? events / 4 : events;
}

static void
adjust_baseline(Trend *trend, int64 min_backlog, int64 max_backlog,
				int64 published)
{
	if (trend->learned < LEARNING_PERIODS)
	{
		/*
		 * A consumer that took under half of the traffic shows nothing normal.
		 */
		if (max_backlog - trend->last_max <= published / 2)
			trend->baseline = Max(trend->baseline, min_backlog);
		trend->learned++;
		return;
	}

	if (min_backlog < trend->baseline / 2)
	{
		trend->low_level = Max(trend->low_level, min_backlog);
		if (++trend->low_periods < LOWERING_PERIODS)
			return;
		trend->baseline = trend->low_level;
	}
	trend->low_periods = 0;
	trend->low_level = 0;
}

static bool
is_draining(const Trend *trend, int64 min_backlog)
{
	int64 progress = trend->last_min - min_backlog;

	return progress > 0 &&
		   progress >= (min_backlog - trend->baseline) / DRAINING_PERIODS;
}

/*
 * Take in one period.  "pinned" says that the stream evicted unread events, or
 * dropped or rejected events; "periods" is how many strikes fire the alert.
 */
void
trend_observe(Trend *trend, int64 min_backlog, int64 max_backlog,
			  int64 published, bool pinned, int periods)
{
	/* A consumer that lost events but then caught up has only a gap to show. */
	bool at_capacity = pinned && min_backlog > 0;

	if (published > 0 && !pinned)
		adjust_baseline(trend, min_backlog, max_backlog, published);

	if (!at_capacity &&
		min_backlog - trend->baseline <= slack(trend, published))
	{
		trend->strikes = 0;
		trend->firing = false;
	}
	else if (!trend->firing &&
			 (at_capacity || !is_draining(trend, min_backlog)))
		trend->firing = ++trend->strikes >= periods;

	/* Whatever level follows trouble is not to be learned. */
	if (at_capacity || trend->firing)
		trend->learned = LEARNING_PERIODS;

	trend->last_min = min_backlog;
	trend->last_max = max_backlog;
}
