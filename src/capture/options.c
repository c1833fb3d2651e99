/*
 * options.c
 *	  What a capture trigger asks for: its stream, its columns and its key.
 *
 * A definition is read at CREATE TRIGGER, and again whenever the table has
 * changed, so both report a fault in the same words.  A column that an option
 * names must exist, unless absent= lists it: if a misspelt name were passed
 * over, or one whose column was renamed while the library was not loaded,
 * exclude= would publish what it was meant to hide.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "capture/catalog.h"
#include "capture/options.h"
#include "catalog/partition.h"
#include "catalog/pg_index.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "util/catalog_rows.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/varlena.h"

static const char *const option_prefixes[LIST_OPTIONS] = {
	"key=", "columns=", "exclude=", "headers=", "old_columns=", "absent="};

/* Options whose value is any text. */
static const struct
{
	const char *prefix;
	size_t offset;
} text_options[] = {{"auto_backfill=", offsetof(CaptureOptions, backfill_role)},
					{OPTION_DISTRIBUTED, offsetof(CaptureOptions, distributed)},
					{"shard=", offsetof(CaptureOptions, shard)},
					{"shard_column=", offsetof(CaptureOptions, shard_column)},
					{"shard_hashes=", offsetof(CaptureOptions, shard_hashes)}};

#define TextOption(options, i) \
	(*(char **) ((char *) (options) + text_options[i].offset))

static void
require_transition_tables(const Trigger *trigger, bool present,
						  const char *clause)
{
	if (!present)
		ereport(
			ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg(
				 "statement-level capture trigger \"%s\" lacks a transition table",
				 trigger->tgname),
			 errhint(
				 "Use FOR EACH ROW, or make one trigger per operation and give this one REFERENCING %s.",
				 clause)));
}

/* Raises an error unless the trigger fires when it can see the stored rows. */
static void
check_firing(const Trigger *trigger)
{
	if (!TRIGGER_FOR_AFTER(trigger->tgtype))
		ereport(
			ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg("capture trigger \"%s\" must be an AFTER trigger",
					trigger->tgname),
			 errdetail(
				 "Until a row is stored, it can still be changed or skipped."),
			 errhint(
				 "Create the trigger with AFTER, on the table that stores the rows.")));

	if (TRIGGER_FOR_ROW(trigger->tgtype))
		return;
	if (TRIGGER_FOR_INSERT(trigger->tgtype))
		require_transition_tables(trigger, trigger->tgnewtable != NULL,
								  "NEW TABLE AS new_rows");
	if (TRIGGER_FOR_UPDATE(trigger->tgtype))
		require_transition_tables(
			trigger, trigger->tgnewtable != NULL,
			"OLD TABLE AS old_rows NEW TABLE AS new_rows");
	if (TRIGGER_FOR_DELETE(trigger->tgtype))
		require_transition_tables(trigger, trigger->tgoldtable != NULL,
								  "OLD TABLE AS old_rows");
}

/* Reads an option that lists column names, written as in SQL. */
static void
read_list_option(CaptureOptions *options, ListOption option,
				 const Trigger *trigger, const char *argument)
{
	const char *prefix = option_prefixes[option];

	if (options->given[option])
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("capture trigger \"%s\" has option \"%s\" more than once",
					trigger->tgname, prefix),
			 errhint("List all the columns in one option, as in '%sa,b'.",
					 prefix)));
	options->given[option] = true;
	if (!SplitIdentifierString(pstrdup(argument + strlen(prefix)), ',',
							   &options->names[option]))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "invalid column list in option \"%s\" of capture trigger \"%s\"",
				 argument, trigger->tgname),
			 errhint(
				 "Separate the names with commas, and double-quote those that need it in SQL.")));
}

/* Reads one of the arguments after the stream's name. */
static void
read_option(CaptureOptions *options, const Trigger *trigger,
			const char *argument)
{
	for (int option = 0; option < LIST_OPTIONS; option++)
	{
		if (strncmp(argument, option_prefixes[option],
					strlen(option_prefixes[option])) == 0)
		{
			read_list_option(options, option, trigger, argument);
			return;
		}
	}
	for (int i = 0; i < lengthof(text_options); i++)
	{
		size_t length = strlen(text_options[i].prefix);

		if (strncmp(argument, text_options[i].prefix, length) == 0)
		{
			TextOption(options, i) = pstrdup(argument + length);
			return;
		}
	}

	if (strcmp(argument, OPTION_MANAGED) == 0)
		options->managed = true;
	else if (strcmp(argument, OPTION_SKIP_UNCHANGED) == 0)
		options->skip_unchanged = true;
	else if (strcmp(argument, OPTION_ONLY_CHANGED) == 0)
		options->only_changed = true;
	else if (strcmp(argument, OPTION_EXACT_TEXT) == 0)
		options->exact_text = true;
	else
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("unrecognized option \"%s\" of capture trigger \"%s\"",
					argument, trigger->tgname),
			 errhint(
				 "The options are 'key=a,b', 'columns=a,b', 'exclude=a,b', 'headers=a,b', 'old_columns=a,b', 'skip_unchanged', 'only_changed' and 'exact_text'.")));
}

/* Takes a trigger's arguments apart, without looking at its table. */
CaptureOptions
capture_options_read(const Trigger *trigger)
{
	CaptureOptions options = {0};

	if (trigger->tgnargs == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("capture trigger \"%s\" names no stream", trigger->tgname),
			 errhint(
				 "Pass the stream's name, as in stream_ring.capture('orders').")));
	options.stream = pstrdup(trigger->tgargs[0]);
	for (int i = 1; i < trigger->tgnargs; i++)
		read_option(&options, trigger, trigger->tgargs[i]);
	return options;
}

/* Turns options into a trigger's arguments, as C strings. */
List *
capture_options_write(const CaptureOptions *options)
{
	List *arguments = list_make1(options->stream);

	if (options->managed)
		arguments = lappend(arguments, OPTION_MANAGED);
	for (int option = 0; option < LIST_OPTIONS; option++)
	{
		StringInfoData argument;
		ListCell *cell;

		if (!options->given[option])
			continue;
		initStringInfo(&argument);
		appendStringInfoString(&argument, option_prefixes[option]);
		foreach(cell, options->names[option])
			appendStringInfo(&argument, "%s%s",
							 foreach_current_index(cell) > 0 ? "," : "",
							 quote_identifier(lfirst(cell)));
		arguments = lappend(arguments, argument.data);
	}
	if (options->skip_unchanged)
		arguments = lappend(arguments, OPTION_SKIP_UNCHANGED);
	if (options->only_changed)
		arguments = lappend(arguments, OPTION_ONLY_CHANGED);
	if (options->exact_text)
		arguments = lappend(arguments, OPTION_EXACT_TEXT);
	for (int i = 0; i < lengthof(text_options); i++)
		if (TextOption(options, i) != NULL)
			arguments =
				lappend(arguments, psprintf("%s%s", text_options[i].prefix,
											TextOption(options, i)));
	return arguments;
}

/* Whether an option lists the column. */
bool
capture_options_name(const CaptureOptions *options, ListOption option,
					 const char *column)
{
	ListCell *cell;

	foreach(cell, options->names[option])
	{
		if (strcmp(lfirst(cell), column) == 0)
			return true;
	}
	return false;
}

/* Whether the rows in events have the column. */
bool
capture_options_cover(const CaptureOptions *options, const char *column)
{
	return (!options->given[OPTION_COLUMNS] ||
			capture_options_name(options, OPTION_COLUMNS, column)) &&
		   !capture_options_name(options, OPTION_EXCLUDE, column);
}

/* The attribute numbers of the columns that an option lists. */
static List *
look_up_columns(Relation rel, const Trigger *trigger,
				const CaptureOptions *options, ListOption option)
{
	List *attnums = NIL;
	ListCell *cell;

	foreach(cell, options->names[option])
	{
		const char *name = lfirst(cell);
		AttrNumber attnum = get_attnum(RelationGetRelid(rel), name);

		if (attnum > 0)
			attnums = list_append_unique_int(attnums, attnum);
		else if (!capture_options_name(options, OPTION_ABSENT, name))
			ereport(
				ERROR,
				(errcode(ERRCODE_UNDEFINED_COLUMN),
				 errmsg("column \"%s\" of relation \"%s\" does not exist", name,
						RelationGetRelationName(rel)),
				 errdetail("Capture trigger \"%s\" names it in option \"%s\".",
						   trigger->tgname, option_prefixes[option]),
				 errhint("Correct the option. Names are matched exactly.")));
	}
	return attnums;
}

/* The relcache's own notion of a primary key leaves out a deferrable one. */
List *
primary_key_columns(Relation rel)
{
	List *attnums = NIL;
	ListCell *cell;

	foreach(cell, RelationGetIndexList(rel))
	{
		Form_pg_index index = catalog_cached_row(INDEXRELID, lfirst_oid(cell));

		if (index == NULL)
			continue; /* dropped concurrently, so not a primary key */
		for (int i = 0; index->indisprimary && i < index->indnkeyatts; i++)
			attnums = lappend_int(attnums, index->indkey.values[i]);
	}
	return attnums;
}

/*
 * The table's columns, in the order that its root has them.  The root is not
 * locked, which could deadlock with DDL on its way down to this partition; its
 * columns cannot change without a lock on the partition anyway.
 */
static List *
columns_in_root_order(Relation rel, Oid root)
{
	TupleDesc desc = RelationGetDescr(rel);
	AttrNumber *by_position =
		palloc0((MaxHeapAttributeNumber + 1) * sizeof(AttrNumber));
	List *attnums = NIL;

	for (int i = 0; i < desc->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(desc, i);
		AttrNumber position;

		if (attribute->attisdropped)
			continue;
		position = get_attnum(root, NameStr(attribute->attname));
		if (position <= 0)
			elog(ERROR,
				 "cache lookup failed for attribute \"%s\" of relation %u",
				 NameStr(attribute->attname), root);
		by_position[position] = attribute->attnum;
	}
	for (int position = 1; position <= MaxHeapAttributeNumber; position++)
	{
		if (by_position[position] != InvalidAttrNumber)
			attnums = lappend_int(attnums, by_position[position]);
	}
	pfree(by_position);
	return attnums;
}

/*
 * Lists the table and its ancestors, up to the one that events name.  That is
 * the root, unless capture_table was given a partition.  A partition that is
 * being detached concurrently counts as attached until the ALTER event.
 */
static List *
read_lineage(Relation rel, const Trigger *trigger, bool managed)
{
	Oid relid = RelationGetRelid(rel);
	List *lineage = list_make1_oid(relid);
	CaptureTrigger *stored =
		managed && rel->rd_rel->relispartition
			? capture_trigger_fetch(trigger->tgoid, SnapshotSelf)
			: NULL;
	Oid top =
		stored ? capture_trigger_top(stored, SnapshotSelf)->relid : InvalidOid;

	while (relid != top && get_rel_relispartition(relid))
	{
		relid = get_partition_parent(relid, true);
		lineage = lappend_oid(lineage, relid);
	}
	return lineage;
}

/*
 * The key of a trigger that names none.  Under capture_table, a migration that
 * puts an excluded column in the primary key leaves events with no key, since
 * the key would give the value away.
 */
List *
capture_default_key(const CaptureOptions *options, List *primary_key,
					List *excluded)
{
	if (options->managed && list_intersection_int(primary_key, excluded) != NIL)
		return NIL;
	return primary_key;
}

/* Forgets key= if one of its columns is gone, in favour of the primary key. */
bool
capture_options_drop_broken_key(CaptureOptions *options, Oid relid)
{
	ListCell *cell;

	foreach(cell, options->names[OPTION_KEY])
	{
		if (capture_options_name(options, OPTION_ABSENT, lfirst(cell)) &&
			get_attnum(relid, lfirst(cell)) <= 0)
		{
			options->given[OPTION_KEY] = false;
			options->names[OPTION_KEY] = NIL;
			return true;
		}
	}
	return false;
}

/* Raises an error unless the trigger can capture the table as it now is. */
void
capture_definition_read(CaptureDefinition *definition, Relation rel,
						const Trigger *trigger)
{
	const CaptureOptions *options = &definition->options;
	ListCell *cell;

	check_firing(trigger);
	definition->options = capture_options_read(trigger);
	capture_options_drop_broken_key(&definition->options,
									RelationGetRelid(rel));
	definition->lineage = read_lineage(rel, trigger, options->managed);
	definition->excluded =
		look_up_columns(rel, trigger, options, OPTION_EXCLUDE);
	definition->headers =
		look_up_columns(rel, trigger, options, OPTION_HEADERS);
	definition->old_columns =
		look_up_columns(rel, trigger, options, OPTION_OLD_COLUMNS);
	definition->key =
		options->given[OPTION_KEY]
			? look_up_columns(rel, trigger, options, OPTION_KEY)
			: capture_default_key(options, primary_key_columns(rel),
								  definition->excluded);

	look_up_columns(rel, trigger, options, OPTION_COLUMNS);
	definition->columns = NIL;
	foreach(cell, columns_in_root_order(rel, llast_oid(definition->lineage)))
	{
		Form_pg_attribute column =
			TupleDescAttr(RelationGetDescr(rel), lfirst_int(cell) - 1);

		if (capture_options_cover(options, NameStr(column->attname)))
			definition->columns =
				lappend_int(definition->columns, column->attnum);
	}
}

void
capture_check_payload_type(const Stream *stream)
{
	if (stream->settings.payload_type == BYTEAOID)
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 errmsg("cannot capture rows into bytea stream \"%s\"",
						stream->name),
				 errhint("Use a stream whose payload_type is json or text.")));
}
