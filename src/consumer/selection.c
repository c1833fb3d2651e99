/*
 * selection.c
 *	  Which events a consumer gets: by their headers, table and operation.
 *
 * A definition keeps its filter as JSON text, with any of these members:
 *
 *		{"headers": {"tenant": "7"},
 *		 "tables": [{"schema": "public", "table": "orders"}],
 *		 "ops": ["INSERT", "UPDATE"]}
 *
 * Tables are kept by name, as events have them.  So a filter depends on no
 * object, and restores into a database that lacks its tables.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_class.h"
#include "catalog/pg_trigger.h"
#include "consumer/selection.h"
#include "format/origin.h"
#include "mb/pg_wchar.h"
#include "read/reader.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "util/table_name.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"

/* Not in bytes, so that a filter also fits after a change of encoding. */
#define MAX_FILTER_CHARACTERS 8192

/* Raise the error for a filter that create_consumer cannot have written. */
static void
report_malformed(const Definition *def)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("the filter of consumer \"%s\" is malformed", def->name),
			 errhint("It may be from a later release of stream_ring.")));
}

/* The operation of that name, in any case. */
static EventOp
find_op(const char *name)
{
	for (EventOp op = OP_INSERT; op < OP_UNKNOWN; op++)
		if (pg_strcasecmp(name, origin_op_name(op)) == 0)
			return op;
	ereport(
		ERROR,
		(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
		 errmsg("invalid value \"%s\" in ops", name),
		 errhint(
			 "The operations are INSERT, UPDATE, DELETE, READ, TRUNCATE, ALTER, DROP, BACKFILL_START and BACKFILL_END.")));
}

/* Does a table feed streams by copies of a parent's triggers, and no others? */
static bool
is_captured_under_parent(Oid relid)
{
	bool copied = false;
	ListCell *trigger;
	ListCell *cell;

	foreach(trigger, catalog_rows(TriggerRelationId, TriggerRelidNameIndexId,
								  Anum_pg_trigger_tgrelid, relid, NULL))
	{
		Form_pg_trigger row = lfirst(trigger);

		foreach(cell, catalog_dependencies(TriggerRelationId, row->oid))
		{
			Form_pg_depend on = lfirst(cell);

			if (on->refclassid != RelationRelationId ||
				!relid_is_stream(on->refobjid))
				continue;
			if (!OidIsValid(row->tgparentid))
				return false;
			copied = true;
		}
	}
	return copied;
}

/* The members that events will have for a table, given as SQL names it. */
char *
selection_table(const char *name)
{
	Oid relid = RangeVarGetRelid(
		makeRangeVarFromNameList(compat_qualified_name(name)), NoLock, true);
	char kind = get_rel_relkind(relid);
	char *schema = get_namespace_name(get_rel_namespace(relid));
	char *table = get_rel_name(relid);

	if (schema == NULL || table == NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_UNDEFINED_TABLE),
			 errmsg("table \"%s\" does not exist", name),
			 errhint(
				 "Name each of tables as in a query, with its schema if that is not on the search path.")));
	if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE)
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("\"%s\" is not a table", name),
						errhint("Name the tables that are captured.")));
	if (is_captured_under_parent(relid))
		ereport(
			ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 errmsg("\"%s\" is a partition, and no event has its name", name),
			 errhint("Name the partitioned table that is captured.")));
	return table_name_members(schema, table);
}

/* Append a member whose value is an array of JSON texts, if there are any. */
static void
append_array(StringInfo json, const char *name, List *elements)
{
	ListCell *cell;

	if (elements == NIL)
		return;
	appendStringInfo(json, "%s\"%s\":[", json->len > 0 ? "," : "", name);
	foreach(cell, elements)
		appendStringInfo(json, "%s%s",
						 foreach_current_index(cell) > 0 ? "," : "",
						 (const char *) lfirst(cell));
	appendStringInfoChar(json, ']');
}

/*
 * The text of a filter, or NULL if it would let every event through.  headers
 * is an object or NULL; the lists have names as the user gave them.
 */
char *
selection_compose(Jsonb *headers, List *tables, List *ops)
{
	List *found_tables = NIL;
	List *found_ops = NIL;
	StringInfoData json;
	ListCell *cell;

	foreach(cell, tables)
		found_tables = lappend(found_tables,
							   psprintf("{%s}", selection_table(lfirst(cell))));
	foreach(cell, ops)
		found_ops =
			lappend(found_ops,
					psprintf("\"%s\"", origin_op_name(find_op(lfirst(cell)))));

	initStringInfo(&json);
	if (headers != NULL && JB_ROOT_COUNT(headers) > 0)
		appendStringInfo(
			&json, "\"headers\":%s",
			JsonbToCString(NULL, &headers->root, (int) VARSIZE(headers)));
	append_array(&json, "tables", found_tables);
	append_array(&json, "ops", found_ops);
	return json.len > 0 ? psprintf("{%s}", json.data) : NULL;
}

/* A member of an object, or NULL. */
static JsonbValue *
member(JsonbContainer *object, const char *name)
{
	return getKeyJsonValueFromContainer(object, name, (int) strlen(name), NULL);
}

/* A value that must be a JB_FOBJECT or a JB_FARRAY, and not an empty one. */
static JsonbContainer *
as_container(const Definition *def, const JsonbValue *value, uint32 kind)
{
	if (value->type != jbvBinary ||
		(value->val.binary.data->header & kind) == 0 ||
		JsonContainerSize(value->val.binary.data) == 0)
		report_malformed(def);
	return value->val.binary.data;
}

/* A value that must be there, and be a string. */
static char *
as_string(const Definition *def, const JsonbValue *value)
{
	if (value == NULL || value->type != jbvString)
		report_malformed(def);
	return pnstrdup(value->val.string.val, value->val.string.len);
}

/* The member "tables", for filter_by_origin. */
static List *
read_tables(const Definition *def, const JsonbValue *value)
{
	JsonbContainer *array = as_container(def, value, JB_FARRAY);
	List *tables = NIL;

	for (uint32 i = 0; i < JsonContainerSize(array); i++)
	{
		JsonbContainer *name = as_container(
			def, getIthJsonbValueFromContainer(array, i), JB_FOBJECT);

		tables = lappend(
			tables, table_name_members(as_string(def, member(name, "schema")),
									   as_string(def, member(name, "table"))));
	}
	return tables;
}

/* The member "ops", for filter_by_origin. */
static uint32
read_ops(const Definition *def, const JsonbValue *value)
{
	JsonbContainer *array = as_container(def, value, JB_FARRAY);
	uint32 ops = 0;

	for (uint32 i = 0; i < JsonContainerSize(array); i++)
		ops |= OpBit(
			find_op(as_string(def, getIthJsonbValueFromContainer(array, i))));
	return ops;
}

/* A definition's filter, in the current memory context, or NULL. */
static Filter *
parse_filter(const Definition *def)
{
	Jsonb *json;
	JsonbValue *headers;
	JsonbValue *tables;
	JsonbValue *ops;
	uint32 known;
	Filter *filter = NULL;

	if (def->filter == NULL)
		return NULL;
	json = DatumGetJsonbP(
		DirectFunctionCall1(jsonb_in, CStringGetDatum(def->filter)));
	if (!JB_ROOT_IS_OBJECT(json))
		report_malformed(def);
	headers = member(&json->root, "headers");
	tables = member(&json->root, "tables");
	ops = member(&json->root, "ops");
	known = (headers != NULL) + (tables != NULL) + (ops != NULL);
	if (known == 0 || known != JB_ROOT_COUNT(json))
		report_malformed(def);

	if (headers != NULL)
	{
		as_container(def, headers, JB_FOBJECT);
		filter = filter_create(NULL, -1, JsonbValueToJsonb(headers));
	}
	return filter_by_origin(filter, tables ? read_tables(def, tables) : NIL,
							ops ? read_ops(def, ops) : 0);
}

/*
 * Might the consumer have events to pass over?  One without a filter does while
 * a backfill for another lies ahead of it.
 */
bool
selection_is_partial(const Consumer *consumer)
{
	return consumer->def.filter != NULL ||
		   store_addressed_seq(consumer->stream, true) >
			   consumer->row.acked_seq;
}

/* A consumer's filter, or NULL if it is to get every event. */
Filter *
selection_filter(const Consumer *consumer)
{
	return selection_is_partial(consumer)
			   ? filter_ensure(parse_filter(&consumer->def))
			   : NULL;
}

/* Raise an error unless the definition's filter, if any, may be stored. */
void
selection_check(const Definition *def)
{
	if (def->filter != NULL && pg_mbstrlen(def->filter) > MAX_FILTER_CHARACTERS)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg("the filter of consumer \"%s\" is too large", def->name),
			 errdetail("As JSON it has %d characters, and the limit is %d.",
					   pg_mbstrlen(def->filter), MAX_FILTER_CHARACTERS),
			 errhint(
				 "Name fewer tables or headers, or divide them among several consumers.")));
	(void) parse_filter(def);
}

/* How many events the stream still has with the numbers first to last. */
static int64
count_retained(StateCopy *copy, int64 first, int64 last)
{
	Lag from;
	Lag beyond;
	int refreshes;

	do
	{
		refreshes = copy->refreshes;
		copy_measure(copy, first - 1, &from);
		copy_measure(copy, last, &beyond);
	} while (refreshes != copy->refreshes);
	return Max(0, from.events - beyond.events);
}

/*
 * How many retained events with the numbers first to last match.  It looks at
 * no more than *budget events, and takes those from it; the events that it has
 * not looked at count as matching.  If *first_time is 0, it becomes the time of
 * the first event that counts.  filter may be NULL.
 */
int64
selection_count(StateCopy *copy, const Consumer *consumer, Filter *filter,
				int64 first, int64 last, int64 *budget, TimestampTz *first_time)
{
	int64 matches = 0;
	int64 rest;
	Lag lag;

	while (filter != NULL && *budget > 0 && first <= last)
	{
		Reader reader;
		int64 through;

		/* Evicted numbers cost nothing to pass. */
		copy_measure(copy, first - 1, &lag);
		if (lag.events == 0 || lag.first_seq > last)
			return matches;
		first = lag.first_seq;
		through = first + Min(last - first, *budget - 1);

		reader_begin(&reader, copy, NULL, first - 1);
		reader.filter = filter;
		reader.name = consumer->def.name;
		reader.end_seq = through;
		while (reader_next(&reader) && reader.current.seq <= through)
		{
			matches++;
			if (*first_time == 0)
				*first_time = reader.current.published_at;
		}
		reader_end(&reader);
		*budget -= Max(1, count_retained(copy, first, through));
		first = through + 1;
	}

	if (first > last || (rest = count_retained(copy, first, last)) == 0)
		return matches;
	if (*first_time == 0)
	{
		copy_measure(copy, first - 1, &lag);
		*first_time = lag.first_time;
	}
	return matches + rest;
}
