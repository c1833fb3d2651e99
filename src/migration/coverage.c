/*
 * coverage.c
 *	  Whether capture sees every row of a table.
 *
 * Triggers see the rows that this server keeps in the heap of a table that has
 * them.  A table with any other rows is refused a trigger and a backfill.  It
 * can also come to have such rows later, by ways that pass no hook of ours.  So
 * the view captures puts the same question each time that it is read, and shows
 * the capture as ended.
 *
 * An unlogged table is seen whole, until a crash or a failover empties it. That
 * empties stream_ring._intact too, where each one has a row.  One without its
 * row needs a backfill.  A restore writes no such row, since a dump does not
 * say whether the table had been emptied, and may have left its rows out.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "capture/catalog.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_am.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "catalog/restoring.h"
#include "commands/extension.h"
#include "migration/coverage.h"
#include "miscadmin.h"
#include "util/catalog_rows.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

/* Why some rows would pass no trigger.  The cause is NULL if none would. */
typedef struct Unseen
{
	const char *cause;
	const char *hint;
} Unseen;

PG_FUNCTION_INFO_V1(sr_unseen_rows);
PG_FUNCTION_INFO_V1(sr_vanished_rows);

/* A copy of a relation's row of pg_class, or NULL if it has been dropped. */
static Form_pg_class
class_of(Oid relid)
{
	HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid));

	return HeapTupleIsValid(tuple) ? (Form_pg_class) GETSTRUCT(tuple) : NULL;
}

/*
 * A table and all that inherit from it.  The view takes no lock on them, and
 * find_all_inheritors fails on one that has just been dropped.  detaching, if
 * given, is set if one of them is half detached.
 */
static List *
family_of(Oid relid, bool *detaching)
{
	List *family = list_make1_oid(relid);
	ListCell *cell;

	for (int i = 0; i < list_length(family); i++)
	{
		CHECK_FOR_INTERRUPTS();
		foreach(cell, catalog_rows(InheritsRelationId, InheritsParentIndexId,
								   Anum_pg_inherits_inhparent,
								   list_nth_oid(family, i), NULL))
		{
			Form_pg_inherits row = lfirst(cell);

			/* Only a child that is no partition can have two parents. */
			if (get_rel_relispartition(row->inhrelid) ||
				!list_member_oid(family, row->inhrelid))
				family = lappend_oid(family, row->inhrelid);
			if (detaching != NULL && row->inhdetachpending)
				*detaching = true;
		}
	}
	return family;
}

/* Whether an access method is the heap, under whatever name. */
static bool
is_heap(Oid access_method)
{
	Oid handler = GetSysCacheOid1(AMOID, Anum_pg_am_amhandler,
								  ObjectIdGetDatum(access_method));

	return OidIsValid(handler) &&
		   GetTableAmRoutine(handler) == GetHeapamTableAmRoutine();
}

/*
 * An object of that catalog on which the table has a normal dependency, or
 * InvalidOid.  Among relations, that is the parent which it inherits from.
 */
static Oid
depends_on(Oid relid, Oid class)
{
	Oid found = InvalidOid;
	ListCell *cell;

	foreach(cell, catalog_dependencies(RelationRelationId, relid))
	{
		Form_pg_depend row = lfirst(cell);

		if (row->objsubid == 0 && row->refclassid == class &&
			row->deptype == DEPENDENCY_NORMAL)
			found = row->refobjid;
	}
	return found;
}

/* Sets a scan key for a column of type name.  False if there is no such one. */
static bool
match_name(ScanKey key, Oid relid, const char *column, const char *value)
{
	AttrNumber attnum = get_attnum(relid, column);

	if (value == NULL || get_atttype(relid, attnum) != NAMEOID)
		return false;
	ScanKeyInit(key, attnum, BTEqualStrategyNumber, F_NAMEEQ,
				DirectFunctionCall1(namein, CStringGetDatum(value)));
	return true;
}

/*
 * TimescaleDB routes a hypertable's rows to children, and compresses and drops
 * those with no trigger.  Until the first child, only its own catalog tells.
 * Other roles can make a table of that name, so only a superuser's is believed.
 */
static bool
is_hypertable(Oid relid)
{
	Oid list = get_relname_relid(
		"hypertable", get_namespace_oid("_timescaledb_catalog", true));
	Form_pg_class class = class_of(list);
	ScanKeyData keys[2];
	Relation catalog;
	Snapshot snapshot;
	SysScanDesc scan;
	bool found;

	if (class == NULL || class->relkind != RELKIND_RELATION ||
		!superuser_arg(class->relowner) ||
		!match_name(&keys[0], list, "table_name", get_rel_name(relid)) ||
		!match_name(&keys[1], list, "schema_name",
					get_namespace_name(get_rel_namespace(relid))))
		return false;
	catalog = table_open(list, AccessShareLock);
	snapshot = RegisterSnapshot(GetLatestSnapshot());
	scan = systable_beginscan(catalog, InvalidOid, false, snapshot,
							  lengthof(keys), keys);
	found = HeapTupleIsValid(systable_getnext(scan));
	systable_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(catalog, AccessShareLock);
	return found;
}

/* Whether the table has a capture trigger for the stream. */
static bool
is_captured(Oid relid, const char *stream)
{
	ListCell *cell;

	foreach(cell, OidIsValid(relid) ? capture_triggers_of(relid, NULL) : NIL)
	{
		if (strcmp(((CaptureTrigger *) lfirst(cell))->trigger.tgargs[0],
				   stream) == 0)
			return true;
	}
	return false;
}

/*
 * Looks at how one table keeps its own rows.  No SQL command gives a table a
 * normal dependency on an extension, so one that has it has been taken over.
 * Citus records it for every table whose rows it keeps in shards.
 */
static Unseen
unseen_in(Oid relid, Form_pg_class class)
{
	const char *name = NameStr(class->relname);
	const char *publish =
		"Call stream_ring.publish where its rows are written.";
	char *extension =
		get_extension_name(depends_on(relid, ExtensionRelationId));

	if (extension != NULL)
		return (Unseen){psprintf("extension \"%s\" keeps the rows of \"%s\"",
								 extension, name),
						publish};
	if (is_hypertable(relid) ||
		is_hypertable(depends_on(relid, RelationRelationId)))
		return (Unseen){
			psprintf("\"%s\" is a hypertable, or a chunk of one", name),
			publish};
	if (class->relkind == RELKIND_FOREIGN_TABLE)
		return (Unseen){
			psprintf("\"%s\" is a foreign table, whose rows change elsewhere",
					 name),
			"Capture that table where its rows are stored."};
	if (class->relpersistence == RELPERSISTENCE_TEMP)
		return (Unseen){
			psprintf(
				"\"%s\" is temporary, so its rows go at a commit or with its session",
				name),
			"Use an unlogged table instead."};
	if (class->relkind == RELKIND_RELATION && !is_heap(class->relam))
		return (Unseen){
			psprintf("\"%s\" has an access method other than heap", name),
			"Run ALTER TABLE ... SET ACCESS METHOD heap."};
	return (Unseen){NULL};
}

/*
 * Looks at a table and all that inherit from it.  Partitions get copies of its
 * trigger.  Other children need their own, and their events have their names.
 */
static Unseen
find_unseen(Oid relid, const char *stream)
{
	bool has_partitions = get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE;
	ListCell *cell;

	foreach(cell, family_of(relid, NULL))
	{
		Oid member = lfirst_oid(cell);
		Form_pg_class class = class_of(member);
		Unseen unseen = class ? unseen_in(member, class) : (Unseen){NULL};

		if (unseen.cause != NULL)
			return unseen;

		/* Nothing keeps a child from being dropped or detached meanwhile. */
		if (class != NULL && member != relid && !has_partitions &&
			!is_captured(member, stream) &&
			list_member_oid(family_of(relid, NULL), member))
			return (Unseen){
				psprintf("\"%s\" inherits from it and is not captured",
						 NameStr(class->relname)),
				"Capture each of its children into the same stream first."};
	}
	return (Unseen){NULL};
}

/* Refuses a table that has rows which capture into this stream would miss. */
void
coverage_require(Oid relid, const char *stream)
{
	Unseen unseen = find_unseen(relid, stream);

	if (unseen.cause != NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot capture every row of table \"%s\": %s",
							   get_rel_name(relid), unseen.cause),
						errhint("%s", unseen.hint)));
}

/* Might a new trigger for this stream have come from a dump? */
static bool
may_be_restored(const char *stream)
{
	return IsBinaryUpgrade ||
		   restoring_by_this_command(get_relname_relid(
			   stream, get_namespace_oid(STREAM_SCHEMA, true)));
}

/*
 * Called for every trigger that is created, whatever its function.  A restore
 * must bring back what was dumped, which is never temporary.  TimescaleDB
 * copies a hypertable's triggers to each new chunk, and a refusal would fail
 * the INSERT that needs the chunk.  The view reports both.
 */
void
coverage_admit_trigger(Oid trigger_oid)
{
	CaptureTrigger *created = capture_trigger_fetch(trigger_oid, SnapshotSelf);
	Oid parent;

	if (created == NULL || created->trigger.tgisinternal ||
		created->trigger.tgnargs == 0 ||
		capture_trigger_is_distributed(&created->trigger) ||
		(may_be_restored(created->trigger.tgargs[0]) &&
		 get_rel_persistence(created->relid) != RELPERSISTENCE_TEMP))
		return;
	parent = depends_on(created->relid, RelationRelationId);
	if (!is_hypertable(parent) ||
		!is_captured(parent, created->trigger.tgargs[0]))
		coverage_require(created->relid, created->trigger.tgargs[0]);
}

/*
 * Called after a command, for a table or partition that has a trigger of
 * capture_table's.  A shape is NULL for the time that it had none.  Returns
 * true if it may have been emptied, and _intact can no longer show that.
 */
bool
coverage_follow(Feed feed, const TableShape *before, const TableShape *after)
{
	bool was_unlogged = before != NULL && before->unlogged;
	bool is_unlogged = after != NULL && after->unlogged;

	if (before != NULL && after != NULL &&
		before->access_method != after->access_method &&
		!is_heap(after->access_method))
		coverage_require(feed.table, get_rel_name(feed.stream));
	if (is_unlogged && !was_unlogged && !restoring_by_this_command(feed.stream))
		feed_mark_intact(feed);
	return was_unlogged && !is_unlogged && !feed_unmark_intact(feed);
}

/* Those of a table and its partitions that are unlogged, and lack their row. */
static List *
find_emptied(Feed feed, List *family)
{
	List *emptied = NIL;
	ListCell *cell;

	foreach(cell, family)
	{
		Feed member = {feed.stream, lfirst_oid(cell)};
		Form_pg_class class = class_of(member.table);

		if (class != NULL && class->relkind == RELKIND_RELATION &&
			class->relpersistence == RELPERSISTENCE_UNLOGGED &&
			(member.table == feed.table || class->relispartition) &&
			!feed_is_intact(member))
			emptied = lappend_oid(emptied, member.table);
	}
	return emptied;
}

/*
 * Rows that a crash has taken are recorded like those that a migration changes.
 * So a backfill that the crash interrupted starts again, and only one of every
 * row makes up for them.
 */
void
coverage_note_emptied(Feed feed)
{
	char *stream = get_rel_name(feed.stream);
	bool managed = false;
	ListCell *cell;

	foreach(cell, capture_triggers_of(feed.table, NULL))
	{
		CaptureTrigger *trigger = lfirst(cell);

		managed |= !OidIsValid(trigger->parent) &&
				   capture_trigger_is_managed(&trigger->trigger, stream);
	}
	if (!managed)
		return;
	foreach(cell, find_emptied(feed, family_of(feed.table, NULL)))
	{
		feed_note_missed_rows(feed, CAUSE_EMPTIED);
		feed_mark_intact((Feed){feed.stream, lfirst_oid(cell)});
	}
}

/*
 * For the view captures: why a table's capture cannot see every row, or NULL.
 */
Datum
sr_unseen_rows(PG_FUNCTION_ARGS)
{
	char *stream = get_rel_name(PG_GETARG_OID(0));
	const char *cause =
		stream ? find_unseen(PG_GETARG_OID(1), stream).cause : NULL;

	if (cause == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(cause));
}

/*
 * For the view captures: why rows may have left a table with nothing recorded
 * of it yet, or NULL.  A standby cannot read unlogged tables.  A DETACH
 * PARTITION CONCURRENTLY hides the partition's rows in its first transaction,
 * and may be cancelled before its second.
 */
Datum
sr_vanished_rows(PG_FUNCTION_ARGS)
{
	Feed feed = {PG_GETARG_OID(0), PG_GETARG_OID(1)};
	bool detaching = false;
	List *family = family_of(feed.table, &detaching);

	if (!RecoveryInProgress() && find_emptied(feed, family) != NIL)
		PG_RETURN_TEXT_P(cstring_to_text(CAUSE_EMPTIED));
	if (detaching)
		PG_RETURN_TEXT_P(cstring_to_text("a partition is half detached"));
	PG_RETURN_NULL();
}
