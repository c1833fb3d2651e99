/*
 * trial.c
 *	  Make a fixture, time a call against it, and check that the work was done.
 *
 * A sample is kept only if the server agrees with the clients' count: of events
 * added, for a call that writes, or of events settled, for one that drains.
 * Reads are checked as they arrive.
 */
#include "trial.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "event.h"
#include "load.h"
#include "programs.h"

#define STEP_LIMIT_SECONDS 300
#define FILL_CALL_BYTES 24000
#define MAX_FILL_ROUNDS 4000
#define WARM_UP_SHARE 0.15

/*
 * Leave a drained backlog's last events alone: too few remain for every
 * worker.
 */
#define DRAIN_SHARE 0.95

/* A connection for untimed commands. */
typedef struct Control
{
	const Driver *driver;
	void *connection;
	const Shape *shape;
} Control;

static Control
control_open(const Trial *trial)
{
	const Server *server = trial->entry->server;

	return (Control){server->driver, server_connect(server, &trial->shape),
					 &trial->shape};
}

/* Run commands, if there are any, and return the last one's number. */
static double
ask(const Control *control, const char *template)
{
	char *commands;
	double value;

	if (template == NULL)
		return 0;
	commands = shape_expand(control->shape, template);
	value = control->driver->ask(control->connection, commands);
	free(commands);
	return value;
}

/*
 * Put events in.  How many make a stream wrap depends on how they compress, so
 * a quarter of its raw size is added until it does.
 */
static void
fill(const Trial *trial, const Control *control)
{
	const Fixture *fixture = trial->entry->fixture;
	Shape shape = trial->shape;
	bool wrap = shape.fill == 0;
	int64_t events =
		wrap ? shape.max_bytes / shape.event_bytes * 21 / 20 : shape.fill;
	int64_t call_bytes =
		fixture->fill_bytes > 0 ? fixture->fill_bytes : FILL_CALL_BYTES;
	int64_t calls;
	Load *load;

	shape.clients = 1;
	shape.pace = 0;
	shape.async_commit = 1;
	shape.batch = Max(1, Min(call_bytes / shape.event_bytes, events));
	calls = (events + shape.batch - 1) / shape.batch;
	events = calls * shape.batch;

	load = load_open(trial->entry->server, fixture->fill, &shape, (Window){0});
	load_run(load, (Limit){.events = events * shape.streams});
	ask(control, control->driver->flush);
	for (int round = 0;
		 wrap && ask(control, fixture->retained) >= (double) events; round++)
	{
		int64_t more = (calls + 3) / 4 * shape.batch;

		if (round == MAX_FILL_ROUNDS)
			fail("%" PRId64 " events did not make the stream wrap", events);
		load_run(load, (Limit){.events = more * shape.streams});
		ask(control, control->driver->flush);
		events += more;
	}
}

static void
set_up(void *state)
{
	const Trial *trial = state;
	const Fixture *fixture = trial->entry->fixture;
	Control control = control_open(trial);

	if (trial->entry->call->kind == CALL_PGBENCH)
		pgbench_initialize(trial->entry->server, &trial->shape);
	ask(&control, fixture->create);
	if (fixture->fill != NULL)
		fill(trial, &control);
	ask(&control, fixture->ready);
	ask(&control, control.driver->settle);
}

static Window
find_window(const Control *control, const Fixture *fixture)
{
	int64_t last =
		(int64_t) ask(control, fixture->published) / control->shape->streams;

	return (Window){last - (int64_t) ask(control, fixture->retained), last};
}

/* The server's own count of the work that this entry does, or NULL. */
static const char *
work_counter(const Entry *entry)
{
	if (entry->call->kind == CALL_DRAINS)
		return entry->call->drained;
	if (entry->call->kind == CALL_PGBENCH ||
		(entry->call->kind == CALL_WRITES && entry->role != ROLE_CEILING))
		return entry->fixture->published;
	return NULL;
}

/* Warm up, then time the clients.  Adds the untimed events to *warm_events. */
static Tally
run_clients(const Trial *trial, const Control *control, Window window,
			int64_t *warm_events)
{
	const Entry *entry = trial->entry;
	const Shape *shape = &trial->shape;
	Load *load = load_open(entry->server, entry->call, shape, window);
	Limit warm = {.events = shape->warm_events};
	Limit timed = {shape->events > 0 ? 0 : trial->seconds, shape->events};
	int64_t backlog = 0;
	Tally tally;

	if (entry->call->kind == CALL_DRAINS)
		backlog =
			(int64_t) ((double) (window.last - window.after) * DRAIN_SHARE) *
			(entry->call->own_backlog ? shape->clients : 1);
	if (warm.events == 0 && shape->events == 0)
		warm = (Limit){trial->seconds * WARM_UP_SHARE,
					   (int64_t) ((double) backlog * WARM_UP_SHARE)};
	if (entry->follow != NULL && shape->followers > 0)
	{
		ask(control, entry->follow->before);
		load_start_followers(load, entry->server, entry->follow);
	}

	if (warm.seconds > 0 || warm.events > 0)
		*warm_events += load_run(load, warm).events;
	if (backlog > 0)
		timed.events = Max(1, backlog - *warm_events);
	ask(control, entry->call->gate);
	tally = load_run(load, timed);
	load_acknowledge(load);
	return tally;
}

static Sample
make_sample(const Shape *shape, Tally tally, double gauge_before,
			double gauge_after)
{
	double events = (double) tally.events;
	double event_bytes = event_mean_bytes(shape);
	double growth = (gauge_after - gauge_before) / events;
	double *latencies = tally.latencies;

	return (Sample){{
		[METRIC_RATE] = events / tally.seconds,
		[METRIC_EVENT_TIME] = 1e6 * tally.seconds / events,
		[METRIC_BYTE_TIME] = 1e9 * tally.seconds / events / event_bytes,
		[METRIC_CALL_TIME] = 1e3 * tally.seconds * (double) shape->clients /
							 (double) tally.calls,
		[METRIC_P50] =
			latencies ? 1e6 * percentile(latencies, (size_t) tally.calls, 0.5)
					  : NAN,
		[METRIC_P99] =
			latencies ? 1e6 * percentile(latencies, (size_t) tally.calls, 0.99)
					  : NAN,
		[METRIC_GROWTH] = growth / event_bytes,
		[METRIC_FRAMING] = growth - event_bytes,
		[METRIC_GAUGE] = gauge_after,
	}};
}

/* Run commands on a connection that stays open until the step ends. */
static void
hold_open(const Trial *trial, const char *commands)
{
	Control holder = control_open(trial);

	ask(&holder, commands);
}

static void
measure(void *state)
{
	Trial *trial = state;
	const Entry *entry = trial->entry;
	const char *counter = work_counter(entry);
	Control control = control_open(trial);
	Window window = {0};
	int64_t events = 0;
	int64_t counted;
	double gauge;
	Tally tally;

	/* Ask everything before a restart, so that the timed call is the first. */
	ask(&control, entry->call->before);
	if (entry->call->kind == CALL_READS || entry->call->kind == CALL_DRAINS ||
		entry->follow != NULL)
		window = find_window(&control, entry->fixture);
	counted = -(int64_t) ask(&control, counter);
	gauge = ask(&control, entry->gauge);
	if (trial->shape.restart)
	{
		restart_postgres();
		control = control_open(trial);
	}
	if (trial->shape.old_snapshot)
		hold_open(
			trial,
			"BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class");
	if (entry->call->beside != NULL)
		hold_open(trial, entry->call->beside);
	if (trial->shape.wal_rate > 0)
	{
		if (control.driver->throttle == NULL)
			fail("only PostgreSQL's log can be throttled");
		ask(&control, control.driver->throttle);
	}

	if (entry->call->kind == CALL_PGBENCH)
		tally = pgbench_run(entry->server, &trial->shape, trial->seconds);
	else
		tally = run_clients(trial, &control, window, &events);
	events += tally.events;
	if (tally.events == 0)
		fail("the calls moved no events");

	if (trial->shape.async_commit)
		ask(&control, control.driver->flush);
	counted += (int64_t) ask(&control, counter);
	if (counter != NULL && counted != events)
		fail("the clients moved %" PRId64
			 " events, but the server counts %" PRId64,
			 events, counted);
	trial->sample =
		make_sample(&trial->shape, tally, gauge, ask(&control, entry->gauge));
	if (entry->p50 != NULL)
	{
		trial->sample.metrics[METRIC_P50] = ask(&control, entry->p50);
		trial->sample.metrics[METRIC_P99] = ask(&control, entry->p99);
	}
}

static void
tear_down(void *state)
{
	Control control = control_open(state);

	ask(&control, control.driver->reset);
}

static bool
run_step(Trial *trial, void (*step)(void *))
{
	return run_isolated(step, trial, sizeof(Trial),
						STEP_LIMIT_SECONDS + 2 * (unsigned) trial->seconds,
						trial->error);
}

bool
trial_set_up(Trial *trial)
{
	return run_step(trial, set_up);
}

bool
trial_measure(Trial *trial)
{
	return run_step(trial, measure);
}

bool
trial_tear_down(Trial *trial)
{
	return run_step(trial, tear_down);
}
