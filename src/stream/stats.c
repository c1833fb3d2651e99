/*
 * stats.c
 *	  A stream's measurements since the server started.
 *
 * All of it has a fixed size and none of it is logged.  Callers hold the
 * stream's state lock.
 */
#include "postgres.h"

#include "stream/stats.h"
#include "utils/timestamp.h"

int stats_recovery_periods;

static void
start_period(Stats *stats, int64 backlog, TimestampTz now)
{
	stats->backlog.current =
		(Period){now, backlog, backlog, stats->traffic.total.events, 0};
}

/* The caller has zeroed the struct. */
void
stats_init(Stats *stats)
{
	start_period(stats, 0, GetCurrentTimestamp());
	/* Nothing is known of the backlog until it is first seen. */
	stats->backlog.current.min_backlog = PG_INT64_MAX;
}

/*
 * A clock that has stepped back would leave the rates stuck, so they start
 * afresh.
 */
static int64
current_second(Traffic *traffic, TimestampTz now)
{
	if (now / USECS_PER_SEC < traffic->second - 1)
	{
		traffic->second = 0;
		traffic->since = now;
	}
	return Max(now / USECS_PER_SEC, traffic->second);
}

static inline void
add_flow(Flow *sum, const Flow *flow)
{
	sum->events += flow->events;
	sum->bytes += flow->bytes;
}

/*
 * A backfill goes as fast as the consumers let it, whatever the stream's size.
 * So it counts in the rates, but not in what the stream is sized by.
 */
void
stats_published(Traffic *traffic, const Flow *flow, bool is_backfill,
				TimestampTz now)
{
	int64 second = current_second(traffic, now);
	int64 day = second / SECS_PER_DAY;
	Flow *peak = &traffic->peak[day % 2];

	if (second != traffic->second)
	{
		for (int64 s = Max(traffic->second + 1, second - RATE_SECONDS + 1);
			 s <= second; s++)
			traffic->seconds[s % RATE_SECONDS] = (Flow){0, 0};
		for (int64 d = Max(traffic->second / SECS_PER_DAY + 1, day - 1);
			 d <= day; d++)
			traffic->peak[d % 2] = (Flow){0, 0};
		if (traffic->total.events == 0)
			traffic->since = now;
		traffic->second = second;
		traffic->latest = (Flow){0, 0};
	}
	add_flow(&traffic->seconds[second % RATE_SECONDS], flow);
	add_flow(&traffic->total, flow);
	if (is_backfill)
		return;

	traffic->active_seconds += traffic->latest.events == 0;
	add_flow(&traffic->latest, flow);
	add_flow(&traffic->measured, flow);
	peak->events = Max(peak->events, traffic->latest.events);
	peak->bytes = Max(peak->bytes, traffic->latest.bytes);
	traffic->batches++;
}

/* The busiest second of today and yesterday. */
Flow
stats_peak(const Traffic *traffic, TimestampTz now)
{
	int64 last_day = traffic->second / SECS_PER_DAY;
	Flow peak = {0, 0};

	for (int64 day = Max(now / USECS_PER_DAY, last_day) - 1; day <= last_day;
		 day++)
	{
		peak.events = Max(peak.events, traffic->peak[day & 1].events);
		peak.bytes = Max(peak.bytes, traffic->peak[day & 1].bytes);
	}
	return peak;
}

/* Events and bytes per second, over the last RATE_SECONDS. */
void
stats_rates(const Traffic *traffic, TimestampTz now, double *events,
			double *bytes)
{
	int64 first = Max(now / USECS_PER_SEC, traffic->second) - RATE_SECONDS + 1;
	double seconds =
		Max(1.0, (double) (now - Max(first * USECS_PER_SEC, traffic->since)) /
					 USECS_PER_SEC);

	*events = *bytes = 0;
	for (int64 s = first; s <= traffic->second; s++)
	{
		*events += (double) traffic->seconds[s % RATE_SECONDS].events / seconds;
		*bytes += (double) traffic->seconds[s % RATE_SECONDS].bytes / seconds;
	}
}

static void
observe_backlog(Period *period, int64 low, int64 high)
{
	period->min_backlog = Min(period->min_backlog, low);
	period->max_backlog = Max(period->max_backlog, high);
}

/* The backlog is at its highest just before an ack, and lowest just after. */
void
stats_acked(Backlog *backlog, uint32 consumer, int64 events, int64 lag_after)
{
	if (backlog->slowest != 0 && backlog->slowest != consumer)
		return;
	observe_backlog(&backlog->current, lag_after, lag_after + events);
	backlog->current.drained += events;
}

void
stats_close_period(Stats *stats, uint32 slowest, int64 events, int64 pressure,
				   TimestampTz now)
{
	Backlog *backlog = &stats->backlog;
	Period *period = &backlog->history[backlog->periods % HISTORY_PERIODS];

	*period = backlog->current;
	observe_backlog(period, events, events);
	period->published = stats->traffic.total.events - period->published;
	trend_observe(&backlog->trend, period->min_backlog, period->max_backlog,
				  period->published,
				  backlog->periods > 0 && pressure > backlog->pressure,
				  stats_recovery_periods);
	if (!backlog->trend.firing)
		backlog->firing_since = 0;
	else if (backlog->firing_since == 0)
		backlog->firing_since = now;

	backlog->periods++;
	backlog->slowest = slowest;
	backlog->pressure = pressure;
	start_period(stats, events, now);
}
