/*
 * definition.c
 *	  What a capture trigger asks for: its stream, its columns and its key.
 *
 * A definition is read at CREATE TRIGGER, and again whenever the table has
 * changed, so both report a fault in the same words.  A column that an option
 * names must exist: if a renamed column were passed over, exclude= would start
 * to publish what it was meant to hide.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/partition.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_index.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "capture/definition.h"

typedef enum OptionId
{
	OPTION_KEY,
	OPTION_COLUMNS,
	OPTION_EXCLUDE,
	OPTION_COUNT
} OptionId;

static const char *const option_prefixes[OPTION_COUNT] = {
	"key=", "columns=", "exclude="};

typedef struct Option
{
	bool given;
	List *attnums;
} Option;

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

/* Looks up a list of column names, written as in SQL. */
static List *
read_columns(Relation rel, const Trigger *trigger, const char *option,
			 const char *list)
{
	List *names;
	List *attnums = NIL;
	ListCell *cell;

	if (!SplitIdentifierString(pstrdup(list), ',', &names))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "invalid column list in option \"%s\" of capture trigger \"%s\"",
				 option, trigger->tgname),
			 errhint(
				 "Separate the names with commas, and double-quote those that need it in SQL.")));

	foreach(cell, names)
	{
		const char *name = lfirst(cell);
		AttrNumber attnum = get_attnum(RelationGetRelid(rel), name);

		if (attnum <= 0)
			ereport(
				ERROR,
				(errcode(ERRCODE_UNDEFINED_COLUMN),
				 errmsg("column \"%s\" of relation \"%s\" does not exist", name,
						RelationGetRelationName(rel)),
				 errdetail("Capture trigger \"%s\" names it in option \"%s\".",
						   trigger->tgname, option),
				 errhint(
					 "If the column was renamed or dropped, update the option with CREATE OR REPLACE "
					 "TRIGGER.")));
		attnums = list_append_unique_int(attnums, attnum);
	}
	return attnums;
}

static void
read_option(Option *options, Relation rel, const Trigger *trigger,
			const char *argument)
{
	for (int id = 0; id < OPTION_COUNT; id++)
	{
		size_t prefix_bytes = strlen(option_prefixes[id]);

		if (strncmp(argument, option_prefixes[id], prefix_bytes) != 0)
			continue;
		if (options[id].given)
			ereport(
				ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg(
					 "capture trigger \"%s\" has option \"%s\" more than once",
					 trigger->tgname, option_prefixes[id]),
				 errhint("List all the columns in one option, as in '%sa,b'.",
						 option_prefixes[id])));
		options[id].given = true;
		options[id].attnums =
			read_columns(rel, trigger, argument, argument + prefix_bytes);
		return;
	}

	ereport(
		ERROR,
		(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
		 errmsg("unrecognized option \"%s\" of capture trigger \"%s\"",
				argument, trigger->tgname),
		 errhint(
			 "The options are 'key=a,b', 'columns=a,b' and 'exclude=a,b'.")));
}

/* The relcache's own notion of a primary key leaves out a deferrable one. */
static List *
primary_key_columns(Relation rel)
{
	List *attnums = NIL;
	ListCell *cell;

	foreach(cell, RelationGetIndexList(rel))
	{
		HeapTuple tuple =
			SearchSysCache1(INDEXRELID, ObjectIdGetDatum(lfirst_oid(cell)));
		Form_pg_index index;

		if (!HeapTupleIsValid(tuple))
			continue; /* dropped concurrently, so not a primary key */
		index = (Form_pg_index) GETSTRUCT(tuple);
		for (int i = 0; index->indisprimary && i < index->indnkeyatts; i++)
			attnums = lappend_int(attnums, index->indkey.values[i]);
		ReleaseSysCache(tuple);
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

/* Raises an error unless the trigger can capture the table as it now is. */
void
capture_definition_read(CaptureDefinition *definition, Relation rel,
						const Trigger *trigger)
{
	Option options[OPTION_COUNT] = {0};
	Oid relid = RelationGetRelid(rel);
	ListCell *cell;

	check_firing(trigger);
	if (trigger->tgnargs == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("capture trigger \"%s\" names no stream", trigger->tgname),
			 errhint(
				 "Pass the stream's name, as in stream_ring.capture('orders').")));
	for (int i = 1; i < trigger->tgnargs; i++)
		read_option(options, rel, trigger, trigger->tgargs[i]);

	definition->stream = pstrdup(trigger->tgargs[0]);
	definition->lineage = lcons_oid(relid, rel->rd_rel->relispartition
											   ? get_partition_ancestors(relid)
											   : NIL);
	definition->excluded = options[OPTION_EXCLUDE].attnums;
	definition->key_given = options[OPTION_KEY].given;
	definition->key = definition->key_given ? options[OPTION_KEY].attnums
											: primary_key_columns(rel);

	definition->columns = NIL;
	foreach(cell, columns_in_root_order(rel, llast_oid(definition->lineage)))
	{
		int attnum = lfirst_int(cell);

		if ((!options[OPTION_COLUMNS].given ||
			 list_member_int(options[OPTION_COLUMNS].attnums, attnum)) &&
			!list_member_int(definition->excluded, attnum))
			definition->columns = lappend_int(definition->columns, attnum);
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

/*
 * Whether the trigger depends on the stream, which is the record that its
 * creator's rights were checked.  Sees what the current command has recorded.
 */
bool
capture_trigger_feeds(Oid trigger_oid, Oid stream_relid)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	bool found = false;

	ScanKeyInit(&keys[0], Anum_pg_depend_classid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(TriggerRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_objid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(trigger_oid));
	scan = systable_beginscan(catalog, DependDependerIndexId, true,
							  SnapshotSelf, lengthof(keys), keys);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT(tuple);

		found = dependency->refclassid == RelationRelationId &&
				dependency->refobjid == stream_relid &&
				dependency->deptype == DEPENDENCY_NORMAL;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}
