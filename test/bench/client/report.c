/*
 * report.c
 *	  Results as Markdown on stdout, and as tab-separated files.
 *
 * A value is the median of its rounds, and its spread is half the range of the
 * middle half of them.  A ratio is taken within each round, so that a drift in
 * the machine's speed cancels.  A figure gets no verdict unless every entry
 * that it depends on succeeded.
 */
#include "report.h"

#include <inttypes.h>
#include <math.h>

static const struct
{
	const char *column;
	const char *unit;
} metrics[METRIC_COUNT] = {
	[METRIC_RATE] = {"events_per_second", "/s"},
	[METRIC_EVENT_TIME] = {"us_per_event", " µs"},
	[METRIC_BYTE_TIME] = {"ns_per_byte", " ns"},
	[METRIC_CALL_TIME] = {"ms_per_call", " ms"},
	[METRIC_P50] = {"p50_us", " µs"},
	[METRIC_P99] = {"p99_us", " µs"},
	[METRIC_GROWTH] = {"growth_per_payload_byte", "x payload"},
	[METRIC_FRAMING] = {"framing_bytes", " B"},
	[METRIC_GAUGE] = {"gauge", ""},
};

typedef struct Value
{
	const char *label; /* NULL if there is no value */
	double median;
	double spread;
	double rounds[MAX_ROUNDS];
	int count;
} Value;

static bool
higher_is_better(Metric metric)
{
	return metric == METRIC_RATE;
}

/* Would one of these samples' metrics mean anything? */
static bool
is_measured(const Outcome *outcome, Metric metric)
{
	bool of_gauge = metric == METRIC_GROWTH || metric == METRIC_FRAMING ||
					metric == METRIC_GAUGE;
	bool of_events = metric == METRIC_EVENT_TIME || metric == METRIC_BYTE_TIME;

	if (outcome->error[0] != '\0' || isnan(outcome->samples[0].metrics[metric]))
		return false;
	if (of_gauge)
		return outcome->entry->gauge != NULL;
	return !of_events || outcome->entry->call->kind != CALL_ASKS;
}

static Value
with_median(Value value)
{
	Value sorted = value;
	int quarter = value.count / 4;

	value.median = percentile(sorted.rounds, (size_t) value.count, 0.5);
	value.spread =
		(sorted.rounds[value.count - 1 - quarter] - sorted.rounds[quarter]) / 2;
	return value;
}

/* base, if given, is subtracted round by round. */
static Value
summarize(const Outcome *outcome, Metric metric, const Value *base)
{
	Value value = {.label = outcome->entry->label, .count = outcome->rounds};

	if (!is_measured(outcome, metric))
		return (Value){0};
	for (int i = 0; i < value.count; i++)
		value.rounds[i] =
			outcome->samples[i].metrics[metric] - (base ? base->rounds[i] : 0);
	return with_median(value);
}

/*
 * The worst subject, or the best entry of another role; none if one of them
 * failed.
 */
static Value
representative(const Result *result, Role role, Metric metric,
			   const Value *base)
{
	bool want_highest = higher_is_better(metric) != (role == ROLE_SUBJECT);
	Value chosen = {0};

	for (int i = 0; i < result->count; i++)
	{
		Value value;

		if (result->outcomes[i].entry->role != role)
			continue;
		value = summarize(&result->outcomes[i], metric, base);
		if (value.label == NULL)
			return value;
		if (chosen.label == NULL ||
			(value.median > chosen.median) == want_highest)
			chosen = value;
	}
	return chosen;
}

static void
print_spread(Value value)
{
	if (value.spread > 0)
		printf(" ±%.0f%%", 100 * value.spread / fabs(value.median));
}

static void
print_value(Value value, Metric metric)
{
	double size = fabs(value.median);

	if (metric == METRIC_RATE && size >= 1e4)
		printf(size >= 1e6 ? "%.2fM" : "%.1fk",
			   value.median / (size >= 1e6 ? 1e6 : 1e3));
	else if (metric == METRIC_GROWTH)
		printf("%.4f", value.median);
	else
		printf(size >= 100 ? "%.0f" : "%.3g", value.median);
	fputs(metrics[metric].unit, stdout);
	print_spread(value);
}

/* A cell with every entry whose role is in the mask, labelled if need be. */
static void
print_entries(const Result *result, unsigned roles, bool labelled,
			  Metric metric, const Value *base)
{
	const char *separator = " ";

	for (int i = 0; i < result->count; i++)
	{
		const Outcome *outcome = &result->outcomes[i];
		Role role = outcome->entry->role;
		Value value =
			summarize(outcome, metric, role == ROLE_BASELINE ? NULL : base);

		if ((roles & 1U << role) == 0)
			continue;
		fputs(separator, stdout);
		separator = "; ";
		if (labelled)
			printf("%s ", outcome->entry->label);
		if (value.label != NULL)
			print_value(value, metric);
		else
			fputs("failed", stdout);
	}
	fputs(" |", stdout);
}

/* A ratio as a speed-up, whether the metric is a rate or a cost. */
static double
speedup(Metric metric, double ratio)
{
	if (!(ratio > 0))
		return NAN;
	return higher_is_better(metric) ? ratio : 1 / ratio;
}

static const char *
verdict(const Result *result, const Figure *figure, double ratio)
{
	if (isnan(ratio))
		return result->failed ? "**failed**" : "not judged";
	if (figure->target == 0)
		return "reported";
	if (higher_is_better(figure->metric) ? ratio >= figure->target
										 : ratio <= figure->target)
		return "met";
	return "**missed**";
}

/* Its median is NaN if either is missing. */
static Value
quotient(Value dividend, Value divisor)
{
	if (dividend.label == NULL || !(divisor.median > 0))
		return (Value){.median = NAN};
	for (int i = 0; i < divisor.count; i++)
		dividend.rounds[i] /= divisor.rounds[i];
	return with_median(dividend);
}

static void
report_figure(const Result *result, const Figure *figure, FILE *ratios)
{
	Metric metric = figure->metric;
	bool relative = figure->against != ROLE_NONE;
	const char *unit = relative ? "x" : metrics[metric].unit;
	Value base = figure->added
					 ? representative(result, ROLE_BASELINE, metric, NULL)
					 : (Value){0};
	bool judged = !figure->added || base.label != NULL;
	Value divisor = relative
						? representative(result, figure->against, metric, &base)
						: (Value){.median = 1};
	Value measured =
		quotient(representative(result, ROLE_SUBJECT, metric, &base), divisor);
	double ratio = judged ? measured.median : NAN;
	double ceiling =
		quotient(representative(result, ROLE_CEILING, metric, &base), divisor)
			.median;

	printf("| %s | %s%s |", result->row->name, figure->title,
		   judged ? "" : " (total cost: no baseline)");
	print_entries(result, 1U << ROLE_SUBJECT, result->row->shared, metric,
				  &base);
	print_entries(result,
				  1U << ROLE_PEER | 1U << ROLE_BASELINE | 1U << ROLE_REPORTED,
				  true, metric, &base);
	print_entries(result, 1U << ROLE_CEILING, false, metric, &base);
	if (!isnan(ratio))
	{
		if (relative)
			printf(" %.3g%s %s", ratio, unit, divisor.label);
		else
			printf(ratio >= 1000 ? " %.0f%s" : " %.4g%s", ratio, unit);
		print_spread(measured);
	}
	if (relative && judged && !isnan(ceiling) &&
		figure->against != ROLE_CEILING)
		printf(" (ceiling %.3gx)", ceiling);
	fputs(" |", stdout);
	if (figure->target > 0)
		printf(" %s %g%s", higher_is_better(metric) ? "≥" : "≤", figure->target,
			   unit);
	printf(" | %s |\n", verdict(result, figure, ratio));

	if (relative && figure->against != ROLE_CEILING &&
		!isnan(speedup(metric, ratio)))
		fprintf(ratios, "%s\t%s\t%g\t%g\t%g\n", figure->title, divisor.label,
				speedup(metric, ratio), speedup(metric, figure->target),
				speedup(metric, ceiling));
}

/* Print the table, and write to `ratios` what chart.gnuplot draws. */
void
report_comparison(const Result *results, int count, FILE *ratios)
{
	puts(
		"| row | work | stream_ring | others | ceiling | measured | target | verdict |");
	puts("| --- | --- | --- | --- | --- | --- | --- | --- |");
	fputs("work\tagainst\tspeedup\ttarget\tceiling\n", ratios);
	for (const Result *result = results; result < results + count; result++)
	{
		for (int i = 0;
			 i < MAX_FIGURES && result->row->figures[i].title != NULL; i++)
		{
			if (result->count > 0)
				report_figure(result, &result->row->figures[i], ratios);
		}
	}
}

/* A paced call's latency; otherwise its cost by event, byte and call. */
static void
print_sweep_cell(const Outcome *outcome)
{
	static const struct
	{
		Metric metric;
		bool paced;
		const char *suffix;
	} parts[] = {
		{METRIC_EVENT_TIME, false, "/event"}, {METRIC_BYTE_TIME, false, "/B"},
		{METRIC_CALL_TIME, false, "/call"},	  {METRIC_P50, true, " p50"},
		{METRIC_P99, true, " p99"},
	};
	const char *separator = " ";

	for (size_t i = 0; i < lengthof(parts); i++)
	{
		Value value = summarize(outcome, parts[i].metric, NULL);

		if (value.label == NULL ||
			parts[i].paced != is_measured(outcome, METRIC_P50))
			continue;
		fputs(separator, stdout);
		separator = ", ";
		print_value((Value){.median = value.median}, parts[i].metric);
		fputs(parts[i].suffix, stdout);
	}
	fputs(outcome->error[0] != '\0' ? " failed |" : " |", stdout);
}

/* One sweep: a line for each call, and a column for each value of the axis. */
static void
report_sweep(const Result *results, int count)
{
	printf("### %s\n\n| %s |", results->row->name, results->row->axis);
	for (int i = 0; i < count; i++)
		printf(" %" PRId64 " |", results[i].axis_value);
	fputs("\n| --- |", stdout);
	for (int i = 0; i < count; i++)
		fputs(" --- |", stdout);
	for (int call = 0; call < results->count; call++)
	{
		printf("\n| %s |", results->outcomes[call].entry->label);
		for (int i = 0; i < count; i++)
			print_sweep_cell(&results[i].outcomes[call]);
	}
	fputs("\n\n", stdout);
}

void
report_sweeps(const Result *results, int count)
{
	for (int first = 0, end = 0; first < count; first = end)
	{
		while (end < count && results[end].row == results[first].row)
			end++;
		if (results[first].count > 0)
			report_sweep(&results[first], end - first);
	}
}

void
report_failures(const Result *results, int count)
{
	const char *heading = "\nFailures:\n\n";

	for (const Result *result = results; result < results + count; result++)
	{
		for (int i = 0; i < result->count; i++)
		{
			const Outcome *outcome = &result->outcomes[i];

			if (outcome->error[0] == '\0')
				continue;
			printf("%s- %s", heading, result->row->name);
			if (result->row->axis != NULL)
				printf(" %" PRId64, result->axis_value);
			printf(", %s: %s\n", outcome->entry->label, outcome->error);
			heading = "";
		}
	}
}

static void
write_outcome(const Result *result, const Outcome *outcome, FILE *out)
{
	for (int round = 0; round < outcome->rounds; round++)
	{
		fprintf(out, "\n%s\t", result->row->name);
		if (result->row->axis != NULL)
			fprintf(out, "%" PRId64, result->axis_value);
		fprintf(out, "\t%s\t%d", outcome->entry->label, round + 1);
		for (Metric metric = 0; metric < METRIC_COUNT; metric++)
		{
			fputc('\t', out);
			if (is_measured(outcome, metric))
				fprintf(out, "%.7g", outcome->samples[round].metrics[metric]);
		}
	}
}

/* Every metric of every trial, a line for each. */
void
write_samples(const Result *results, int count, FILE *out)
{
	fputs("row\taxis_value\tsystem\tround", out);
	for (Metric metric = 0; metric < METRIC_COUNT; metric++)
		fprintf(out, "\t%s", metrics[metric].column);
	for (const Result *result = results; result < results + count; result++)
	{
		for (int i = 0; i < result->count; i++)
			write_outcome(result, &result->outcomes[i], out);
	}
	fputc('\n', out);
}
