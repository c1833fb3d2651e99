/*
 * restore_order.c
 *	  Making pg_restore load every partition before it creates a trigger.
 *
 * A parallel restore creates a trigger once the tables that it depends on are
 * loaded.  A partitioned table has no rows of its own, so its trigger could
 * come first, and capture the partitions' rows a second time.  The trigger is
 * therefore made to depend on each partition.
 *
 * Such a dependency would keep a partition from being dropped, or with CASCADE
 * take the whole trigger along.  The server follows dependencies before it
 * calls any hook for an object, so they are removed ahead of the command.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "capture/restore_order.h"
#include "catalog/dependency.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_class.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_trigger.h"
#include "commands/user.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

/*
 * Finds the trigger's dependency on a partition, and deletes it if so asked.
 * The search starts from the partition, since the trigger may have thousands.
 */
static bool
find_dependency(Oid trigger, Oid partition, bool delete)
{
	Relation catalog = table_open(DependRelationId, RowExclusiveLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	bool found = false;

	ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(RelationRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(partition));
	scan = systable_beginscan(catalog, DependReferenceIndexId, true,
							  SnapshotSelf, lengthof(keys), keys);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend row = (Form_pg_depend) GETSTRUCT(tuple);

		found = row->classid == TriggerRelationId && row->objid == trigger &&
				row->refobjsubid == 0 && row->deptype == DEPENDENCY_NORMAL;
		if (found && delete)
			CatalogTupleDelete(catalog, &tuple->t_self);
	}
	systable_endscan(scan);
	table_close(catalog, RowExclusiveLock);
	return found;
}

/* Makes the top trigger depend on the partition that has a new copy of it. */
void
restore_order_add(CaptureTrigger *clone)
{
	Oid top = capture_trigger_top(clone, SnapshotSelf)->trigger.tgoid;

	if (get_rel_relkind(clone->relid) == RELKIND_RELATION &&
		!find_dependency(top, clone->relid, false))
		capture_trigger_depend_on(top, clone->relid);
}

/* Undoes restore_order_add, if the trigger is a partition's copy. */
static void
remove_dependency(CaptureTrigger *trigger)
{
	if (trigger != NULL && OidIsValid(trigger->parent) &&
		find_dependency(capture_trigger_top(trigger, NULL)->trigger.tgoid,
						trigger->relid, true))
		CommandCounterIncrement();
}

/*
 * Readies a partition, and any that it has, to be dropped.  It first takes the
 * locks that the command is about to, in the same order, so that two sessions
 * that drop it wait for each other as they would without capture.
 */
static void
release_partition(Oid relid)
{
	ListCell *table;
	ListCell *trigger;

	if (capture_triggers_of(relid, NULL) == NIL)
		return;
	LockRelationOid(get_partition_parent(relid, true), AccessExclusiveLock);
	LockRelationOid(relid, AccessExclusiveLock);
	foreach(table, find_all_inheritors(relid, AccessExclusiveLock, NULL))
		foreach(trigger, capture_triggers_of(lfirst_oid(table), NULL))
			remove_dependency(lfirst(trigger));
}

/*
 * Readies a partition that a command names, or that is in one of these schemas
 * or belongs to one of these roles.  If the user may not drop it the command is
 * about to fail, and must not hold up one who may.
 */
static void
release_if_dropped(Oid relid, bool named, List *schemas, List *roles)
{
	Form_pg_class form = catalog_cached_row(RELOID, relid);

	if (form != NULL && form->relispartition &&
		(named || list_member_oid(schemas, form->relnamespace) ||
		 list_member_oid(roles, form->relowner)) &&
		(has_privs_of_role(GetUserId(), form->relowner) ||
		 compat_owns_schema(form->relnamespace, GetUserId())))
		release_partition(relid);
}

/* The schemas that DROP OWNED drops with all their tables. */
static List *
schema_if_owned(Oid relid, List *roles)
{
	Form_pg_namespace form =
		catalog_cached_row(NAMESPACEOID, get_rel_namespace(relid));

	if (form == NULL || !list_member_oid(roles, form->nspowner))
		return NIL;
	return list_make1_oid(form->oid);
}

/* For commands that drop tables without naming them. */
static void
release_all_of(List *schemas, List *roles)
{
	ListCell *cell;

	foreach(cell, capture_triggers_of(InvalidOid, NULL))
	{
		Oid relid = ((CaptureTrigger *) lfirst(cell))->relid;

		release_if_dropped(relid, false,
						   roles ? schema_if_owned(relid, roles) : schemas,
						   roles);
	}
}

/* For DROP TABLE and DROP SCHEMA. */
static void
before_drop(const DropStmt *drop)
{
	List *schemas = NIL;
	ListCell *cell;

	foreach(cell, drop->objects)
	{
		if (drop->removeType == OBJECT_TABLE)
			release_if_dropped(
				RangeVarGetRelid(makeRangeVarFromNameList(lfirst(cell)), NoLock,
								 true),
				true, NIL, NIL);
		else if (drop->removeType == OBJECT_SCHEMA)
			schemas = lappend_oid(
				schemas, get_namespace_oid(strVal(lfirst(cell)), true));
	}
	if (schemas != NIL)
		release_all_of(schemas, NIL);
}

/*
 * Readies the partitions that a command is about to drop.  DROP OWNED drops the
 * roles' tables, and may cascade to their schemas'.
 */
void
restore_order_before(const Node *statement)
{
	if (IsA(statement, DropStmt) && !XactReadOnly)
		before_drop((const DropStmt *) statement);
	else if (IsA(statement, DropOwnedStmt) && !XactReadOnly)
		release_all_of(
			NIL, roleSpecsToIds(((const DropOwnedStmt *) statement)->roles));
}

/* A partition that is detached loses its copy of the trigger. */
void
restore_order_trigger_dropped(Oid trigger)
{
	remove_dependency(capture_trigger_fetch(trigger, NULL));
}
