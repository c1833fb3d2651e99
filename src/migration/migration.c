/*
 * migration.c
 *	  Keeping capture in step with a command, and announcing what it did.
 *
 * Each table that a command has touched is compared with what it was.  Its
 * triggers' options follow its columns, however they were made.  For those of
 * capture_table, what happened to a table and its partitions adds up to at most
 * one ALTER or DROP event, published with writers locked out, so that it
 * comes between the rows of the old shape and those of the new.  A partition
 * that has left is a TRUNCATE instead, if a mirror can pick out its rows.
 *
 * A command of a table's owner waits for the table and its stream, and fails
 * with them, as a write does.  So does anyone's command that alters an object
 * of that owner's.  But anyone can capture a table that uses another role's
 * type or schema, and then lock the table or fill the stream.  So for any other
 * command, what cannot be done at once is given up, and the table then needs a
 * backfill.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "capture/event.h"
#include "capture/order.h"
#include "capture/partition.h"
#include "capture/shard.h"
#include "catalog/namespace.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_enum.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "catalog/restoring.h"
#include "commands/trigger.h"
#include "migration/bookmark.h"
#include "migration/coverage.h"
#include "migration/feed.h"
#include "migration/locks.h"
#include "migration/mend_trigger.h"
#include "migration/migration.h"
#include "migration/need.h"
#include "migration/table_shape.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/* How long one command waits, in all, for other roles' tables and streams. */
#define PATIENCE_MS 250

#define CAUSE_ATTACHED "a partition was attached"
#define CAUSE_SWAPPED "it took the name of another table"
#define UNANNOUNCED "a migration could not be announced"

typedef struct Migration
{
	Command *command;
	long patience_ms; /* what is left of that */

	/* These differ by the command's work, and by nobody else's. */
	Snapshot before;
	Snapshot after;

	List *retyped;	/* Columns whose values now read differently */
	List *extended; /* Columns that hold an enum which has gained a value */
	List *news;
} Migration;

/* A partition that has come or gone, with any partitions of its own. */
typedef struct Moved
{
	Oid relid;
	char *name;			/* as from table_name_members */
	Oid parent_trigger; /* of which it has, or had, a copy */
	PartitionBoundSpec *bound;
} Moved;

/* What there is to say about one trigger that capture_table has made. */
typedef struct News
{
	Migration *migration;
	CaptureTrigger *trigger;
	Feed feed;
	TableShape *dropped;	 /* the table as it was, if it is gone */
	bool reshaped;			 /* the events of its rows now read differently */
	const char *missed_rows; /* why rows changed without events, or NULL */
	const char *if_any_rows; /* the same, unless the table is empty */
	bool altered;			 /* there is an ALTER to publish */

	List *attached; /* Moved pointers */
	List *removed;
	bool attached_rows;
	bool removed_rows;
	bool any_created; /* a new partition may have rows of those removed */
	bool required;	  /* the command fails if it cannot be published */
} News;

/* A table that the command has touched.  Either shape may be NULL. */
typedef struct Touched
{
	Migration *migration;
	Oid relid;
	TableShape *before;
	TableShape *after;
	List *old_triggers;
	List *triggers;
} Touched;

/*
 * Adds the columns of a type to one list, and the types made of it to another.
 */
static void
find_users_of_type(Oid type, List **columns, List **types)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(TypeRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(type));
	scan = systable_beginscan(catalog, DependReferenceIndexId, true, NULL,
							  lengthof(keys), keys);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_depend user = (Form_pg_depend) GETSTRUCT(tuple);

		CHECK_FOR_INTERRUPTS();
		if (user->classid == TypeRelationId)
			*types = list_append_unique_oid(*types, user->objid);
		else if (user->classid == RelationRelationId && user->objsubid > 0 &&
				 OidIsValid(get_rel_type_id(user->objid)))
		{
			*columns = lappend(*columns, palloc(sizeof(AlteredColumn)));
			*(AlteredColumn *) llast(*columns) =
				(AlteredColumn){user->objid, user->objsubid};
			*types =
				list_append_unique_oid(*types, get_rel_type_id(user->objid));
		}
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

/* The Columns that hold a type's values, however deep inside other types. */
static List *
columns_of_type(Oid type)
{
	List *types = list_make1_oid(type);
	List *columns = NIL;

	for (int i = 0; i < list_length(types); i++)
		find_users_of_type(list_nth_oid(types, i), &columns, &types);
	return columns;
}

/* Any table's row type can be a column's, as a composite type can. */
static void
find_columns_of_row_type(Migration *migration, Oid relid)
{
	Oid type = get_rel_type_id(relid);
	List *columns = OidIsValid(type) ? columns_of_type(type) : NIL;
	TableShape *before;
	TableShape *after;

	if (columns == NIL)
		return;
	before = table_shape_read(relid, migration->before);
	after = table_shape_read(relid, migration->after);
	if (before != NULL && after != NULL &&
		table_shape_columns_differ(before, after))
		migration->retyped = list_concat(migration->retyped, columns);
}

static int
count_enum_values(Oid type, Snapshot snapshot)
{
	return list_length(catalog_rows(EnumRelationId, EnumTypIdLabelIndexId,
									Anum_pg_enum_enumtypid, type, snapshot));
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
	List *columns = NIL;
	ListCell *cell;

	foreach(cell, command->types)
	{
		Oid type = lfirst_oid(cell);
		List *users = columns_of_type(type);

		columns = list_concat(columns, users);
		if (count_enum_values(type, migration->before) !=
			count_enum_values(type, migration->after))
			migration->extended = list_concat(migration->extended, users);
	}
	foreach(cell, command->retyped)
		migration->retyped =
			list_concat(migration->retyped, columns_of_type(lfirst_oid(cell)));
	foreach(cell, tables)
		find_columns_of_row_type(migration, lfirst_oid(cell));
	foreach(cell, list_concat(columns, migration->retyped))
		tables = lappend_oid(tables, ((AlteredColumn *) lfirst(cell))->relid);

	/* A schema's name is part of its tables' names, and of its types'. */
	foreach(cell, command->renamed_schema
					  ? capture_triggers_of(InvalidOid, NULL)
					  : NIL)
	{
		CaptureTrigger *trigger = lfirst(cell);

		if (!OidIsValid(trigger->parent) && !trigger->trigger.tgisinternal)
			tables = lappend_oid(tables, trigger->relid);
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
		if (((AlteredColumn *) lfirst(cell))->relid == relid)
			attnums = bms_add_member(attnums,
									 ((AlteredColumn *) lfirst(cell))->attnum);
	}
	return attnums;
}

/*
 * Takes no lock.  The stream is InvalidOid if the command has dropped it too.
 */
static Feed
feed_of(const CaptureTrigger *trigger)
{
	return (Feed){get_relname_relid(trigger->trigger.tgargs[0],
									get_namespace_oid(STREAM_SCHEMA, true)),
				  trigger->relid};
}

/* Rights over the owner do not count, or every table would be a superuser's. */
static bool
acts_for(const Migration *migration, Oid owner)
{
	return OidIsValid(owner) &&
		   (owner == GetUserId() || owner == migration->command->owner);
}

/*
 * A full or locked stream will soon take the event.  One that is out of service
 * may never, and so fails only its own owner's commands.
 */
static bool
is_required(const News *news)
{
	Oid owner = relid_owner(news->feed.stream);
	StreamSettings settings;

	if (!OidIsValid(owner) ||
		!acts_for(news->migration, news->dropped
									   ? news->dropped->owner
									   : relid_owner(news->feed.table)))
		return false;
	settings_parse(settings_fetch_options(news->feed.stream),
				   news->trigger->trigger.tgargs[0], &settings);
	return owner == GetUserId() || !(settings.moved || settings.following);
}

/* A LossReporter. */
static void
note_unannounced(Oid stream, Oid table)
{
	feed_note_missed_rows((Feed){stream, table}, UNANNOUNCED);
}

/* The News of the table that the trigger's events name. */
static News *
news_of(Migration *migration, CaptureTrigger *trigger, Snapshot snapshot)
{
	CaptureTrigger *top = capture_trigger_top(trigger, snapshot);
	News *news;
	ListCell *cell;

	foreach(cell, migration->news)
	{
		if (((News *) lfirst(cell))->trigger->trigger.tgoid ==
			top->trigger.tgoid)
			return lfirst(cell);
	}
	news = palloc(sizeof(News));
	*news = (News){migration, top, feed_of(top)};
	migration->news = lappend(migration->news, news);
	return news;
}

/* Asks for an ALTER of that table. */
static News *
add_news(Migration *migration, CaptureTrigger *trigger, Snapshot snapshot,
		 const char *missed_rows)
{
	News *news = news_of(migration, trigger, snapshot);

	news->altered = true;
	if (missed_rows != NULL)
		news->missed_rows = missed_rows;
	return news;
}

/*
 * Publishes an event about a table.  Whoever alters a type does not choose
 * which streams hear of that, so the session's headers stay out of strangers'
 * events.  partition is NULL unless it is about those rows of one.
 */
static void
announce(const News *news, EventOp op, const TableShape *table,
		 const char *members, const Moved *partition, const PartitionRows *rows)
{
	CapturedShape shape = {table,
						   capture_options_read(&news->trigger->trigger)};
	int level = NewGUCNestLevel();
	Stream stream;
	Event event;

	if (!has_privs_of_role(GetUserId(), table->owner))
		set_config_option("stream_ring.headers", "", PGC_USERSET, PGC_S_SESSION,
						  GUC_ACTION_SAVE, true, 0, false);
	members = psprintf("%s%s%s", members,
					   partition ? partition_members(partition->name, rows)
								 : condition_member(shard_rows(&shape.options)),
					   shard_member(&shape.options));
	event = event_of_some_rows(op, captured_shape_name(&shape), members,
							   partition ? rows->scope : NULL);
	stream_open(&stream, news->trigger->trigger.tgargs[0], STREAM_CAPTURE);
	order_publish_barrier(&stream, &event, news->feed.table,
						  MomentOfCommand(news->migration->command->last));
	if (!news->required)
		pending_make_optional(&stream, news->feed.table, note_unannounced);
	stream_close(&stream);
	AtEOXact_GUC(true, level);
}

/*
 * Adds a partition to a list, unless its parent has come or gone with it.  It
 * is attached under one of the snapshots, and not under the other.
 */
static void
note_moved(List **list, const TableShape *table, const CaptureTrigger *trigger,
		   Snapshot attached, Snapshot other)
{
	CapturedShape shape = {table, capture_options_read(&trigger->trigger)};

	if (capture_trigger_fetch(trigger->parent, other) == NULL)
		return;
	*list = lappend(*list, palloc(sizeof(Moved)));
	*(Moved *) llast(*list) =
		(Moved){trigger->relid, captured_shape_name(&shape), trigger->parent,
				partition_bound(trigger->relid, attached)};
}

/* Is the trigger's table a copy of a shard that is on another server? */
static bool
is_in_transit(const CaptureTrigger *trigger)
{
	CaptureOptions options = capture_options_read(&trigger->trigger);

	return shard_place(&options, false) == SHARD_ELSEWHERE;
}

/*
 * The trigger may be a shard's, and have been created or replaced.
 * capture_table has run on another server, so its part is done here.
 */
static void
shard_captured(Migration *migration, CaptureTrigger *trigger)
{
	CaptureOptions options = capture_options_read(&trigger->trigger);
	CaptureTrigger *old =
		capture_trigger_fetch(trigger->trigger.tgoid, migration->before);

	if (options.shard == NULL || OidIsValid(trigger->parent))
		return;
	if (old != NULL && capture_trigger_is_distributed(&old->trigger))
		add_news(migration, trigger, NULL,
				 "the node that published it has left");
	else if (options.backfill_role != NULL &&
			 (old == NULL ||
			  capture_options_read(&old->trigger).backfill_role == NULL) &&
			 !bookmark_has_been_whole(feed_of(trigger)) &&
			 !is_in_transit(trigger))
		feed_note_missed_rows(feed_of(trigger), CAUSE_UNLOADED);
}

/* A trigger of capture_table's, or a copy of one, is new. */
static void
trigger_added(Migration *migration, const Touched *table,
			  CaptureTrigger *trigger)
{
	News *news;

	coverage_follow(feed_of(trigger), NULL, table->after);
	if (!OidIsValid(trigger->parent))
	{
		if (feed_begin(feed_of(trigger)))
			add_news(migration, trigger, NULL, "capture was interrupted");
		return;
	}
	if (capture_trigger_fetch(capture_trigger_top(trigger, NULL)->trigger.tgoid,
							  migration->before) == NULL)
		return;
	if (table->before == NULL)
	{
		news_of(migration, trigger, NULL)->any_created = true;
		return;
	}
	news = add_news(migration, trigger, NULL, NULL);
	news->attached_rows |=
		list_member_oid(migration->command->filled, table->relid);
	note_moved(&news->attached, table->after, trigger, migration->after,
			   migration->before);
}

static const char *
why_ended(const Touched *table)
{
	return table->after == NULL ? "the table was dropped"
								: "its trigger was dropped";
}

/* A trigger of capture_table's is gone, with its table or by itself. */
static void
trigger_removed(Migration *migration, const Touched *table,
				CaptureTrigger *trigger)
{
	Feed feed = feed_of(trigger);
	bool had_rows = coverage_follow(feed, table->before, NULL) ||
					list_member_oid(migration->command->filled, table->relid);

	if (OidIsValid(trigger->parent))
	{
		News *news = news_of(migration, trigger, migration->before);

		news->removed_rows |= had_rows;
		note_moved(&news->removed, table->before, trigger, migration->before,
				   migration->after);
		need_forget(news->feed, (Need){table->relid});
		return;
	}
	if (!OidIsValid(feed.stream))
		return;
	if (table->after == NULL)
		add_news(migration, trigger, NULL, NULL)->dropped = table->before;

	/* Shards come and go by commands on their table, which is not here. */
	if (capture_options_read(&trigger->trigger).shard == NULL)
		feed_end(feed, why_ended(table));
	else if (need_first(feed, &(Need){0}) && is_in_transit(trigger))
		feed_end(feed,
				 "the shard has left this node, and still needs a backfill");
	else
		feed_forget(feed, NULL);
}

/* Whether events show any of those Columns that are this table's. */
static bool
uses_any(List *columns, Oid relid, const CapturedShape *shape)
{
	Bitmapset *attnums = columns_in(columns, relid);
	int attnum = -1;

	while ((attnum = bms_next_member(attnums, attnum)) >= 0)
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

	if (restoring_awaits_data(feed_of(trigger).stream))
		feed_note_missed_rows(feed_of(capture_trigger_top(trigger, NULL)),
							  cause);
	else
		add_news(migration, trigger, NULL, cause);
}

/*
 * A trigger of capture_table's is still there.  Of a partition, only its rows
 * are anyone's business.
 */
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

	if (uses_any(migration->retyped, table->relid, &after))
		change.missed_rows = "a column's type was altered";
	if (coverage_follow(feed_of(trigger), table->before, table->after))
		add_news(migration, trigger, NULL, CAUSE_EMPTIED);
	if (old->trigger.tgenabled == TRIGGER_DISABLED &&
		trigger->trigger.tgenabled != TRIGGER_DISABLED)
		trigger_enabled(migration, trigger);
	if (change.missed_rows != NULL)
		add_news(migration, trigger, NULL, NULL)->if_any_rows =
			change.missed_rows;
	if (is_top && (change.any || change.missed_rows != NULL))
		add_news(migration, trigger, NULL, NULL)->reshaped = true;
	else if (is_top && (change.redescribed ||
						uses_any(migration->extended, table->relid, &after)))
		add_news(migration, trigger, NULL, NULL);
	if (is_top && change.renamed)
	{
		feed_rename(feed_of(trigger));
		if (feed_begin(feed_of(trigger)))
			add_news(migration, trigger, NULL, CAUSE_SWAPPED);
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

/*
 * A distributed table's own trigger has no news, since its shards announce
 * everything.  Only the server that ran capture_table remembers its capture.
 */
static void
follow_distributed(const Touched *table, const CaptureTrigger *old)
{
	Feed feed = feed_of(old);

	if (table->after == NULL ||
		!any_feeds(table->triggers, old->trigger.tgargs[0]))
		feed_end(feed, why_ended(table));
	else if (capture_trigger_depends_on(old->trigger.tgoid, feed.stream) &&
			 (strcmp(table->before->schema, table->after->schema) != 0 ||
			  strcmp(table->before->name, table->after->name) != 0))
	{
		feed_rename(feed);
		if (feed_begin(feed))
			feed_note_missed_rows(feed, CAUSE_SWAPPED);
	}
}

/* Works out the news from a Touched's triggers as they were and as they are. */
static void
compare_triggers(void *arg)
{
	const Touched *table = arg;
	Migration *migration = table->migration;
	List *before = table->old_triggers;
	List *after = table->triggers;
	ListCell *cell;

	foreach(cell, before)
	{
		CaptureTrigger *old = lfirst(cell);

		if (capture_trigger_is_managed(&old->trigger, NULL) &&
			counterpart(after, old) == NULL)
			trigger_removed(migration, table, old);
		if (capture_trigger_is_distributed(&old->trigger) &&
			!OidIsValid(old->parent) && OidIsValid(feed_of(old).stream))
			follow_distributed(table, old);
		if (!OidIsValid(old->parent) && !old->trigger.tgisinternal &&
			!any_feeds(after, old->trigger.tgargs[0]))
		{
			bookmark_forget(feed_of(old));
			need_forget_all(feed_of(old));
		}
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
		shard_captured(migration, trigger);
	}
}

/* Finds the news of one table. */
static void
follow_table(Migration *migration, Oid relid)
{
	Touched table = {migration, relid,
					 .old_triggers =
						 capture_triggers_of(relid, migration->before),
					 .triggers = capture_triggers_of(relid, migration->after)};
	List *triggers = list_concat_copy(table.old_triggers, table.triggers);
	ListCell *cell;

	if (triggers == NIL)
		return;
	table.before = table_shape_read(relid, migration->before);
	table.after = table_shape_read(relid, migration->after);
	if (acts_for(migration, (table.after ? table.after : table.before)->owner))
		compare_triggers(&table);
	else if (!locks_try_briefly(&migration->patience_ms, compare_triggers,
								&table))
	{
		foreach(cell, triggers)
		{
			CaptureTrigger *trigger = lfirst(cell);

			if (capture_trigger_is_managed(&trigger->trigger, NULL))
				add_news(migration, trigger, migration->before, UNANNOUNCED);
		}
	}
}

/* Migrations that set up a new database leave no mirror behind. */
static const char *
why_rows_changed(const News *news, Oid relid)
{
	ListCell *cell;

	if (news->missed_rows != NULL || news->if_any_rows == NULL)
		return news->missed_rows;
	foreach(cell, table_with_partitions(relid, AccessShareLock))
	{
		if (table_may_have_rows(lfirst_oid(cell)))
			return news->if_any_rows;
	}
	return NULL;
}

/* The plan is the parent's, which the command has locked. */
static PartitionRows
rows_of(const Moved *partition)
{
	CaptureTrigger *trigger =
		capture_trigger_fetch(partition->parent_trigger, NULL);
	Relation parent = table_open(trigger->relid, AccessShareLock);
	CapturePlan *plan = capture_plan_acquire(parent, &trigger->trigger);
	volatile PartitionRows rows;

	PG_TRY();
	{
		rows = partition_rows(plan, parent, trigger->relid, partition->bound);
	}
	PG_FINALLY();
	{
		capture_plan_release();
	}
	PG_END_TRY();
	table_close(parent, NoLock);
	return rows;
}

/*
 * Publishes a TRUNCATE for each partition that has left.  What that cannot say
 * is left to an ALTER, as when a command splits or merges partitions.
 */
static void
announce_removals(News *news, const TableShape *table)
{
	ListCell *cell;

	foreach(cell, news->removed)
	{
		const Moved *partition = lfirst(cell);
		PartitionRows rows = {0};

		if (!news->any_created && news->attached == NIL)
			rows = rows_of(partition);
		if (rows.sql != NULL)
			announce(news, OP_TRUNCATE, table, "", partition, &rows);
		else if (news->removed_rows)
			news->missed_rows = "a partition was detached or dropped";
		news->altered |= rows.sql == NULL;
	}
}

/*
 * If the rows that have changed are just those of an attached partition, and a
 * mirror can pick them out, records that they need a backfill and returns them.
 */
static PartitionRows
need_attached_rows(const News *news)
{
	PartitionRows rows = {0};

	if (list_length(news->attached) == 1 && !news->reshaped)
		rows = rows_of(linitial(news->attached));
	if (rows.sql != NULL &&
		need_add(news->feed,
				 (Need){((Moved *) linitial(news->attached))->relid}))
		return rows;
	return (PartitionRows){0};
}

static void
announce_alter(const News *news, const CapturedShape *after)
{
	Snapshot snapshot = catalogs_before(news->migration->command->first);
	CaptureTrigger *old =
		capture_trigger_fetch(news->trigger->trigger.tgoid, snapshot);
	Oid relid = news->feed.table;
	const char *cause = why_rows_changed(news, relid);
	CapturedShape before = *after;
	PartitionRows rows = {0};
	char *members;

	if (old != NULL)
		before = (CapturedShape){table_shape_read(relid, snapshot),
								 capture_options_read(&old->trigger)};
	members = captured_shape_describe(
		&before, after, columns_in(news->migration->command->altered, relid),
		cause != NULL || news->attached_rows);
	UnregisterSnapshot(snapshot);
	if (cause == NULL && news->attached_rows)
	{
		rows = need_attached_rows(news);
		if (rows.sql == NULL)
			cause = CAUSE_ATTACHED;
	}
	announce(news, OP_ALTER, after->table, members,
			 rows.sql ? linitial(news->attached) : NULL, &rows);
	if (cause != NULL)
		feed_note_missed_rows(news->feed, cause);
}

/*
 * Publishes a News of a table that is still there.  Two commands that alter a
 * table's types may hold no lock on it.  They take turns here, so that the
 * later event describes both changes.
 */
static void
announce_changes(void *arg)
{
	News *news = arg;
	Oid oid = news->trigger->trigger.tgoid;
	CaptureTrigger *trigger;
	CapturedShape shape;

	LockDatabaseObject(TriggerRelationId, oid, 0, ExclusiveLock);
	trigger = capture_trigger_fetch(oid, NULL);

	/* There is nothing to say of the partitions of a capture that has ended. */
	if (trigger == NULL || !capture_trigger_is_managed(&trigger->trigger, NULL))
		return;
	shape = (CapturedShape){table_shape_read(trigger->relid, NULL),
							capture_options_read(&trigger->trigger)};
	announce_removals(news, shape.table);
	if (news->altered)
		announce_alter(news, &shape);
}

static void
announce_drop(void *arg)
{
	const News *news = arg;

	announce(news, OP_DROP, news->dropped, "", NULL, NULL);
}

/*
 * The server renames a schema, a type's members or a partitioned table without
 * waiting for those who write to the tables, whose events of the old shape
 * would then follow the ALTER.  Most other commands have these locks already.
 */
static void
lock_out_writers(Migration *migration)
{
	List *own = NIL;
	ListCell *cell;

	foreach(cell, migration->news)
	{
		News *news = lfirst(cell);

		if (news->reshaped &&
			acts_for(migration, relid_owner(news->feed.table)))
			own = lappend_oid(own, news->feed.table);
		else if (news->reshaped &&
				 !locks_try_briefly(&migration->patience_ms,
									locks_keep_writers_out, &news->feed.table))
			news->missed_rows = "it was in use during another role's migration";
	}
	locks_keep_writers_out_of_all(without_repeats(own));
}

static void
follow_tables(Migration *migration)
{
	ListCell *cell;

	migration->before = catalogs_before(migration->command->first);
	migration->after = catalogs_before(InvalidCommandId);
	foreach(cell, find_touched(migration))
		follow_table(migration, lfirst_oid(cell));
	UnregisterSnapshot(migration->before);
	UnregisterSnapshot(migration->after);

	lock_out_writers(migration);
	foreach(cell, migration->news)
	{
		News *news = lfirst(cell);
		void (*publish)(void *) =
			news->dropped ? announce_drop : announce_changes;

		if ((!news->altered && news->removed == NIL) ||
			is_in_transit(news->trigger))
			continue;
		news->required = is_required(news);
		if (news->required)
			publish(news);
		else if (!locks_try_briefly(&migration->patience_ms, publish, news))
			feed_note_missed_rows(news->feed, UNANNOUNCED);
	}
}

/* Called when a command that has touched some relation or type is over. */
void
migration_finish(Command *command)
{
	Migration migration = {command, PATIENCE_MS};
	MemoryContext caller_context;
	MemoryContext context;
	ListCell *table;
	ListCell *trigger;

	CommandCounterIncrement();
	if (!OidIsValid(capture_function()))
		return;
	context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring migration", ALLOCSET_DEFAULT_SIZES);
	caller_context = MemoryContextSwitchTo(context);

	foreach(table, without_repeats(list_copy(command->tables)))
		foreach(trigger, capture_triggers_of(lfirst_oid(table), NULL))
			mend_trigger(lfirst(trigger));

	/* pg_upgrade carries the extension's tables over as they are. */
	if (!IsBinaryUpgrade)
		follow_tables(&migration);

	MemoryContextSwitchTo(caller_context);
	MemoryContextDelete(context);
}
