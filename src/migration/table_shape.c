/*
 * table_shape.c
 *	  A table's name, columns and key, as they are or as they were.
 *
 * The catalogs keep the rows that a command has replaced until its transaction
 * ends.  So what a migration did is found afterwards, by reading them under two
 * snapshots, whichever command it was and however it reached the table.
 */
#include "postgres.h"

#include "access/relation.h"
#include "capture/plan.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_index.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "catalog/restoring.h"
#include "format/origin.h"
#include "capture/shard.h"
#include "migration/table_shape.h"
#include "row_json/row_json_settings.h"
#include "storage/bufmgr.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

/*
 * A registered snapshot of the catalogs as they now are, with what this
 * transaction did before that command.  InvalidCommandId gives all that it did.
 */
Snapshot
catalogs_before(CommandId command)
{
	/* Registering makes a copy, which is ours to change. */
	Snapshot snapshot = RegisterSnapshot(GetCatalogSnapshot(TriggerRelationId));

	snapshot->curcid = command;
	return snapshot;
}

/* NULL if there is no such schema. */
static char *
schema_name(Oid schema, Snapshot snapshot)
{
	List *found = catalog_rows(NamespaceRelationId, NamespaceOidIndexId,
							   Anum_pg_namespace_oid, schema, snapshot);

	if (found == NIL)
		return NULL;
	return NameStr(((Form_pg_namespace) linitial(found))->nspname);
}

/* What a type is called.  An array goes by the name of its elements' type. */
static char *
type_name(Oid oid, Snapshot snapshot)
{
	List *found = catalog_rows(TypeRelationId, TypeOidIndexId, Anum_pg_type_oid,
							   oid, snapshot);
	Form_pg_type type;

	if (found == NIL)
		return "";
	type = linitial(found);
	if (IsTrueArrayType(type))
		return type_name(type->typelem, snapshot);
	return quote_qualified_identifier(schema_name(type->typnamespace, snapshot),
									  NameStr(type->typname));
}

/* NULL if there is no such relation.  A NULL snapshot means the present. */
TableShape *
table_shape_read(Oid relid, Snapshot snapshot)
{
	List *found = catalog_rows(RelationRelationId, ClassOidIndexId,
							   Anum_pg_class_oid, relid, snapshot);
	TableShape *table;
	Form_pg_class class;
	ListCell *cell;

	if (found == NIL)
		return NULL;
	class = linitial(found);
	table = palloc(sizeof(TableShape));
	*table = (TableShape){schema_name(class->relnamespace, snapshot),
						  NameStr(class->relname), class->relfilenode,
						  class->relowner, snapshot};
	table->access_method = class->relam;
	table->unlogged = class->relkind == RELKIND_RELATION &&
					  class->relpersistence == RELPERSISTENCE_UNLOGGED;
	if (table->schema == NULL)
		return NULL;

	foreach(cell, catalog_rows(AttributeRelationId, AttributeRelidNumIndexId,
							   Anum_pg_attribute_attrelid, relid, snapshot))
	{
		Form_pg_attribute column = lfirst(cell);

		if (column->attnum > 0 && !column->attisdropped)
			table->columns = lappend(table->columns, column);
	}
	table->defaults = catalog_rows(AttrDefaultRelationId, AttrDefaultIndexId,
								   Anum_pg_attrdef_adrelid, relid, snapshot);
	foreach(cell, catalog_rows(IndexRelationId, IndexIndrelidIndexId,
							   Anum_pg_index_indrelid, relid, snapshot))
	{
		Form_pg_index index = lfirst(cell);

		for (int i = 0; index->indisprimary && i < index->indnkeyatts; i++)
			table->primary_key =
				lappend_int(table->primary_key, index->indkey.values[i]);
	}
	return table;
}

/* A foreign table may have any; a partitioned one has none of its own. */
bool
table_may_have_rows(Oid relid)
{
	Relation rel = relation_open(relid, AccessShareLock);
	bool result =
		rel->rd_rel->relkind == RELKIND_FOREIGN_TABLE ||
		(rel->rd_rel->relkind == RELKIND_RELATION &&
		 (RELATION_IS_OTHER_TEMP(rel) || RelationGetNumberOfBlocks(rel) > 0));

	relation_close(rel, AccessShareLock);
	return result;
}

/* NULL if the table has no column of that number. */
Form_pg_attribute
table_shape_column(const TableShape *table, int attnum)
{
	for (int i = Min(attnum, list_length(table->columns)) - 1; i >= 0; i--)
	{
		Form_pg_attribute column = list_nth(table->columns, i);

		if (column->attnum == attnum)
			return column;
	}
	return NULL;
}

/* NULL if the table has no column of that name. */
static Form_pg_attribute
table_shape_find(const TableShape *table, const char *name)
{
	ListCell *cell;

	foreach(cell, table->columns)
	{
		if (strcmp(NameStr(((Form_pg_attribute) lfirst(cell))->attname),
				   name) == 0)
			return lfirst(cell);
	}
	return NULL;
}

static bool
same_name(Form_pg_attribute a, Form_pg_attribute b)
{
	return strcmp(NameStr(a->attname), NameStr(b->attname)) == 0;
}

/* Whether a value of the row type would be written differently. */
bool
table_shape_columns_differ(const TableShape *before, const TableShape *after)
{
	ListCell *a;
	ListCell *b;

	forboth(a, before->columns, b, after->columns)
	{
		Form_pg_attribute old = lfirst(a);
		Form_pg_attribute column = lfirst(b);

		if (old->attnum != column->attnum || !same_name(old, column))
			return true;
	}
	return list_length(before->columns) != list_length(after->columns);
}

/* The attribute numbers of the columns that an option lists. */
static List *
listed_columns(const CapturedShape *shape, ListOption option)
{
	List *attnums = NIL;
	ListCell *cell;

	foreach(cell, shape->options.names[option])
	{
		Form_pg_attribute column = table_shape_find(shape->table, lfirst(cell));

		if (column != NULL)
			attnums = list_append_unique_int(attnums, column->attnum);
	}
	return attnums;
}

/* The attribute numbers of the events' key. */
static List *
key_of(const CapturedShape *shape)
{
	if (shape->options.given[OPTION_KEY])
		return listed_columns(shape, OPTION_KEY);
	return capture_default_key(&shape->options, shape->table->primary_key,
							   listed_columns(shape, OPTION_EXCLUDE));
}

/* Whether the rows in events have the column. */
static bool
covers(const CapturedShape *shape, Form_pg_attribute column)
{
	return capture_options_cover(&shape->options, NameStr(column->attname));
}

static bool
is_header(const CapturedShape *shape, Form_pg_attribute column)
{
	return capture_options_name(&shape->options, OPTION_HEADERS,
								NameStr(column->attname));
}

/* The members by which events name the table. */
char *
captured_shape_name(const CapturedShape *shape)
{
	return shard_table_members(&shape->options, shape->table->schema,
							   shape->table->name);
}

/* Whether events show the column's values: in rows, in keys or in headers. */
bool
captured_shape_uses(const CapturedShape *shape, Form_pg_attribute column)
{
	return covers(shape, column) ||
		   list_member_int(key_of(shape), column->attnum) ||
		   is_header(shape, column);
}

/* Whether values that a change of type has left alone also read the same. */
static bool
reads_the_same(Form_pg_attribute before, Form_pg_attribute after, bool in_key)
{
	Oid old_type = getBaseType(before->atttypid);
	Oid new_type = getBaseType(after->atttypid);

	if ((old_type == TEXTOID || old_type == VARCHAROID) &&
		(new_type == TEXTOID || new_type == VARCHAROID))
		return !in_key || before->attcollation == after->attcollation;
	return old_type == new_type &&
		   (!in_key || (before->atttypmod < 0) == (after->atttypmod < 0));
}

/*
 * The OID of a generated column's expression.  SET EXPRESSION replaces it.  So
 * does a change of type, which leaves stored values alone unless it rewrites.
 */
static Oid
expression_of(const TableShape *table, Form_pg_attribute column)
{
	ListCell *cell;

	foreach(cell, column->attgenerated ? table->defaults : NIL)
	{
		if (((Form_pg_attrdef) lfirst(cell))->adnum == column->attnum)
			return ((Form_pg_attrdef) lfirst(cell))->oid;
	}
	return InvalidOid;
}

/* Whether an ALTER would say the same of a column's type and of its nulls. */
static bool
described_alike(const TableShape *before, Form_pg_attribute old,
				const TableShape *after, Form_pg_attribute column)
{
	return compat_column_has_no_nulls(old, before->snapshot) ==
			   compat_column_has_no_nulls(column, after->snapshot) &&
		   (column->atttypid < FirstUnpinnedObjectId ||
			strcmp(type_name(old->atttypid, before->snapshot),
				   type_name(column->atttypid, after->snapshot)) == 0);
}

/* Adds what has happened to one column that the table now has. */
static void
compare_column(ShapeChange *change, const CapturedShape *before,
			   const CapturedShape *after, Form_pg_attribute column,
			   bool altered)
{
	Form_pg_attribute old = table_shape_column(before->table, column->attnum);
	bool rewritten = before->table->file != after->table->file;

	change->any |=
		(old != NULL && covers(before, old)) != covers(after, column);
	if (!captured_shape_uses(after, column))
		return;
	if (old == NULL)
	{
		change->any = true;
		if (column->atthasmissing || column->attgenerated || rewritten)
			change->missed_rows = "a column was added with a value";
		else if (table_shape_find(before->table, NameStr(column->attname)))
			change->missed_rows = "a column was dropped and added again";
		return;
	}

	change->any |= !same_name(old, column) ||
				   old->atttypid != column->atttypid ||
				   old->atttypmod != column->atttypmod;
	change->redescribed |=
		covers(after, column) &&
		!described_alike(before->table, old, after->table, column);
	if (covers(after, column) && !covers(before, old))
		change->missed_rows = "more columns are captured";
	else if (!same_name(old, column) && is_header(after, column) &&
			 !is_header(before, old))
		change->missed_rows = "another column became a header";
	else if ((altered && rewritten) ||
			 !reads_the_same(old, column,
							 list_member_int(key_of(after), column->attnum)))
		change->missed_rows = "a column was rewritten";
	else if ((rewritten ||
			  column->attgenerated != ATTRIBUTE_GENERATED_STORED) &&
			 expression_of(before->table, old) !=
				 expression_of(after->table, column))
		change->missed_rows = "a column has a new expression";
}

/*
 * A parallel restore may add a table's primary key after its trigger.  That is
 * news only once events have been published, which may lack the key.
 */
static bool
key_has_changed(const CapturedShape *before, const CapturedShape *after)
{
	Oid stream = get_relname_relid(after->options.stream,
								   get_namespace_oid(STREAM_SCHEMA, true));

	if (equal(key_of(before), key_of(after)))
		return false;
	return before->table->primary_key != NIL ||
		   after->table->primary_key == NIL ||
		   !restoring_by_this_command(stream);
}

/* altered has the numbers of the columns that the command has altered. */
ShapeChange
captured_shape_compare(const CapturedShape *before, const CapturedShape *after,
					   const Bitmapset *altered)
{
	ShapeChange change = {0};
	ListCell *cell;

	foreach(cell, before->table->columns)
	{
		Form_pg_attribute old = lfirst(cell);

		change.any |= captured_shape_uses(before, old) &&
					  table_shape_column(after->table, old->attnum) == NULL;
	}
	foreach(cell, after->table->columns)
	{
		Form_pg_attribute column = lfirst(cell);

		compare_column(&change, before, after, column,
					   bms_is_member(column->attnum, altered));
	}

	if (key_has_changed(before, after))
		change.missed_rows = "the key changed";
	if (before->options.exact_text != after->options.exact_text)
		change.missed_rows = "exact_text changed";
	change.renamed =
		strcmp(captured_shape_name(before), captured_shape_name(after)) != 0;
	change.any |= change.renamed || change.missed_rows != NULL;
	return change;
}

/* Starts the next element of the array or object that is open. */
static void
separate(StringInfo json)
{
	if (json->data[json->len - 1] != '[' && json->data[json->len - 1] != '{')
		appendStringInfoChar(json, ',');
}

/* Appends the members "columns" and "key". */
void
captured_shape_describe_columns(StringInfo json, const CapturedShape *shape)
{
	int level = pin_settings(SETTINGS_SEARCH_PATH);
	ListCell *cell;

	appendStringInfoString(json, ",\"columns\":[");
	foreach(cell, shape->table->columns)
	{
		Form_pg_attribute column = lfirst(cell);

		if (!covers(shape, column))
			continue;
		separate(json);
		appendStringInfoString(json, "{\"name\":");
		escape_json(json, NameStr(column->attname));
		appendStringInfoString(json, ",\"type\":");
		escape_json(json, format_type_with_typemod(column->atttypid,
												   column->atttypmod));
		appendStringInfo(
			json, ",\"not_null\":%s}",
			compat_column_has_no_nulls(column, shape->table->snapshot)
				? "true"
				: "false");
	}
	unpin_settings(level);

	appendStringInfoString(json, "],\"key\":[");
	foreach(cell, key_of(shape))
	{
		separate(json);
		escape_json(
			json,
			NameStr(
				table_shape_column(shape->table, lfirst_int(cell))->attname));
	}
	appendStringInfoChar(json, ']');
}

/* Without these, a mirror would take a renamed column for a new one. */
static void
describe_renames(StringInfo json, const CapturedShape *before,
				 const CapturedShape *after)
{
	bool any = false;
	ListCell *cell;

	foreach(cell, after->table->columns)
	{
		Form_pg_attribute column = lfirst(cell);
		Form_pg_attribute old =
			table_shape_column(before->table, column->attnum);

		if (old == NULL || same_name(old, column) ||
			!captured_shape_uses(after, column))
			continue;
		appendStringInfoString(json, any ? "," : ",\"renamed_columns\":{");
		escape_json(json, NameStr(old->attname));
		appendStringInfoChar(json, ':');
		escape_json(json, NameStr(column->attname));
		any = true;
	}
	if (any)
		appendStringInfoChar(json, '}');
}

/* Is a column that the table had still there, and the same to a mirror? */
static bool
column_is_kept(const CapturedShape *before, const CapturedShape *after,
			   Form_pg_attribute old, bool altered)
{
	Form_pg_attribute column = table_shape_column(after->table, old->attnum);
	ShapeChange change = {0};

	if (column == NULL || !same_name(old, column) ||
		old->atttypid != column->atttypid ||
		old->atttypmod != column->atttypmod ||
		!described_alike(before->table, old, after->table, column))
		return false;
	compare_column(&change, before, after, column, altered);
	return !change.any && change.missed_rows == NULL;
}

/* Has the table gained columns, and kept its key and the columns it had? */
static bool
only_adds_columns(const CapturedShape *before, const CapturedShape *after,
				  const Bitmapset *altered)
{
	ListCell *cell;

	foreach(cell, before->table->columns)
	{
		Form_pg_attribute old = lfirst(cell);

		if (!column_is_kept(before, after, old,
							bms_is_member(old->attnum, altered)))
			return false;
	}
	return list_length(after->table->columns) >
			   list_length(before->table->columns) &&
		   equal(key_of(before), key_of(after));
}

/*
 * The members of an ALTER event, after those that name the table.  Consumers
 * look for the first of them at that place; see format/origin.c.  altered is as
 * for captured_shape_compare.
 */
char *
captured_shape_describe(const CapturedShape *before, const CapturedShape *after,
						const Bitmapset *altered, bool rows_changed)
{
	char *old_name = captured_shape_name(before);
	StringInfoData json;

	initStringInfo(&json);
	if (strcmp(old_name, captured_shape_name(after)) != 0)
		appendStringInfo(&json, ALTER_RENAMED_FROM "%s}", old_name);
	else if (only_adds_columns(before, after, altered))
		appendStringInfoString(&json, ALTER_ONLY_ADDS_COLUMNS);
	captured_shape_describe_columns(&json, after);
	describe_renames(&json, before, after);
	appendStringInfo(&json, ",\"rows_changed\":%s",
					 rows_changed ? "true" : "false");
	return json.data;
}
