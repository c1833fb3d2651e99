/*
 * trend.c
 *	  Feeds seeded backlog traces of each shape to the rule behind
 *	  backlog_not_recovering.  SEED repeats a run.
 *
 * Every trace begins with a healthy stretch at a random rate and level.
 */
#include "postgres_fe.h"

#include "common/pg_prng.h"

#include "format/trend.h"

#define TRACES 2000
#define PERIODS 3

typedef struct Trace
{
	Trend trend;
	int periods;  /* the setting recovery_periods */
	int64 rate;	  /* events published in a period */
	int64 level;  /* the healthy floor */
	bool flapped; /* the alert has cleared at some time */
	bool ever_fired;
} Trace;

static pg_prng_state prng;

static int64
between(int64 low, int64 high)
{
	return (int64) pg_prng_uint64_range(&prng, low, high);
}

/* Within a fifth of the value. */
static int64
noisy(int64 value)
{
	return between(value - value / 5, value + value / 5);
}

static bool
observe(Trace *trace, int64 min_backlog, int64 max_backlog, int64 published,
		bool pinned)
{
	bool was_firing = trace->trend.firing;

	trend_observe(&trace->trend, min_backlog, max_backlog, published, pinned,
				  trace->periods);
	trace->ever_fired |= trace->trend.firing;
	trace->flapped |= was_firing && !trace->trend.firing;
	return trace->trend.firing;
}

/* A period of ordinary traffic, with the floor "excess" above the healthy one.
 */
static bool
period(Trace *trace, int64 excess)
{
	int64 min_backlog = noisy(trace->level) + excess;

	return observe(trace, min_backlog, min_backlog + noisy(trace->rate / 20),
				   noisy(trace->rate), false);
}

static bool
hold(Trace *trace, int64 excess, int periods)
{
	for (int i = 0; i < periods; i++)
		period(trace, excess);
	return trace->trend.firing;
}

static void
idle(Trace *trace, int64 backlog, int periods)
{
	for (int i = 0; i < periods; i++)
		observe(trace, backlog, backlog, 0, false);
}

static Trace
new_trace(void)
{
	Trace trace = {.periods = PERIODS,
				   .rate = between(100, (int64) 1 << between(8, 30))};

	trace.level = between(0, 1) ? 0 : between(0, trace.rate / 2);
	return trace;
}

static Trace
healthy_trace(void)
{
	Trace trace = new_trace();

	idle(&trace, 0, between(0, 10));
	hold(&trace, 0, between(6, 30));
	return trace;
}

static bool
steady_backlog_is_quiet(void)
{
	Trace trace = healthy_trace();

	hold(&trace, 0, 500);
	return !trace.ever_fired;
}

static bool
steady_backlog_found_at_start_is_quiet(void)
{
	Trace trace = new_trace();
	int64 backlog = trace.rate * between(1, 1000);

	for (int i = 0; i < 200; i++)
		period(&trace, backlog + between(0, trace.rate / 10));
	return !trace.ever_fired;
}

static bool
pause_in_traffic_is_quiet(void)
{
	Trace trace = healthy_trace();

	idle(&trace, 0, between(1, 100));
	hold(&trace, 0, 20);
	return !trace.ever_fired;
}

static bool
draining_bursts_are_quiet(void)
{
	Trace trace = healthy_trace();

	for (int burst = 0; burst < 5; burst++)
	{
		int64 drain = noisy(trace.rate);
		int64 excess = drain * between(1, 40);

		observe(&trace, trace.level, trace.level + excess, trace.rate + excess,
				false);
		for (; excess > 0; excess -= noisy(drain))
			period(&trace, excess);
		hold(&trace, 0, between(1, 5));
	}
	return !trace.ever_fired;
}

static bool
overflow_that_drains_is_quiet(void)
{
	Trace trace = healthy_trace();

	for (int i = 0; i < 20; i++)
		observe(&trace, 0, trace.rate / 2, trace.rate, true);
	return !trace.ever_fired;
}

static bool
leak_fires(Trace *trace, int percent, int within_periods)
{
	for (int i = 1; i <= within_periods; i++)
		period(trace, i * trace->rate * percent / 100);
	return trace->trend.firing && !trace->flapped;
}

static bool
slow_leak_fires(void)
{
	Trace trace = healthy_trace();

	return leak_fires(&trace, 1, 80);
}

static bool
leak_from_the_start_fires(void)
{
	Trace trace = new_trace();

	return leak_fires(&trace, between(20, 100), 15);
}

static bool
dead_consumer_fires_on_time(void)
{
	Trace trace = healthy_trace();

	trace.periods = between(1, 10);
	for (int i = 1; i < trace.periods; i++)
		period(&trace, i * trace.rate);
	return !trace.ever_fired && period(&trace, trace.periods * trace.rate);
}

static bool
backlog_left_by_a_stopped_publisher_fires(void)
{
	Trace trace = healthy_trace();

	idle(&trace, 2 * trace.rate, PERIODS);
	return trace.trend.firing;
}

static bool
pinned_backlog_fires(void)
{
	Trace trace = between(0, 1) ? healthy_trace() : new_trace();
	int64 capacity = between(2, 100 * trace.rate);

	for (int i = 1; i <= 100; i++)
	{
		if (observe(&trace, between(capacity / 2, capacity), capacity,
					noisy(trace.rate), true) != (i >= PERIODS))
			return false;
	}
	return true;
}

static bool
plateau_is_never_adopted(void)
{
	Trace trace = healthy_trace();
	int64 excess = trace.rate * between(2, 100);
	int64 baseline = trace.trend.baseline;

	return hold(&trace, excess, 12) && hold(&trace, excess, 500) &&
		   !trace.flapped && trace.trend.baseline <= baseline;
}

static bool
plateau_after_early_trouble_is_never_adopted(void)
{
	Trace trace = new_trace();

	return leak_fires(&trace, 100, 5) && hold(&trace, 5 * trace.rate, 100) &&
		   !trace.flapped;
}

static bool
rising_sawtooth_fires(void)
{
	Trace trace = healthy_trace();

	for (int i = 1; i <= PERIODS; i++)
	{
		period(&trace, (2 * i + 2) * trace.rate);
		period(&trace, 2 * i * trace.rate);
	}
	return trace.trend.firing;
}

static bool
recovery_clears(void)
{
	Trace trace = healthy_trace();

	if (!leak_fires(&trace, 100, 10))
		return false;
	for (int i = 9; i >= 2; i--)
	{
		if (!period(&trace, i * trace.rate))
			return false;
	}
	if (observe(&trace, trace.trend.baseline, 2 * trace.rate, trace.rate,
				false) ||
		hold(&trace, 0, 20))
		return false;
	trace.flapped = false;
	return leak_fires(&trace, 100, PERIODS);
}

static bool
baseline_follows_an_improvement(void)
{
	Trace trace = new_trace();
	int64 backlog = 50 * trace.rate;

	hold(&trace, backlog, 10);
	hold(&trace, 0, 10);
	return !trace.ever_fired && hold(&trace, backlog, 12);
}

static const struct
{
	bool (*holds)(void);
	const char *name;
} shapes[] = {
	{steady_backlog_is_quiet, "quiet on a steady backlog"},
	{steady_backlog_found_at_start_is_quiet,
	 "quiet on a large steady backlog that a restart finds"},
	{pause_in_traffic_is_quiet, "quiet when traffic pauses and resumes"},
	{draining_bursts_are_quiet, "quiet on bursts that drain"},
	{overflow_that_drains_is_quiet,
	 "quiet on overflow if the consumer then catches up"},
	{slow_leak_fires, "fires on a leak of 1%, without flapping"},
	{leak_from_the_start_fires, "fires on a leak that is there from the start"},
	{dead_consumer_fires_on_time,
	 "fires after exactly recovery_periods on a dead consumer"},
	{backlog_left_by_a_stopped_publisher_fires,
	 "fires on a backlog that stays with no traffic"},
	{pinned_backlog_fires, "fires on a backlog pinned at capacity"},
	{plateau_is_never_adopted, "never adopts a raised level"},
	{plateau_after_early_trouble_is_never_adopted,
	 "never adopts a level reached before any was learned"},
	{rising_sawtooth_fires, "fires on bursts that only partly drain"},
	{recovery_clears, "clears on recovery, no sooner, and can fire again"},
	{baseline_follows_an_improvement,
	 "lowers the baseline when the backlog improves"},
};

int
main(void)
{
	const char *given = getenv("SEED");
	uint64 seed = given ? strtoull(given, NULL, 10) : 1;
	int failed_shapes = 0;

	printf("1..%zu\n# SEED=" UINT64_FORMAT "\n", lengthof(shapes), seed);
	for (size_t i = 0; i < lengthof(shapes); i++)
	{
		int failures = 0;

		pg_prng_seed(&prng, seed + i);
		for (int trace = 0; trace < TRACES; trace++)
			failures += !shapes[i].holds();
		printf("%s %zu - %s\n", failures ? "not ok" : "ok", i + 1,
			   shapes[i].name);
		if (failures)
		{
			printf("# %d of %d traces failed\n", failures, TRACES);
			failed_shapes++;
		}
	}
	return failed_shapes > 0;
}
