/*
 * payload.c
 *	  Turning SQL values into the bytes of payloads.
 *
 * An untyped literal or parameter arrives as text.  The results point into
 * the values where they can, so a payload is first copied when it is staged.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/string.h"
#include "miscadmin.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "value/payload.h"

const char *
payload_type_name(Oid type)
{
	return type == JSONOID ? "json" : type == TEXTOID ? "text" : "bytea";
}

/* The string types are stored alike, and are all taken for text. */
static Oid
plain_type(Oid type)
{
	if (type >= FirstGenbkiObjectId)
		type = getBaseType(type);
	return type == VARCHAROID || type == BPCHAROID ? TEXTOID : type;
}

Value
payload_argument(FunctionCallInfo fcinfo, int arg)
{
	Value value = {PG_GETARG_DATUM(arg),
				   plain_type(get_fn_expr_argtype(fcinfo->flinfo, arg)),
				   PG_ARGISNULL(arg)};

	if (value.type == UNKNOWNOID)
		return (Value){value.isnull
						   ? (Datum) 0
						   : CStringGetTextDatum(DatumGetCString(value.datum)),
					   TEXTOID, value.isnull};
	return value;
}

/* The bytes of a text, json or bytea value, or the text of a jsonb. */
const char *
payload_value_bytes(Value value, uint32 *bytes)
{
	struct varlena *data;

	if (value.type == JSONBOID)
	{
		Jsonb *jsonb = DatumGetJsonbP(value.datum);
		const char *json =
			JsonbToCString(NULL, &jsonb->root, (int) VARSIZE(jsonb));

		*bytes = (uint32) strlen(json);
		return json;
	}
	data = PG_DETOAST_DATUM_PACKED(value.datum);
	*bytes = VARSIZE_ANY_EXHDR(data);
	return VARDATA_ANY(data);
}

/*
 * Untyped input for a bytea stream may be a literal, or raw bytes that the
 * server took for text.  Accept only hex, or ASCII with no backslash.
 */
static void
text_to_bytes(const Stream *stream, Event *event)
{
	char *text = pnstrdup(event->payload, event->payload_bytes);

	if (text[0] == '\\' && text[1] == 'x')
		event->payload = payload_value_bytes(
			(Value){DirectFunctionCall1(byteain, CStringGetDatum(text)),
					BYTEAOID},
			&event->payload_bytes);
	else if (strchr(text, '\\') != NULL || !pg_is_ascii(text))
		ereport(
			ERROR,
			(errcode(ERRCODE_DATATYPE_MISMATCH),
			 errmsg("payload for bytea stream \"%s\" arrived as text",
					stream->name),
			 errhint(
				 "Use stream_ring.publish_bytea, or cast the payload to bytea.")));
}

/* Set an event's payload, and check it. */
void
payload_from_value(const Stream *stream, Value value, Event *event)
{
	Oid wanted = stream->settings.payload_type;

	if (value.isnull)
		ereport(
			ERROR,
			(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
			 errmsg("payload for stream \"%s\" must not be null", stream->name),
			 errhint(
				 "Nothing was published. For JSON's null, publish 'null'.")));
	if (value.type != TEXTOID &&
		(wanted == BYTEAOID ? value.type != BYTEAOID
							: value.type != JSONOID && value.type != JSONBOID))
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 errmsg("stream \"%s\" takes %s payloads, not %s", stream->name,
						payload_type_name(wanted), format_type_be(value.type)),
				 wanted == JSONOID ? errhint("Convert the value with to_json.")
								   : errhint("Cast the value to %s.",
											 payload_type_name(wanted))));

	event->payload = payload_value_bytes(value, &event->payload_bytes);
	if (wanted == JSONOID)
		json_check(event->payload, event->payload_bytes, stream->name);
	else if (wanted == BYTEAOID && value.type == TEXTOID)
		text_to_bytes(stream, event);
}

/* A context in which to convert one array element at a time. */
MemoryContext
payload_scratch(void)
{
	return AllocSetContextCreate(CurrentMemoryContext, "stream_ring element",
								 ALLOCSET_DEFAULT_SIZES);
}

/*
 * Switch from a scratch context to its parent, and empty it of all but these
 * bytes.  The server's converters take a kilobyte or two for the least value.
 */
const char *
payload_keep(MemoryContext scratch, const char *data, uint32 bytes)
{
	MemoryContextSwitchTo(MemoryContextGetParent(scratch));
	if (MemoryContextIsEmpty(scratch))
		return data;
	if (data != NULL)
		data = memcpy(palloc(bytes), data, bytes);
	MemoryContextReset(scratch);
	return data;
}

static void
explain_array(void *name)
{
	errcontext(
		"%s, which must be an SQL array such as '{a,b}'; keys, dedupe_ids and a JSON stream's payloads may also be a JSON array",
		(const char *) name);
}

/* The text of a value that holds a JSON array, or else NULL. */
const char *
payload_json_array(Value value, uint32 *bytes)
{
	const char *json;

	if (value.type != TEXTOID && value.type != JSONOID &&
		value.type != JSONBOID)
		return NULL;
	json = payload_value_bytes(value, bytes);
	return json_is_array(json, *bytes) ? json : NULL;
}

void
payload_elements(const char *stream, Value array, const char *name,
				 Values *values)
{
	ArrayType *elements;
	int16 length;
	bool by_value;
	char align;

	if (array.type == TEXTOID)
	{
		ErrorContextCallback context = {error_context_stack, explain_array,
										unconstify(char *, name)};

		error_context_stack = &context;
		array.datum = OidInputFunctionCall(
			F_ARRAY_IN, TextDatumGetCString(array.datum), TEXTOID, -1);
		error_context_stack = context.previous;
	}
	else if (!type_is_array(array.type))
		ereport(
			ERROR,
			(errcode(ERRCODE_DATATYPE_MISMATCH),
			 errmsg("%s for stream \"%s\" must be an array, not %s", name,
					stream, format_type_be(array.type)),
			 errhint(
				 "Give an SQL array. For keys, dedupe_ids and a JSON stream's payloads, a JSON array works too.")));

	elements = DatumGetArrayTypeP(array.datum);
	if (ARR_NDIM(elements) > 1)
		ereport(
			ERROR,
			(errcode(ERRCODE_ARRAY_SUBSCRIPT_ERROR),
			 errmsg("%s for stream \"%s\" must have one dimension", name,
					stream),
			 errhint(
				 "Quote each element, or give a JSON stream's payloads as a JSON array.")));
	get_typlenbyvalalign(ARR_ELEMTYPE(elements), &length, &by_value, &align);
	deconstruct_array(elements, ARR_ELEMTYPE(elements), length, by_value, align,
					  &values->datums, &values->nulls, &values->count);
	values->type = plain_type(ARR_ELEMTYPE(elements));
}

/* Make one checked event, with no key, of each payload.  Returns how many. */
int
payload_batch(const Stream *stream, Value payloads, Event **events)
{
	Values values;
	bool as_they_are;
	MemoryContext scratch;
	const char *json;
	uint32 bytes;

	if (stream->settings.payload_type == JSONOID &&
		(json = payload_json_array(payloads, &bytes)) != NULL)
		return json_split_array(json, bytes, "payload", stream->name, events);

	payload_elements(stream->name, payloads, "payloads", &values);
	as_they_are =
		values.type == stream->settings.payload_type && values.type != JSONOID;
	*events = MemoryContextAllocHuge(CurrentMemoryContext,
									 (values.count + 1) * sizeof(Event));
	scratch = payload_scratch();
	for (int i = 0; i < values.count; i++)
	{
		Event *event = &(*events)[i];

		CHECK_FOR_INTERRUPTS();
		*event = (Event){0};
		if (as_they_are && !values.nulls[i])
		{
			/* An array's elements are never toasted. */
			event->payload = VARDATA_ANY(DatumGetPointer(values.datums[i]));
			event->payload_bytes =
				VARSIZE_ANY_EXHDR(DatumGetPointer(values.datums[i]));
		}
		else
		{
			MemoryContextSwitchTo(scratch);
			payload_from_value(stream, ValuesAt(&values, i), event);
			event->payload =
				payload_keep(scratch, event->payload, event->payload_bytes);
		}
	}
	MemoryContextDelete(scratch);
	return values.count;
}
