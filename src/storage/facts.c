/*
 * facts.c
 *	  What capture stores with an event, so that filtered readers get it right.
 *
 * A reader that filters must learn of a TRUNCATE, and of a row that has left or
 * entered its filter.  Such an event's stored headers are the array [headers,
 * facts].  Publishers can give only an object, so no event of theirs has facts.
 * The members of facts are those of struct Facts.
 *
 * Only dumps and moves see the array.  For everyone else, facts_show puts the
 * event's own headers in its place.
 */
#include "postgres.h"

#include "format/origin.h"
#include "storage/facts.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/guc.h"

/* Summaries on disk have these, so they must not change. */
const uint32 facts_table_labels[TABLE_LABELS] = {0x6A09E667, 0xBB67AE85,
												 0x3C6EF372, 0xA54FF53A};

bool facts_are_wanted;

/* Its prefix is not reserved, so a release that lacks it lets it be set too. */
void
facts_define_setting(void)
{
	DefineCustomBoolVariable(
		"stream_ring_internal.with_facts",
		"Makes reads return events as they are stored, for a copy of a stream.",
		NULL, &facts_are_wanted, false, PGC_USERSET,
		GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
}

static JsonbValue
binary_value(Jsonb *object)
{
	return (JsonbValue){
		.type = jbvBinary,
		.val.binary = {(int) (VARSIZE(object) - VARHDRSZ), &object->root}};
}

static void
push_fact(CompatJsonbState *state, const char *name, JsonbValue value)
{
	compat_push_jsonb(
		state, WJB_KEY,
		&(JsonbValue){.type = jbvString,
					  .val.string = {.len = (int) strlen(name),
									 .val = unconstify(char *, name)}});
	compat_push_jsonb(state, WJB_VALUE, &value);
}

/* Store up to two facts with the event.  The second is a flag, or NULL. */
static void
add_facts(Event *event, const char *name, JsonbValue value, const char *flag)
{
	CompatJsonbState state = {0};
	StringInfoData space = {0};
	JsonbValue headers = {.type = jbvObject};
	Jsonb *stored;

	if (event->headers != NULL)
		headers = binary_value(
			json_align(&space, event->headers, event->headers_bytes));
	compat_push_jsonb(&state, WJB_BEGIN_ARRAY, NULL);
	compat_push_jsonb(&state, WJB_ELEM, &headers);
	compat_push_jsonb(&state, WJB_BEGIN_OBJECT, NULL);
	push_fact(&state, name, value);
	if (flag != NULL)
		push_fact(&state, flag,
				  (JsonbValue){.type = jbvBool, .val.boolean = true});
	compat_push_jsonb(&state, WJB_END_OBJECT, NULL);
	stored = JsonbValueToJsonb(compat_push_jsonb(&state, WJB_END_ARRAY, NULL));
	event->headers = VARDATA(stored);
	event->headers_bytes = VARSIZE(stored) - VARHDRSZ;
}

/* The event is about a whole table.  values, as in Facts.table, may be NULL. */
void
facts_add_table(Event *event, Jsonb *values)
{
	add_facts(event, "table",
			  values ? binary_value(values) : (JsonbValue){.type = jbvObject},
			  NULL);
}

/* The event is an UPDATE that has changed headers.  See Facts for the rest. */
void
facts_add_move(Event *event, Jsonb *old, bool whole_rows)
{
	add_facts(event, "old",
			  old ? binary_value(old) : (JsonbValue){.type = jbvNull},
			  whole_rows ? "whole_rows" : NULL);
}

/* NULL if there is no value, or it is no object. */
static JsonbContainer *
as_object(const JsonbValue *value)
{
	return value != NULL && value->type == jbvBinary &&
				   JsonContainerIsObject(value->val.binary.data)
			   ? value->val.binary.data
			   : NULL;
}

static JsonbValue *
find_fact(JsonbContainer *object, const char *name, JsonbValue *space)
{
	return getKeyJsonValueFromContainer(object, name, (int) strlen(name),
										space);
}

/*
 * Take apart stored headers, with facts or without.  Returns whether they are
 * an object, or an array of two.  It keeps no memory.
 */
bool
facts_read(Jsonb *stored, Facts *facts)
{
	JsonbValue *headers;
	JsonbValue *rest;
	JsonbValue fact;
	bool valid;

	*facts = (Facts){&stored->root, VARSIZE(stored) - VARHDRSZ};
	if (!JB_ROOT_IS_ARRAY(stored) || JB_ROOT_COUNT(stored) != 2)
		return JB_ROOT_IS_OBJECT(stored);
	headers = getIthJsonbValueFromContainer(&stored->root, 0);
	rest = getIthJsonbValueFromContainer(&stored->root, 1);
	valid = as_object(headers) != NULL && as_object(rest) != NULL;
	if (valid)
	{
		JsonbContainer *object = as_object(rest);

		facts->headers = as_object(headers);
		facts->headers_bytes = headers->val.binary.len;
		facts->table = as_object(find_fact(object, "table", &fact));
		facts->moved = find_fact(object, "old", &fact) != NULL;
		facts->old = facts->moved ? as_object(&fact) : NULL;
		facts->old_bytes = facts->old ? fact.val.binary.len : 0;
		facts->whole_rows = find_fact(object, "whole_rows", &fact) != NULL;
	}
	pfree(headers);
	pfree(rest);
	return valid && (facts->table != NULL || facts->moved);
}

/* Where the member of a JSON object that starts at that offset ends. */
static uint32
member_end(const char *json, uint32 at, uint32 bytes)
{
	for (int depth = 0; at < bytes; at++)
	{
		if (json[at] == '"')
		{
			while (++at < bytes && json[at] != '"')
				at += json[at] == '\\';
		}
		else if (depth == 0 && (json[at] == ',' || json[at] == '}'))
			return at;
		else if (json[at] == '{' || json[at] == '[')
			depth++;
		else if (json[at] == '}' || json[at] == ']')
			depth--;
	}
	return bytes;
}

static bool
starts_with(const char *text, const char *end, const char *prefix)
{
	return (size_t) (end - text) >= strlen(prefix) &&
		   memcmp(text, prefix, strlen(prefix)) == 0;
}

/*
 * Write an UPDATE's payload anew, with the members that belong to the view.
 * They are found by name, since offsets would not survive a restore into
 * another encoding.  "new" stands for "new_stringified" and the like too.
 */
static void
pick_members(Event *event, EventView view, bool whole_rows)
{
	const char *row = view == VIEW_AS_INSERT ? "new" : "old";
	uint32 at = event->head_bytes + 1;
	uint32 table_bytes;
	const char *table = origin_table(event, &table_bytes);
	StringInfoData out;

	if (view != VIEW_AS_PUBLISHED)
		event->op = view == VIEW_AS_INSERT ? OP_INSERT : OP_DELETE;
	initStringInfo(&out);
	appendStringInfoString(&out, origin_opening(event->op));
	appendBinaryStringInfo(&out, table, (int) table_bytes);
	event->head_bytes = (uint16) out.len;
	while (at < event->payload_bytes)
	{
		const char *name = event->payload + at;
		const char *end = event->payload +
						  member_end(event->payload, at, event->payload_bytes);
		bool whole = starts_with(name, end, "\"whole_");
		bool wanted;

		at = (uint32) (end - event->payload) + 1;
		if (!starts_with(name, end, "\""))
			continue;
		name += whole ? strlen("\"whole_") : strlen("\"");
		if (view == VIEW_AS_PUBLISHED)
			wanted = !whole;
		else
			wanted = whole == whole_rows && starts_with(name, end, row);
		if (!wanted)
			continue;
		appendStringInfoString(&out, ",\"");
		appendBinaryStringInfo(&out, name, (int) (end - name));
	}
	appendStringInfoChar(&out, '}');
	event->payload = out.data;
	event->payload_bytes = out.len;
}

static Datum
copy_of(const JsonbContainer *object, uint32 bytes)
{
	return PointerGetDatum(
		cstring_to_text_with_len((const char *) object, (int) bytes));
}

/*
 * Turn an event that has facts into what a reader is to see.  Its new parts are
 * in the current memory context.
 */
void
facts_show(Event *event, EventView view)
{
	StringInfoData stored = {0};
	Facts facts;

	if (!facts_read(json_align(&stored, event->headers, event->headers_bytes),
					&facts))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("an event has malformed headers")));
	event->headers =
		JsonContainerSize(facts.headers) > 0 ? (char *) facts.headers : NULL;
	event->headers_bytes = event->headers ? facts.headers_bytes : 0;
	if (event->op == OP_UPDATE &&
		(view != VIEW_AS_PUBLISHED || facts.whole_rows))
		pick_members(event, view, facts.whole_rows);
	if (view == VIEW_AS_DELETE)
	{
		Jsonb *old = DatumGetJsonbP(DirectFunctionCall2(
			jsonb_concat, copy_of(facts.headers, facts.headers_bytes),
			copy_of(facts.old, facts.old_bytes)));

		event->headers = VARDATA(old);
		event->headers_bytes = VARSIZE(old) - VARHDRSZ;
	}
}
