/*
 * headers.c
 *	  Turning SQL values into headers, and into filters.
 *
 * The arguments have the type stream_ring.argument, so they come as text
 * whatever a driver sent.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/origin_mark.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "value/headers.h"
#include "value/label.h"

static Jsonb *
require_object(const char *stream, Jsonb *value)
{
	if (!JB_ROOT_IS_OBJECT(value))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("headers for stream \"%s\" must be a JSON object", stream),
			 errhint(
				 "For example: '{\"tenant\": \"7\"}'. Give NULL for none.")));
	return value;
}

/* The event points into the value.  An empty object is the same as none. */
void
headers_from_jsonb(const char *stream, Datum jsonb, Event *event)
{
	Jsonb *object = require_object(stream, DatumGetJsonbP(jsonb));

	event->headers = JB_ROOT_COUNT(object) > 0 ? VARDATA(object) : NULL;
	event->headers_bytes =
		JB_ROOT_COUNT(object) > 0 ? VARSIZE(object) - VARHDRSZ : 0;
}

/*
 * Give a restored event, which has its key and payload, its origin and its
 * headers with any facts of capture.  jsonb is 0 if the row has none.
 */
void
headers_from_dump(const char *stream, Datum jsonb, Event *event)
{
	Jsonb *stored = jsonb ? DatumGetJsonbP(jsonb) : NULL;
	Facts facts;

	event->headers = stored ? VARDATA(stored) : NULL;
	event->headers_bytes = stored ? VARSIZE(stored) - VARHDRSZ : 0;
	origin_unpack(event);
	if (event->headers == NULL || event->erased)
	{
		event->headers = NULL;
		event->headers_bytes = 0;
		return;
	}
	stored = (Jsonb *) cstring_to_text_with_len(event->headers,
												(int) event->headers_bytes);
	if (!JB_ROOT_IS_ARRAY(stored) || !facts_read(stored, &facts))
		headers_from_jsonb(stream, JsonbPGetDatum(stored), event);
}

static void
explain_headers(void *arg)
{
	errcontext("headers for stream \"%s\"", (const char *) arg);
}

static Datum
parse(const char *stream, const char *json, size_t bytes)
{
	ErrorContextCallback context = {error_context_stack, explain_headers,
									unconstify(char *, stream)};
	Datum parsed;

	error_context_stack = &context;
	parsed =
		DirectFunctionCall1(jsonb_in, CStringGetDatum(pnstrdup(json, bytes)));
	error_context_stack = context.previous;
	return parsed;
}

/*
 * Give an event the headers that a JSON text says; null in a batch says none.
 */
static void
set_from_text(const char *stream, const char *json, size_t bytes, Event *event)
{
	MemoryContext scratch;

	if (bytes == strlen("null") && memcmp(json, "null", bytes) == 0)
		return;
	scratch = payload_scratch();
	MemoryContextSwitchTo(scratch);
	headers_from_jsonb(stream, parse(stream, json, bytes), event);
	event->headers =
		payload_keep(scratch, event->headers, event->headers_bytes);
	MemoryContextDelete(scratch);
}

/* Headers for each event, from a JSON array or the text of an SQL array. */
static void
set_each(const char *stream, Value array, Event *events, int count)
{
	uint32 bytes;
	const char *json = payload_json_array(array, &bytes);
	Event *elements = NULL;
	Values values = {0};

	if (json != NULL)
		values.count =
			json_split_array(json, bytes, "headers", stream, &elements);
	else
		payload_elements(stream, array, "headers", &values);
	if (values.count != count)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("batch for stream \"%s\" has %d payloads but %d headers",
					stream, count, values.count),
			 errhint(
				 "Give one object for all, or one for each payload; use null where there are none.")));

	for (int i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (json != NULL)
			set_from_text(stream, elements[i].payload,
						  elements[i].payload_bytes, &events[i]);
		else if (!values.nulls[i])
		{
			const char *text =
				payload_value_bytes(ValuesAt(&values, i), &bytes);

			set_from_text(stream, text, bytes, &events[i]);
		}
	}
}

/*
 * The text of an SQL array of objects starts with a brace, as one object does.
 * But it is no JSON, and a quoted object or a null comes next.
 */
static bool
is_array(const char *text, uint32 bytes)
{
	return json_is_array(text, bytes) ||
		   (bytes > 5 && text[0] == '{' &&
			(strncmp(text + 1, "\"{", 2) == 0 ||
			 pg_strncasecmp(text + 1, "null", 4) == 0 ||
			 strncmp(text + 1, "\"null", 5) == 0) &&
			!json_accepts(text, bytes, 0));
}

/*
 * Give the events the headers of an argument, if there is one: the same to all,
 * or in a batch perhaps an array.  A database that has yet to update the
 * extension calls without it.
 */
void
headers_from_argument(const char *stream, FunctionCallInfo fcinfo, int arg,
					  Event *events, int count, bool batch)
{
	Value value;
	Event all = {0};
	const char *text;
	uint32 bytes;

	if (arg >= PG_NARGS() || PG_ARGISNULL(arg))
		return;
	value = (Value){PG_GETARG_DATUM(arg), TEXTOID};
	text = payload_value_bytes(value, &bytes);
	if (batch && is_array(text, bytes))
	{
		set_each(stream, value, events, count);
		return;
	}
	headers_from_jsonb(stream, parse(stream, text, bytes), &all);
	for (int i = 0; i < count; i++)
	{
		events[i].headers = all.headers;
		events[i].headers_bytes = all.headers_bytes;
	}
}

/* A filter's argument headers, or NULL. */
Jsonb *
headers_wanted(const char *stream, FunctionCallInfo fcinfo, int arg)
{
	text *json;

	if (PG_ARGISNULL(arg))
		return NULL;
	json = PG_GETARG_TEXT_PP(arg);
	return require_object(stream,
						  DatumGetJsonbP(parse(stream, VARDATA_ANY(json),
											   VARSIZE_ANY_EXHDR(json))));
}

/* A filter's argument keys.  Returns how many, or -1 if it is null. */
int
headers_keys_wanted(const char *stream, FunctionCallInfo fcinfo, int arg,
					FilterKey **keys)
{
	Label *labels;
	int count;
	int key_count = 0;

	*keys = NULL;
	if (PG_ARGISNULL(arg))
		return -1;
	count = label_batch(stream, (Value){PG_GETARG_DATUM(arg), TEXTOID}, "keys",
						&labels);

	/* As in SQL, a null equals no key. */
	*keys = palloc((count + 1) * sizeof(FilterKey));
	for (int i = 0; i < count; i++)
		if (labels[i].text != NULL)
			(*keys)[key_count++] =
				(FilterKey){.bytes = labels[i].bytes, .text = labels[i].text};
	return key_count;
}

/*
 * From the arguments keys and headers.  NULL if they let every event through.
 */
Filter *
headers_filter_from_arguments(const char *stream, FunctionCallInfo fcinfo,
							  int keys_arg)
{
	FilterKey *keys;
	int key_count = headers_keys_wanted(stream, fcinfo, keys_arg, &keys);

	return filter_create(keys, key_count,
						 headers_wanted(stream, fcinfo, keys_arg + 1));
}
