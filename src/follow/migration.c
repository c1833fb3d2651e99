/*
 * migration.c
 *	  Keeping capture in step with a command, and announcing what it did.
 *
 * Each table that a command has touched is compared with what it was.  Its
 * triggers' options follow its columns, however they were made.  For those of
 * capture_table, what happened to a table and its partitions adds up to at most
 * one ALTER or DROP event, published with writers locked out, so that it
 * comes between the rows of the old shape and those of the new.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "capture/event.h"
#include "capture/order.h"
#include "follow/migration.h"
#include "follow/repair.h"
#include "follow/state.h"
#include "util/extension.h"
#include "util/subtransaction.h"

/* What there is to say about one trigger that capture_table has made. */
typedef struct News
{
	Oid trigger;
	const char *missed_rows; /* why rows changed without events, or NULL */
	const char *if_any_rows; /* likewise, unless the table is empty */
} News;

typedef struct Migration
{
	Command *command;
	Snapshot before;
	List *retyped;	/* Columns whose values now read differently */
	List *reshaped; /* OIDs of the tables whose events now read differently */
	List *news;
} Migration;

/* A table that the command has touched.  Either shape may be NULL. */
typedef struct Touched
{
	Oid relid;
	TableShape *before;
	TableShape *after;
} Touched;

/* An attempt to lock the writers of several tables out. */
typedef struct LockOut
{
	List *tables;
	int reached; /* the index of the one that it is waiting for */
	int patience_ms;
} LockOut;

/* Notes the columns that hold a type's values, however deep inside others. */
static void
find_columns_of_type(Migration *migration, Oid type)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	check_stack_depth();
	ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(TypeRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(type));
	scan = systable_beginscan(catalog, DependReferenceIndexId, true, NULL,
							  lengthof(keys), keys);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend user = (Form_pg_depend) GETSTRUCT(tuple);

		if (user->classid == TypeRelationId)
			find_columns_of_type(migration, user->objid);
		else if (user->classid == RelationRelationId && user->objsubid > 0 &&
				 OidIsValid(get_rel_type_id(user->objid)))
		{
			migration->retyped =
				lappend(migration->retyped, palloc(sizeof(Column)));
			*(Column *) llast(migration->retyped) =
				(Column){user->objid, user->objsubid};
			find_columns_of_type(migration, get_rel_type_id(user->objid));
		}
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

/* Any table's row type can be a column's, as a composite type can. */
static void
find_columns_of_row_type(Migration *migration, Oid relid)
{
	int known = list_length(migration->retyped);
	Oid type = get_rel_type_id(relid);
	TableShape *before;
	TableShape *after;

	if (OidIsValid(type))
		find_columns_of_type(migration, type);
	if (list_length(migration->retyped) == known)
		return;
	before = table_shape_read(relid, migration->before);
	after = table_shape_read(relid, NULL);
	if (before == NULL || after == NULL ||
		!table_shape_columns_differ(before, after))
		migration->retyped = list_truncate(migration->retyped, known);
}

static List *
without_repeats(List *oids)
{
	list_sort(oids, list_oid_cmp);
	list_deduplicate_oid(oids);
	return oids;
}

/* The relations that may look different in events, each once. */
static List *
find_touched(Migration *migration)
{
	Command *command = migration->command;
	List *tables = without_repeats(list_copy(command->tables));
	ListCell *cell;

	foreach(cell, command->types)
		find_columns_of_type(migration, lfirst_oid(cell));
	foreach(cell, tables)
		find_columns_of_row_type(migration, lfirst_oid(cell));
	foreach(cell, migration->retyped)
		tables = lappend_oid(tables, ((Column *) lfirst(cell))->relid);
	foreach(cell,
			command->schemas ? capture_triggers_of(InvalidOid, NULL) : NIL)
	{
		Oid relid = ((CaptureTrigger *) lfirst(cell))->relid;

		if (list_member_oid(command->schemas, get_rel_namespace(relid)))
			tables = lappend_oid(tables, relid);
	}
	return without_repeats(tables);
}

/* The numbers of those Columns that are this table's. */
static Bitmapset *
columns_in(List *columns, Oid relid)
{
	Bitmapset *attnums = NULL;
	ListCell *cell;

	foreach(cell, columns)
	{
		if (((Column *) lfirst(cell))->relid == relid)
			attnums =
				bms_add_member(attnums, ((Column *) lfirst(cell))->attnum);
	}
	return attnums;
}

/* Asks for an ALTER event for the table that the trigger's events name. */
static News *
add_news(Migration *migration, CaptureTrigger *trigger, Snapshot snapshot,
		 const char *missed_rows)
{
	Oid top = capture_trigger_top(trigger, snapshot)->trigger.tgoid;
	News *news = NULL;
	ListCell *cell;

	foreach(cell, migration->news)
	{
		if (((News *) lfirst(cell))->trigger == top)
			news = lfirst(cell);
	}
	if (news == NULL)
	{
		news = palloc0(sizeof(News));
		news->trigger = top;
		migration->news = lappend(migration->news, news);
	}
	if (missed_rows != NULL)
		news->missed_rows = missed_rows;
	return news;
}

/* The stream is InvalidOid if the command has dropped it too. */
static Feed
feed_of(const CaptureTrigger *trigger)
{
	return (Feed){
		stream_lookup(trigger->trigger.tgargs[0], STREAM_CAPTURE, true),
		trigger->relid};
}

/* Publishes an ALTER or a DROP.  The caller has locked the stream. */
static void
announce(Migration *migration, Feed feed, const char *op,
		 const TableShape *table, const char *members)
{
	Event event = event_of_table(
		op, capture_table_members(table->schema, table->name), members);
	Stream stream;

	stream_open_locked(&stream, feed.stream);
	order_publish_barrier(&stream, &event, feed.table,
						  MomentOfCommand(migration->command->last));
	stream_close(&stream);
}

/* A trigger of capture_table's, or a copy of one, is new. */
static void
trigger_added(Migration *migration, const Touched *table,
			  CaptureTrigger *trigger)
{
	if (!OidIsValid(trigger->parent))
	{
		if (state_begin(feed_of(trigger)))
			add_news(migration, trigger, NULL, "capture was interrupted");
	}
	else if (table->before != NULL &&
			 capture_trigger_fetch(
				 capture_trigger_top(trigger, NULL)->trigger.tgoid,
				 migration->before) != NULL)
		add_news(migration, trigger, NULL,
				 list_member_oid(migration->command->filled, table->relid)
					 ? "a partition was attached"
					 : NULL);
}

/* Or it is gone, with its table or by itself. */
static void
trigger_removed(Migration *migration, const Touched *table,
				CaptureTrigger *trigger)
{
	Feed feed;

	if (OidIsValid(trigger->parent))
	{
		add_news(migration, trigger, migration->before,
				 list_member_oid(migration->command->filled, table->relid)
					 ? "a partition was detached or dropped"
					 : NULL);
		return;
	}
	feed = feed_of(trigger);
	if (!OidIsValid(feed.stream) || migration->command->deliberate)
		return;
	if (table->after == NULL)
		announce(migration, feed, "DROP", table->before, "");
	state_end(feed, table->after == NULL ? "the table was dropped"
										 : "its trigger was dropped");
}

/* Whether events show a column whose type's values now read differently. */
static bool
uses_retyped_column(Migration *migration, Oid relid, const CapturedShape *shape)
{
	Bitmapset *retyped = columns_in(migration->retyped, relid);
	int attnum = -1;

	while ((attnum = bms_next_member(retyped, attnum)) >= 0)
	{
		Form_pg_attribute column = table_shape_column(shape->table, attnum);

		if (column != NULL && captured_shape_uses(shape, column))
			return true;
	}
	return false;
}

/*
 * A restore with --disable-triggers may be about to bring the stream's events
 * too, which needs a stream that has had none.  So it only raises the alert.
 */
static void
trigger_enabled(Migration *migration, CaptureTrigger *trigger)
{
	const char *cause = "capture was disabled";

	if (session_is_restoring())
		state_note_missed_rows(feed_of(capture_trigger_top(trigger, NULL)),
							   cause);
	else
		add_news(migration, trigger, NULL, cause);
}

/* A trigger of capture_table's is still there.  Of a partition, only its rows
 * are anyone's business. */
static void
trigger_kept(Migration *migration, const Touched *table,
			 const CaptureTrigger *old, CaptureTrigger *trigger)
{
	CapturedShape before = {table->before, capture_options_read(&old->trigger)};
	CapturedShape after = {table->after,
						   capture_options_read(&trigger->trigger)};
	ShapeChange change = captured_shape_compare(
		&before, &after, columns_in(migration->command->altered, table->relid));
	bool is_top = !OidIsValid(trigger->parent);

	if (uses_retyped_column(migration, table->relid, &after))
		change.missed_rows = "a column's type was altered";
	if (old->trigger.tgenabled == TRIGGER_DISABLED &&
		trigger->trigger.tgenabled != TRIGGER_DISABLED)
		trigger_enabled(migration, trigger);
	if (change.missed_rows != NULL)
		add_news(migration, trigger, NULL, NULL)->if_any_rows =
			change.missed_rows;
	else if (is_top && change.any)
		add_news(migration, trigger, NULL, NULL);
	if (is_top && (change.any || change.missed_rows != NULL))
		migration->reshaped = lappend_oid(migration->reshaped, table->relid);
	if (is_top && change.renamed)
	{
		state_rename(feed_of(trigger));
		if (state_begin(feed_of(trigger)))
			add_news(migration, trigger, NULL,
					 "it took the name of another table");
	}
}

/* The same trigger of capture_table's in another list, or NULL. */
static CaptureTrigger *
counterpart(List *triggers, const CaptureTrigger *trigger)
{
	ListCell *cell;

	foreach(cell, triggers)
	{
		CaptureTrigger *other = lfirst(cell);

		if (other->trigger.tgoid == trigger->trigger.tgoid &&
			capture_trigger_is_managed(&other->trigger,
									   trigger->trigger.tgargs[0]))
			return other;
	}
	return NULL;
}

/* Whether any of the triggers publishes to the stream. */
static bool
any_feeds(List *triggers, const char *stream)
{
	ListCell *cell;

	foreach(cell, triggers)
	{
		if (strcmp(((CaptureTrigger *) lfirst(cell))->trigger.tgargs[0],
				   stream) == 0)
			return true;
	}
	return false;
}

/* Works out the news from a table's triggers as they were and as they are. */
static void
compare_triggers(Migration *migration, const Touched *table, List *before,
				 List *after)
{
	ListCell *cell;

	foreach(cell, before)
	{
		CaptureTrigger *old = lfirst(cell);

		if (capture_trigger_is_managed(&old->trigger, NULL) &&
			counterpart(after, old) == NULL)
			trigger_removed(migration, table, old);
		if (!OidIsValid(old->parent) && !old->trigger.tgisinternal &&
			!any_feeds(after, old->trigger.tgargs[0]))
			bookmark_forget(feed_of(old));
	}
	foreach(cell, after)
	{
		CaptureTrigger *trigger = lfirst(cell);
		CaptureTrigger *old = counterpart(before, trigger);

		if (!capture_trigger_is_managed(&trigger->trigger, NULL))
			continue;
		if (old == NULL)
			trigger_added(migration, table, trigger);
		else
			trigger_kept(migration, table, old, trigger);
	}
}

/* pg_upgrade carries the extension's tables over as they are. */
static void
follow_table(Migration *migration, Oid relid)
{
	List *before = capture_triggers_of(relid, migration->before);
	List *after = capture_triggers_of(relid, NULL);
	Touched table = {relid};
	ListCell *cell;

	if (before == NIL && after == NIL)
		return;
	table.before = table_shape_read(relid, migration->before);
	table.after = table_shape_read(relid, NULL);
	foreach(cell, after)
		repair_trigger(lfirst(cell), table.before, table.after);
	if (!IsBinaryUpgrade && !extension_is_outdated())
		compare_triggers(migration, &table, before,
						 capture_triggers_of(relid, NULL));
}

/* Migrations that set up a new database leave no mirror behind. */
static const char *
why_rows_changed(const News *news, Oid relid)
{
	List *tables = list_make1_oid(relid);
	ListCell *cell;

	if (news->missed_rows != NULL || news->if_any_rows == NULL)
		return news->missed_rows;
	if (get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE)
		tables = find_all_inheritors(relid, AccessShareLock, NULL);
	foreach(cell, tables)
	{
		if (table_may_have_rows(lfirst_oid(cell)))
			return news->if_any_rows;
	}
	return NULL;
}

/* There is nothing to say of the partitions of a table whose capture has ended.
 */
static void
announce_alter(Migration *migration, const News *news)
{
	CaptureTrigger *trigger = capture_trigger_fetch(news->trigger, NULL);
	CaptureTrigger *old =
		capture_trigger_fetch(news->trigger, migration->before);
	CapturedShape before;
	CapturedShape after;
	const char *cause;
	Feed feed;

	if (trigger == NULL || !capture_trigger_is_managed(&trigger->trigger, NULL))
		return;
	feed = feed_of(trigger);
	before = after = (CapturedShape){table_shape_read(feed.table, NULL),
									 capture_options_read(&trigger->trigger)};
	if (old != NULL)
		before =
			(CapturedShape){table_shape_read(feed.table, migration->before),
							capture_options_read(&old->trigger)};

	cause = why_rows_changed(news, feed.table);
	announce(migration, feed, "ALTER", after.table,
			 captured_shape_describe(&before, &after, cause != NULL));
	if (cause != NULL)
		state_note_missed_rows(feed, cause);
}

/*
 * The server renames a schema, a type's members or a partitioned table without
 * waiting for those who write to the tables, whose events of the old shape
 * would then follow the ALTER.  Most other commands have these locks already.
 */
static void
lock_out_writers(Oid relid)
{
	LockRelationOid(relid, ShareRowExclusiveLock);
	if (get_rel_relkind(relid) == RELKIND_PARTITIONED_TABLE)
		find_all_inheritors(relid, ShareRowExclusiveLock, NULL);
}

/* For subtransaction_run.  Only the first table is waited for without limit. */
static void
try_lock_out(void *arg)
{
	LockOut *attempt = arg;
	int level;

	attempt->reached = 0;
	lock_out_writers(linitial_oid(attempt->tables));
	level = NewGUCNestLevel();
	set_config_option("lock_timeout", psprintf("%d", attempt->patience_ms),
					  PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
					  false);
	while (++attempt->reached < list_length(attempt->tables))
		lock_out_writers(list_nth_oid(attempt->tables, attempt->reached));
	AtEOXact_GUC(true, level);
}

/*
 * A writer that has one of the tables may be about to want another that is
 * locked already.  So before that counts as a deadlock, this lets go of them
 * all, and starts again with the one that was busy.  It grows more patient, or
 * long writers could keep it out for ever.
 */
static void
lock_out_writers_of_all(List *tables)
{
	LockOut attempt = {tables, .patience_ms = DeadlockTimeout / 10 + 1};
	ErrorData *error;

	while (tables != NIL &&
		   (error = subtransaction_run(try_lock_out, &attempt)) != NULL)
	{
		Oid busy;

		if (attempt.reached == 0 ||
			error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
			ReThrowError(error);
		busy = list_nth_oid(attempt.tables, attempt.reached);
		attempt.tables = lcons_oid(busy, list_delete_oid(attempt.tables, busy));
		attempt.patience_ms = Min(attempt.patience_ms, PG_INT32_MAX / 2) * 2;
	}
}

/* The catalogs as they now are, but for what the command has done. */
static Snapshot
snapshot_before(const Command *command)
{
	/* Registering makes a copy, which is ours to set back. */
	Snapshot snapshot = RegisterSnapshot(GetCatalogSnapshot(TriggerRelationId));

	snapshot->curcid = command->first;
	return snapshot;
}

/* Called when a command that has touched some relation or type is over. */
void
migration_finish(Command *command)
{
	Migration migration = {command};
	MemoryContext caller_context;
	MemoryContext context;
	ListCell *cell;

	CommandCounterIncrement();
	if (!OidIsValid(capture_function()))
		return;
	context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring migration", ALLOCSET_DEFAULT_SIZES);
	caller_context = MemoryContextSwitchTo(context);

	migration.before = snapshot_before(command);
	foreach(cell, find_touched(&migration))
		follow_table(&migration, lfirst_oid(cell));
	UnregisterSnapshot(migration.before);
	lock_out_writers_of_all(without_repeats(migration.reshaped));

	/* A migration that this one has waited for has announced itself. */
	migration.before = snapshot_before(command);
	foreach(cell, migration.news)
		announce_alter(&migration, lfirst(cell));
	UnregisterSnapshot(migration.before);

	MemoryContextSwitchTo(caller_context);
	MemoryContextDelete(context);
}
