/*
 * main.c
 *	  The benchmark client's command line: choose rows, run them, report.
 *
 * The servers are started by test/bench/run, which names them in the
 * environment.  Data files go to the current directory.
 */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "event.h"
#include "report.h"

typedef struct Mode
{
	const Row *rows;
	double seconds;
	int rounds;
} Mode;

static const Mode comparison_mode = {comparison_rows, 0.4, 5};
static const Mode wide_mode = {sweep_rows, 0.25, 1};

typedef struct Request
{
	const Mode *mode;
	Options options;
	char **patterns; /* of row names; none means all */
	int pattern_count;
	bool list;
	bool check;
} Request;

static void
print_help(void)
{
	printf(
		"Usage: test/bench/run [wide] [OPTION]... [ROW]...\n\n"
		"Compare stream_ring with its peers or, with \"wide\", sweep it for cliffs.\n"
		"ROW and SYSTEM are names from --list, or shell patterns such as 'batch-*'.\n"
		"EVENTS, in the environment, names a file of JSON Lines to take events from.\n\n"
		"  --list               name the rows and their systems\n"
		"  --systems SYSTEM,... run only these\n"
		"  --seconds N          length of a trial (default %g; wide %g)\n"
		"  --rounds N           trials of each system (default %d; wide %d)\n"
		"  --set NAME=NUMBER    override a setting of every row\n"
		"  --check              check the arguments and run nothing\n\n"
		"Settings:\n",
		comparison_mode.seconds, wide_mode.seconds, comparison_mode.rounds,
		wide_mode.rounds);
	shape_print_help(stdout);
}

static double
parse_number(const char *option, const char *text, double least, double most)
{
	char *end;
	double value = strtod(text, &end);

	if (end == text || *end != '\0' || !(value >= least && value <= most))
		fail("%s takes a number from %g to %g, not \"%s\"", option, least, most,
			 text);
	return value;
}

static void
add_assignment(Options *options, const char *assignment)
{
	Shape trial_shape = default_shape;

	shape_assign(&trial_shape, assignment);
	if (options->assignment_count == MAX_ASSIGNMENTS)
		fail("--set may be given at most %d times", MAX_ASSIGNMENTS);
	options->assignments[options->assignment_count++] = assignment;
}

static void
parse_option(Request *request, int option)
{
	switch (option)
	{
		case 'c':
			request->check = true;
			break;
		case 'l':
			request->list = true;
			break;
		case 'r':
			request->options.rounds =
				(int) parse_number("--rounds", optarg, 1, MAX_ROUNDS);
			break;
		case 's':
			request->options.seconds =
				parse_number("--seconds", optarg, 0.01, 86400);
			break;
		case 'S':
			add_assignment(&request->options, optarg);
			break;
		case 'y':
			request->options.systems = optarg;
			break;
		case 'h':
			print_help();
			exit(0);
		default:
			fail("see --help");
	}
}

static Request
parse_arguments(int argc, char **argv)
{
	static const struct option long_options[] = {
		{"check", no_argument, NULL, 'c'},
		{"help", no_argument, NULL, 'h'},
		{"list", no_argument, NULL, 'l'},
		{"rounds", required_argument, NULL, 'r'},
		{"seconds", required_argument, NULL, 's'},
		{"set", required_argument, NULL, 'S'},
		{"systems", required_argument, NULL, 'y'},
		{0},
	};
	Request request = {.mode = &comparison_mode};
	int option;

	while ((option = getopt_long(argc, argv, "h", long_options, NULL)) != -1)
		parse_option(&request, option);
	if (optind < argc && strcmp(argv[optind], "wide") == 0)
	{
		request.mode = &wide_mode;
		optind++;
	}
	request.patterns = argv + optind;
	request.pattern_count = argc - optind;
	if (request.options.seconds == 0)
		request.options.seconds = request.mode->seconds;
	if (request.options.rounds == 0)
		request.options.rounds = request.mode->rounds;
	return request;
}

static bool
is_chosen(const Request *request, const Row *row)
{
	for (int i = 0; i < request->pattern_count; i++)
	{
		if (name_matches(row->name, request->patterns[i]))
			return true;
	}
	return request->pattern_count == 0;
}

static bool
has_system(const Row *row, const char *systems)
{
	for (int i = 0; i < MAX_ENTRIES && row->entries[i].label != NULL; i++)
	{
		if (systems == NULL || name_matches(row->entries[i].label, systems))
			return true;
	}
	return false;
}

/* A misspelt name is an error, not an empty table. */
static void
check_names(const Request *request)
{
	const Row *row;

	for (int i = 0; i < request->pattern_count; i++)
	{
		for (row = request->mode->rows; row->name != NULL; row++)
		{
			if (name_matches(row->name, request->patterns[i]))
				break;
		}
		if (row->name == NULL)
			fail("no row matches \"%s\"; see --list", request->patterns[i]);
	}
	for (row = request->mode->rows; row->name != NULL; row++)
	{
		if (is_chosen(request, row) &&
			has_system(row, request->options.systems))
			return;
	}
	fail("no system of these rows matches \"%s\"; see --list",
		 request->options.systems);
}

static void
list_rows(const Request *request)
{
	for (const Row *row = request->mode->rows; row->name != NULL; row++)
	{
		if (!is_chosen(request, row))
			continue;
		printf("%-18s", row->name);
		for (int i = 0; i < MAX_ENTRIES && row->entries[i].label != NULL; i++)
			printf(" %s", row->entries[i].label);
		putchar('\n');
	}
}

/* The value that --set gives to a sweep's axis, or -1. */
static int64_t
pinned_value(const Options *options, const char *axis)
{
	int64_t value = -1;

	for (int i = 0; axis != NULL && i < options->assignment_count; i++)
	{
		const char *assignment = options->assignments[i];

		if (strncmp(assignment, axis, strlen(axis)) == 0 &&
			assignment[strlen(axis)] == '=')
			value = strtoll(assignment + strlen(axis) + 1, NULL, 10);
	}
	return value;
}

/*
 * Note the row and axis value of each result to come, if given room; return
 * how many.
 */
static int
plan_results(const Request *request, Result *results)
{
	int count = 0;

	for (const Row *row = request->mode->rows; row->name != NULL; row++)
	{
		int64_t pinned = pinned_value(&request->options, row->axis);
		int values = 1;

		if (!is_chosen(request, row) ||
			!has_system(row, request->options.systems))
			continue;
		while (pinned < 0 && values < MAX_AXIS_VALUES &&
			   row->values[values] != 0)
			values++;
		for (int i = 0; i < values; i++, count++)
		{
			if (results != NULL)
				results[count] = (Result){
					.row = row,
					.axis_value = pinned < 0 ? row->values[i] : pinned};
		}
	}
	return count;
}

/* Returns whether every trial succeeded. */
static bool
run_with_progress(Result *results, int count, const Options *options)
{
	bool succeeded = true;

	for (int i = 0; i < count; i++)
	{
		const Row *row = results[i].row;
		double started = now();

		fprintf(stderr, "[%2d/%d] %-18s", i + 1, count, row->name);
		if (row->axis != NULL)
			fprintf(stderr, "%-11" PRId64, results[i].axis_value);
		run_row(&results[i], row, results[i].axis_value, options);
		fprintf(stderr, " %.1f s%s\n", now() - started,
				results[i].failed ? ", with failures" : "");
		succeeded = succeeded && !results[i].failed;
	}
	return succeeded;
}

static FILE *
create_file(const char *name)
{
	FILE *file = fopen(name, "we");

	if (file == NULL)
		fail("could not create \"%s\": %s", name, strerror(errno));
	return file;
}

static void
close_file(FILE *file)
{
	if (fclose(file) != 0)
		fail("could not write a data file: %s", strerror(errno));
}

static bool
run_and_report(const Request *request)
{
	bool wide = request->mode == &wide_mode;
	int count = plan_results(request, NULL);
	Result *results = allocate((size_t) count, sizeof(Result));
	FILE *samples = create_file(wide ? "wide.tsv" : "samples.tsv");
	bool succeeded;

	plan_results(request, results);
	succeeded = run_with_progress(results, count, &request->options);

	if (wide)
		report_sweeps(results, count);
	else
	{
		FILE *ratios = create_file("ratios.tsv");

		report_comparison(results, count, ratios);
		close_file(ratios);
	}
	report_failures(results, count);
	write_samples(results, count, samples);
	close_file(samples);
	free(results);
	return succeeded;
}

int
main(int argc, char **argv)
{
	Request request = parse_arguments(argc, argv);
	const char *events = getenv("EVENTS");

	check_names(&request);
	if (events != NULL && events[0] != '\0')
		event_load_file(events);
	if (request.list)
		list_rows(&request);
	if (request.list || request.check)
		return 0;

		/*
		 * Keep freed results' memory, or page faults in the client would be
		 * timed.
		 */
#ifdef M_TRIM_THRESHOLD
	mallopt(M_TRIM_THRESHOLD, 256 * MB);
	mallopt(M_MMAP_THRESHOLD, 32 * MB);
#endif
	signal(SIGPIPE, SIG_IGN);
	return run_and_report(&request) ? 0 : 1;
}
