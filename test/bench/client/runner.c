/*
 * runner.c
 *	  The order of a row's trials, and their results.
 *
 * Each round runs every entry once, on a fixture of its own, and every other
 * round runs them backwards, so that a drift in the machine's speed favours
 * none.
 */
#include "runner.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "event.h"
#include "trial.h"

/* Does any of the comma-separated shell patterns match? */
bool
name_matches(const char *name, const char *patterns)
{
	Buffer copy = {0};
	char *rest;
	char *pattern;
	bool found;

	buffer_printf(&copy, "%s", patterns);
	pattern = strtok_r(copy.data, ",", &rest);
	while (pattern != NULL && fnmatch(pattern, name, 0) != 0)
		pattern = strtok_r(NULL, ",", &rest);
	found = pattern != NULL;
	free(copy.data);
	return found;
}

static Trial
plan_trial(const Result *result, const Entry *entry, const Options *options)
{
	const Row *row = result->row;
	Trial trial = {
		.entry = entry, .shape = default_shape, .seconds = options->seconds};

	if (row->time_share > 0)
		trial.seconds *= row->time_share;
	shape_overlay(&trial.shape, &row->shape);
	shape_overlay(&trial.shape, &entry->shape);
	if (row->axis != NULL)
		*shape_field(&trial.shape, row->axis, strlen(row->axis)) =
			result->axis_value;
	for (int i = 0; i < options->assignment_count; i++)
		shape_assign(&trial.shape, options->assignments[i]);
	event_choose_source(&trial.shape);
	return trial;
}

/* Keep an entry's first error.  It is given no more trials. */
static void
record_error(Result *result, Outcome *outcome, const Trial *trial)
{
	result->failed = true;
	if (outcome->error[0] == '\0')
		memcpy(outcome->error, trial->error, ERROR_BYTES);
}

static void
run_trial(Result *result, Outcome *outcome, const Options *options)
{
	Trial trial = plan_trial(result, outcome->entry, options);
	bool own_fixture = !result->row->shared;

	if (outcome->error[0] != '\0')
		return;
	if ((!own_fixture || trial_set_up(&trial)) && trial_measure(&trial))
		outcome->samples[outcome->rounds++] = trial.sample;
	else
		record_error(result, outcome, &trial);
	if (own_fixture && !trial_tear_down(&trial))
		record_error(result, outcome, &trial);
	fputc(outcome->error[0] == '\0' ? '.' : '!', stderr);
}

static void
run_rounds(Result *result, const Options *options)
{
	const Row *row = result->row;

	for (int round = 0; round < (row->exact ? 1 : options->rounds); round++)
	{
		bool backwards = round % 2 == 1 && !row->shared;

		for (int i = 0; i < result->count; i++)
			run_trial(result,
					  &result->outcomes[backwards ? result->count - 1 - i : i],
					  options);
	}
}

static void
run_on_shared_fixture(Result *result, const Options *options)
{
	Trial fixture = plan_trial(result, &result->row->entries[0], options);

	if (trial_set_up(&fixture))
		run_rounds(result, options);
	else
	{
		for (int i = 0; i < result->count; i++)
			record_error(result, &result->outcomes[i], &fixture);
	}
	if (!trial_tear_down(&fixture))
		record_error(result, &result->outcomes[0], &fixture);
}

/*
 * Run the chosen entries whose servers can be reached, marking each trial on
 * stderr.
 */
void
run_row(Result *result, const Row *row, int64_t axis_value,
		const Options *options)
{
	*result = (Result){.row = row, .axis_value = axis_value};
	for (int i = 0; i < MAX_ENTRIES && row->entries[i].label != NULL; i++)
	{
		const Entry *entry = &row->entries[i];
		Trial trial = plan_trial(result, entry, options);

		if (server_address(entry->server, &trial.shape) != NULL &&
			(options->systems == NULL ||
			 name_matches(entry->label, options->systems)))
			result->outcomes[result->count++].entry = entry;
	}

	if (row->shared && result->count > 0)
		run_on_shared_fixture(result, options);
	else
		run_rounds(result, options);
}
