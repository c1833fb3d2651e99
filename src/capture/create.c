/*
 * create.c
 *	  CREATE TRIGGER for capture: the checks, and the dependency on the stream.
 *
 * Writers need no rights on the stream, so this is where rights are checked:
 * the trigger's creator must be able to read every row of the table and to
 * publish to the stream.  A trigger that passes gets a dependency on the
 * stream.  That keeps the stream from being dropped unawares, and a trigger
 * without one refuses to fire.  CREATE OR REPLACE TRIGGER clears a trigger's
 * dependencies and comes here again.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "capture/capture.h"
#include "capture/definition.h"
#include "util/compat.h"

static bool
function_is_capture(Oid function)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	Form_pg_proc proc;
	bool result;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", function);
	proc = (Form_pg_proc) GETSTRUCT(tuple);
	result = proc->prolang == ClanguageId &&
			 strcmp(NameStr(proc->proname), "capture") == 0 &&
			 proc->pronamespace == get_namespace_oid(EXTENSION_SCHEMA, true);
	ReleaseSysCache(tuple);
	return result;
}

/* A copy of the trigger's row, which the current command has just written. */
static HeapTuple
fetch_trigger_row(Relation catalog, Oid trigger_oid)
{
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_trigger_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(trigger_oid));
	scan = systable_beginscan(catalog, TriggerOidIndexId, true, SnapshotSelf, 1,
							  &key);
	tuple = systable_getnext(scan);
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "could not find tuple for trigger %u", trigger_oid);
	tuple = heap_copytuple(tuple);
	systable_endscan(scan);
	return tuple;
}

static char *
name_or_null(HeapTuple tuple, TupleDesc desc, AttrNumber attnum)
{
	bool isnull;
	Datum name = heap_getattr(tuple, attnum, desc, &isnull);

	return isnull ? NULL : NameStr(*DatumGetName(name));
}

/* The relcache does not know the trigger yet.  Fills in what capture reads. */
static Trigger
trigger_from_row(HeapTuple tuple, TupleDesc desc)
{
	Form_pg_trigger row = (Form_pg_trigger) GETSTRUCT(tuple);
	bool isnull;
	char *argument = VARDATA_ANY(DatumGetByteaPP(
		heap_getattr(tuple, Anum_pg_trigger_tgargs, desc, &isnull)));
	Trigger trigger = {
		.tgoid = row->oid,
		.tgname = NameStr(row->tgname),
		.tgtype = row->tgtype,
		.tgnargs = row->tgnargs,
		.tgargs = palloc(row->tgnargs * sizeof(char *)),
		.tgoldtable = name_or_null(tuple, desc, Anum_pg_trigger_tgoldtable),
		.tgnewtable = name_or_null(tuple, desc, Anum_pg_trigger_tgnewtable),
	};

	for (int i = 0; i < trigger.tgnargs; i++)
	{
		trigger.tgargs[i] = argument;
		argument += strlen(argument) + 1;
	}
	return trigger;
}

/* Column privileges do not do: the table may gain columns, or another key. */
static void
check_table_is_readable(Relation rel)
{
	if (pg_class_aclcheck(RelationGetRelid(rel), GetUserId(), ACL_SELECT) !=
		ACLCHECK_OK)
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied to capture table \"%s\"",
					RelationGetRelationName(rel)),
			 errdetail(
				 "Capture publishes the table's rows, so it takes SELECT on the whole table."),
			 errhint(
				 "Ask the table's owner to grant SELECT, or to create the trigger.")));

	if (check_enable_rls(RelationGetRelid(rel), InvalidOid, true) ==
			RLS_ENABLED &&
		!has_privs_of_role(GetUserId(), rel->rd_rel->relowner))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied to capture table \"%s\"",
					RelationGetRelationName(rel)),
			 errdetail(
				 "Capture publishes every row, including those that row-level security hides."),
			 errhint("Ask the table's owner to create the trigger.")));
}

static void
warn_of_excluded_key(Relation rel, const CaptureDefinition *definition)
{
	ListCell *cell;

	if (definition->key_given)
		return;
	foreach(cell, definition->key)
	{
		if (list_member_int(definition->excluded, lfirst_int(cell)))
			ereport(
				WARNING,
				(errmsg(
					 "excluded column \"%s\" is still published in each event's key",
					 get_attname(RelationGetRelid(rel), lfirst_int(cell),
								 false)),
				 errhint(
					 "Choose another key with the option 'key=a,b', or none with 'key='.")));
	}
}

static void
depend_on_stream(Oid trigger_oid, Oid stream_relid)
{
	ObjectAddress trigger;
	ObjectAddress stream;

	ObjectAddressSet(trigger, TriggerRelationId, trigger_oid);
	ObjectAddressSet(stream, RelationRelationId, stream_relid);
	recordDependencyOn(&trigger, &stream, DEPENDENCY_NORMAL);
}

static void
admit_trigger(Oid relid, const Trigger *trigger)
{
	Relation rel = relation_open(relid, NoLock);
	CaptureDefinition definition;
	Oid stream_relid;

	check_table_is_readable(rel);
	capture_definition_read(&definition, rel, trigger);
	stream_relid = stream_lookup(definition.stream, STREAM_PUBLISH, false);
	depend_on_stream(trigger->tgoid, stream_relid);

	/* pg_upgrade has not brought the stream's file yet. */
	if (!IsBinaryUpgrade)
	{
		Stream stream;

		stream_open_locked(&stream, stream_relid);
		capture_check_payload_type(&stream);
		stream_close(&stream);
	}

	warn_of_excluded_key(rel, &definition);
	relation_close(rel, NoLock);
}

/*
 * A partition's copy of a trigger has its parent's authority, so whoever adds
 * a partition needs no rights on the stream.
 */
static void
admit_clone(Oid parent_oid, const Trigger *trigger)
{
	Oid stream_relid =
		trigger->tgnargs > 0
			? stream_lookup(trigger->tgargs[0], STREAM_CAPTURE, true)
			: InvalidOid;

	if (OidIsValid(stream_relid) &&
		capture_trigger_feeds(parent_oid, stream_relid))
		depend_on_stream(trigger->tgoid, stream_relid);
}

/* Called for every trigger that is created or replaced, whatever its function.
 */
void
capture_trigger_created(Oid trigger_oid)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	HeapTuple tuple = fetch_trigger_row(catalog, trigger_oid);
	Form_pg_trigger row = (Form_pg_trigger) GETSTRUCT(tuple);

	if (function_is_capture(row->tgfoid))
	{
		Trigger trigger = trigger_from_row(tuple, RelationGetDescr(catalog));

		if (OidIsValid(row->tgparentid))
			admit_clone(row->tgparentid, &trigger);
		else
			admit_trigger(row->tgrelid, &trigger);
	}
	heap_freetuple(tuple);
	table_close(catalog, AccessShareLock);
}
