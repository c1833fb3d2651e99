/*
 * session_headers.c
 *	  The setting stream_ring.headers, which is added to every event published.
 */
#include "postgres.h"

#include "parser/scansup.h"
#include "publish/session_headers.h"
#include "storage/facts.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"

static char *setting;

/* The setting as jsonb; NULL until it is first needed. */
static Jsonb *parsed;

/* A hook may raise no error, so this checks the text without converting it. */
static bool
check_setting(char **value, void **extra, GucSource source)
{
	const char *start = *value;
	size_t bytes = strlen(start);

	while (scanner_isspace(*start))
		start++;
	if (bytes > MAX_HEADERS_BYTES)
	{
		GUC_check_errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED);
		GUC_check_errdetail("An event's headers may take %d bytes.",
							MAX_HEADERS_BYTES);
		return false;
	}
	if (bytes == 0 || (*start == '{' && json_accepts(*value, bytes, 0)))
		return true;
	GUC_check_errdetail("It must be a JSON object, or empty.");
	GUC_check_errhint(
		"For example: SET LOCAL stream_ring.headers = '{\"user\": \"ann\"}'.");
	return false;
}

static void
assign_setting(const char *value, void *extra)
{
	if (parsed != NULL)
		pfree(parsed);
	parsed = NULL;
}

void
session_headers_define_setting(void)
{
	DefineCustomStringVariable(
		"stream_ring.headers",
		"Adds the members of this JSON object to the headers of each event published.",
		"An event's own members win.", &setting, "", PGC_USERSET,
		GUC_NOT_IN_SAMPLE, check_setting, assign_setting, NULL);
}

static Jsonb *
setting_as_jsonb(void)
{
	if (parsed == NULL)
	{
		Jsonb *object = DatumGetJsonbP(
			DirectFunctionCall1(jsonb_in, CStringGetDatum(setting)));

		parsed = memcpy(MemoryContextAlloc(TopMemoryContext, VARSIZE(object)),
						object, VARSIZE(object));
	}
	return parsed;
}

bool
session_headers_are_set(void)
{
	return setting != NULL && setting[0] != '\0' &&
		   JB_ROOT_COUNT(setting_as_jsonb()) > 0;
}

/*
 * Give the events the setting's members too.  One that has facts got them
 * before it got those.  Allocates in the current context.
 */
void
session_headers_add(Event *events, int count)
{
	StringInfoData space = {0};
	const char *own = NULL;
	Jsonb *merged = setting_as_jsonb();

	for (Event *event = events; event < events + count; event++)
	{
		if (event_has_facts(event))
			continue;

		/* The events of a batch often share one object. */
		if (event->headers != own)
			merged = (own = event->headers) == NULL
						 ? parsed
						 : DatumGetJsonbP(DirectFunctionCall2(
							   jsonb_concat, JsonbPGetDatum(parsed),
							   JsonbPGetDatum(json_align(
								   &space, own, event->headers_bytes))));
		event->headers = VARDATA(merged);
		event->headers_bytes = VARSIZE(merged) - VARHDRSZ;
	}
}
