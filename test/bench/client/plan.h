/*
 * plan.h
 *	  The vocabulary in which the benchmark is written down.
 *
 * A row is one kind of work, and each of its entries is one system doing it: a
 * call, repeated against a fixture on a server.  One timed run of an entry is
 * a trial, and gives a sample.  A row's figures judge its samples against
 * targets.
 */
#ifndef BENCH_PLAN_H
#define BENCH_PLAN_H

#include "driver.h"

#define MAX_ENTRIES 40
#define MAX_FIGURES 2
#define MAX_AXIS_VALUES 8

/* What a call works on: a stream, a table or a queue. */
typedef struct Fixture
{
	const char *create;
	const Call *fill;	   /* puts events in beforehand */
	const char *ready;	   /* run after the fill */
	const char *published; /* the number of events ever added */
	const char *retained;  /* the number that the first stream still holds */

	/* payload in one call of the fill; zero for a usual batch */
	int64_t fill_bytes;
} Fixture;

typedef enum Role
{
	ROLE_NONE,
	ROLE_SUBJECT,  /* stream_ring; of several, the worst is judged */
	ROLE_PEER,	   /* a rival; of several, the best counts */
	ROLE_BASELINE, /* the same work without the thing under test */
	ROLE_CEILING,  /* the same call to a function that does nothing */
	ROLE_REPORTED, /* shown, and not judged */
} Role;

typedef struct Entry
{
	const char *label;
	Role role;
	const Server *server;
	const Fixture *fixture;
	const Call *call;
	const Call *follow; /* what the shape's followers repeat */
	const char *gauge;	/* a number read before and after the timing */

	/* where the server notes the latencies: their p50 and p99 in microseconds
	 */
	const char *p50;
	const char *p99;

	Shape shape;
} Entry;

typedef enum Metric
{
	METRIC_RATE,
	METRIC_EVENT_TIME,
	METRIC_BYTE_TIME,
	METRIC_CALL_TIME,
	METRIC_P50,
	METRIC_P99,
	METRIC_GROWTH,	/* of the gauge, per payload byte */
	METRIC_FRAMING, /* the gauge's growth per event, less the payload */
	METRIC_GAUGE,	/* its last value */
	METRIC_COUNT
} Metric;

typedef struct Sample
{
	double metrics[METRIC_COUNT];
} Sample;

typedef struct Figure
{
	const char *title;
	Metric metric;
	Role against;  /* the divisor; ROLE_NONE judges the value itself */
	double target; /* least for a rate, most for a cost; zero for none */
	bool added;	   /* subtract the baseline from every entry first */
} Figure;

typedef struct Row
{
	const char *name;
	Shape shape;
	Entry entries[MAX_ENTRIES];
	Figure figures[MAX_FIGURES];
	bool shared; /* the first entry's fixture is made once, and serves all */
	bool exact;	 /* it counts bytes, so one round is enough */
	double time_share; /* of --seconds; zero for all of it */

	/*
	 * A sweep has no figures; it runs once for each value of one field of the
	 * shape.
	 */
	const char *axis;
	int64_t values[MAX_AXIS_VALUES];
} Row;

/* Each ends with a row that has no name. */
extern const Row comparison_rows[];
extern const Row sweep_rows[];

#endif /* BENCH_PLAN_H */
