/*
 * catalog.c
 *	  Capture triggers as pg_trigger has them.
 *
 * The relation cache knows only the present, and only of tables that are
 * locked.  These functions read the catalog under any snapshot; NULL is the
 * usual one for catalogs.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "capture/catalog.h"
#include "catalog/dependency.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "stream/stream.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

/* stream_ring.capture, or InvalidOid in a database without the extension. */
Oid
capture_function(void)
{
	Oid schema = get_namespace_oid(EXTENSION_SCHEMA, true);
	HeapTuple tuple = SearchSysCache3(
		PROCNAMEARGSNSP, CStringGetDatum("capture"),
		PointerGetDatum(buildoidvector(NULL, 0)), ObjectIdGetDatum(schema));
	Form_pg_proc proc;
	Oid function;

	if (!HeapTupleIsValid(tuple))
		return InvalidOid;
	proc = (Form_pg_proc) GETSTRUCT(tuple);
	function = proc->prolang == ClanguageId ? proc->oid : InvalidOid;
	ReleaseSysCache(tuple);
	return function;
}

static char *
name_or_null(HeapTuple tuple, TupleDesc desc, AttrNumber attnum)
{
	bool isnull;
	Datum name = heap_getattr(tuple, attnum, desc, &isnull);

	return isnull ? NULL : pstrdup(NameStr(*DatumGetName(name)));
}

/* Fills in those fields of Trigger that capture reads. */
static CaptureTrigger *
trigger_from_row(HeapTuple tuple, TupleDesc desc)
{
	Form_pg_trigger row = (Form_pg_trigger) GETSTRUCT(tuple);
	CaptureTrigger *result = palloc(sizeof(CaptureTrigger));
	bool isnull;
	char *argument = VARDATA_ANY(DatumGetByteaPP(
		heap_getattr(tuple, Anum_pg_trigger_tgargs, desc, &isnull)));

	result->relid = row->tgrelid;
	result->parent = row->tgparentid;
	result->trigger = (Trigger){
		.tgoid = row->oid,
		.tgname = pstrdup(NameStr(row->tgname)),
		.tgtype = row->tgtype,
		.tgenabled = row->tgenabled,
		.tgisinternal = row->tgisinternal,
		.tgnargs = row->tgnargs,
		.tgargs = palloc(row->tgnargs * sizeof(char *)),
		.tgoldtable = name_or_null(tuple, desc, Anum_pg_trigger_tgoldtable),
		.tgnewtable = name_or_null(tuple, desc, Anum_pg_trigger_tgnewtable),
	};
	for (int i = 0; i < row->tgnargs; i++)
	{
		result->trigger.tgargs[i] = pstrdup(argument);
		argument += strlen(argument) + 1;
	}
	return result;
}

/* The capture triggers with this OID in a column; InvalidOid matches all. */
static List *
find_triggers(Oid index, AttrNumber column, Oid value, Snapshot snapshot)
{
	Oid function = capture_function();
	List *triggers = NIL;
	Relation catalog;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	if (!OidIsValid(function))
		return NIL;
	catalog = table_open(TriggerRelationId, AccessShareLock);
	ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(value));
	scan = systable_beginscan(catalog, index, OidIsValid(value), snapshot,
							  OidIsValid(value), &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_trigger row = (Form_pg_trigger) GETSTRUCT(tuple);

		/* One that names no stream matters only to CREATE TRIGGER's checks. */
		if (row->tgfoid == function &&
			(row->tgnargs > 0 || snapshot == SnapshotSelf))
			triggers = lappend(
				triggers, trigger_from_row(tuple, RelationGetDescr(catalog)));
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return triggers;
}

/* NULL if there is no such trigger, or if it calls another function. */
CaptureTrigger *
capture_trigger_fetch(Oid oid, Snapshot snapshot)
{
	List *found = OidIsValid(oid)
					  ? find_triggers(TriggerOidIndexId, Anum_pg_trigger_oid,
									  oid, snapshot)
					  : NIL;

	return found != NIL ? linitial(found) : NULL;
}

/* The trigger that a partition's copy descends from; any other is its own. */
CaptureTrigger *
capture_trigger_top(CaptureTrigger *trigger, Snapshot snapshot)
{
	CaptureTrigger *parent;

	while ((parent = capture_trigger_fetch(trigger->parent, snapshot)) != NULL)
		trigger = parent;
	return trigger;
}

/* A table's capture triggers by name, or with InvalidOid the database's. */
List *
capture_triggers_of(Oid relid, Snapshot snapshot)
{
	return find_triggers(TriggerRelidNameIndexId, Anum_pg_trigger_tgrelid,
						 relid, snapshot);
}

/* Whether a table has internal triggers, and they are all for capture. */
bool
capture_has_the_only_internal_triggers(Oid relid)
{
	Oid function = capture_function();
	int ours = 0;
	int others = 0;
	ListCell *cell;

	foreach(cell, catalog_rows(TriggerRelationId, TriggerRelidNameIndexId,
							   Anum_pg_trigger_tgrelid, relid, NULL))
	{
		Form_pg_trigger row = lfirst(cell);

		ours += row->tgisinternal && row->tgfoid == function;
		others += row->tgisinternal && row->tgfoid != function;
	}
	return ours > 0 && others == 0;
}

/* Whether the trigger has an option that takes no value. */
static bool
has_flag(const Trigger *trigger, const char *flag)
{
	for (int i = 1; i < trigger->tgnargs; i++)
	{
		if (strcmp(trigger->tgargs[i], flag) == 0)
			return true;
	}
	return false;
}

/* Whether capture_table made this row trigger; for that stream, unless NULL. */
bool
capture_trigger_is_managed(const Trigger *trigger, const char *stream)
{
	return has_flag(trigger, OPTION_MANAGED) &&
		   (stream == NULL || strcmp(trigger->tgargs[0], stream) == 0);
}

/* Whether it only stands for the triggers of shards, and does nothing. */
bool
capture_trigger_is_distributed(const Trigger *trigger)
{
	for (int i = 1; i < trigger->tgnargs; i++)
	{
		if (strncmp(trigger->tgargs[i], OPTION_DISTRIBUTED,
					strlen(OPTION_DISTRIBUTED)) == 0)
			return true;
	}
	return false;
}

/* Whether it is of either kind. */
bool
capture_trigger_is_of_capture_table(const Trigger *trigger)
{
	return has_flag(trigger, OPTION_MANAGED) ||
		   capture_trigger_is_distributed(trigger);
}

/* Whether a trigger depends on a relation.  Sees the current command's work. */
bool
capture_trigger_depends_on(Oid trigger, Oid relid)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	bool found = false;

	ScanKeyInit(&keys[0], Anum_pg_depend_classid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(TriggerRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_objid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(trigger));
	scan = systable_beginscan(catalog, DependDependerIndexId, true,
							  SnapshotSelf, lengthof(keys), keys);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend dependency = (Form_pg_depend) GETSTRUCT(tuple);

		found = dependency->refclassid == RelationRelationId &&
				dependency->refobjid == relid &&
				dependency->deptype == DEPENDENCY_NORMAL;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

/*
 * Makes a trigger depend on a relation, which then cannot be dropped without
 * CASCADE.  The caller keeps it from being dropped meanwhile.
 * recordDependencyOn would lock it, and so let a stream's owner hold up whoever
 * adds a partition.
 */
void
capture_trigger_depend_on(Oid trigger, Oid relid)
{
	Relation catalog = table_open(DependRelationId, RowExclusiveLock);
	Datum values[Natts_pg_depend] = {
		[Anum_pg_depend_classid - 1] = ObjectIdGetDatum(TriggerRelationId),
		[Anum_pg_depend_objid - 1] = ObjectIdGetDatum(trigger),
		[Anum_pg_depend_refclassid - 1] = ObjectIdGetDatum(RelationRelationId),
		[Anum_pg_depend_refobjid - 1] = ObjectIdGetDatum(relid),
		[Anum_pg_depend_deptype - 1] = CharGetDatum(DEPENDENCY_NORMAL)};
	bool nulls[Natts_pg_depend] = {0};

	CatalogTupleInsert(
		catalog, heap_form_tuple(RelationGetDescr(catalog), values, nulls));
	table_close(catalog, RowExclusiveLock);
}
