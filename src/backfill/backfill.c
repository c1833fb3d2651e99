/*
 * backfill.c
 *	  Publishing a table's existing rows.
 *
 * It is a loop of short transactions.  Each reads from stream_ring._backfill
 * where the last one stopped, takes one step, and commits that with its events,
 * so a backfill that is cancelled or crashes goes on from there.  A chunk of
 * rows takes two steps; see chunk.c.  It never queues for a lock on the table,
 * and holds nothing while it sleeps, so it keeps no migration waiting for long
 * and no row from vacuum.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "backfill/backfill.h"
#include "backfill/chunk.h"
#include "capture/partition.h"
#include "consumer/consumer.h"
#include "format/origin.h"
#include "migration/need.h"
#include "nodes/makefuncs.h"
#include "optimizer/optimizer.h"
#include "util/background.h"
#include "utils/partcache.h"
#include "backfill/key_scan.h"
#include "capture/event.h"
#include "capture/gate.h"
#include "capture/options.h"
#include "capture/scope.h"
#include "capture/shard.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "migration/capture_table.h"
#include "migration/coverage.h"
#include "migration/table_shape.h"
#include "miscadmin.h"
#include "optimizer/plancat.h"
#include "pgstat.h"
#include "publish/pending.h"
#include "storage/latch.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "stream/append.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* A wait is told to the caller once it has lasted this long. */
#define NOTICE_AFTER_MS 2000
#define LONGEST_SLEEP_MS 100

/* The server turns to another table after a wait of this length. */
#define TURN_PATIENCE_MS 150

/* Room for a whole chunk, kept so that each need not fault in new pages. */
#define STEP_MEMORY_BYTES (2 * 1024 * 1024)

/* What a step has come to. */
typedef enum StepOutcome
{
	STEP_TAKEN,
	STEP_READ, /* a chunk, for the next step to publish */
	STEP_HELD_UP,
	STEP_LOCKED_OUT, /* held up by a lock on the table */
	STEP_LAST
} StepOutcome;

/* One call. */
typedef struct Backfill
{
	BackfillOrder order;
	bool restart;		   /* the next step begins afresh */
	bool has_looked;	   /* for commits in flight ahead of the start mark */
	List *in_flight;	   /* the ids of those that have yet to end */
	MemoryContext context; /* outlasts the steps */
	Pacing pace;
	Chunk *chunk;	   /* what the last step has read, or NULL */
	LockRelId kept[3]; /* its stream, table and partition, locked meanwhile */
	TimestampTz held_up_since; /* of the present kind of wait */
	bool told;
} Backfill;

/* One transaction of it. */
typedef struct Step
{
	Backfill *backfill;
	Stream stream;
	Bookmark bookmark;
	Relation table;
	const Trigger *trigger;
	CaptureOptions options;
	Oid consumer_id; /* of the order's consumer, if it has one */
} Step;

/*
 * Opens a relation, or returns NULL if that would mean waiting or it is gone.
 * The lock is a writer's, so that a migration comes between two chunks as it
 * does between two writers, even one that lets readers in.
 */
static Relation
open_if_free(Oid relid)
{
	return ConditionalLockRelationOid(relid, RowExclusiveLock)
			   ? try_relation_open(relid, NoLock)
			   : NULL;
}

/*
 * Shows in the view captures, and in time to the caller, why nothing is moving.
 */
static StepOutcome
held_up(Step *step, const char *by)
{
	Backfill *backfill = step->backfill;

	bookmark_note_wait(backfill->order.feed, by);
	if (!backfill->told && backfill->held_up_since != 0 &&
		TimestampDifferenceExceeds(backfill->held_up_since,
								   GetCurrentTimestamp(), NOTICE_AFTER_MS))
	{
		backfill->told = true;
		ereport(
			NOTICE,
			(errmsg("backfill of table \"%s\" is waiting for %s",
					get_rel_name(backfill->order.feed.table), by),
			 errhint(
				 "It goes on by itself. If you cancel it, the same call resumes it.")));
	}
	return STEP_HELD_UP;
}

static StepOutcome
held_up_by_lock(Step *step)
{
	held_up(step, "a lock on the table");
	return STEP_LOCKED_OUT;
}

/*
 * The marks would name the whole table, and a mirror would then remove the rows
 * of its other partitions.
 */
static void
refuse_partition(CaptureTrigger *trigger)
{
	if (OidIsValid(trigger->parent))
		ereport(
			ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 errmsg(
				 "cannot backfill partition \"%s\", which is captured as part of table \"%s\"",
				 get_rel_name(trigger->relid),
				 get_rel_name(capture_trigger_top(trigger, NULL)->relid)),
			 errhint(
				 "Backfill that table, with a condition if only some rows are wanted.")));
}

/* The trigger whose options the rows follow: the one that captures INSERT. */
static const Trigger *
find_trigger(Relation table, const char *stream)
{
	ListCell *cell;

	foreach(cell, capture_triggers_of(RelationGetRelid(table), NULL))
	{
		const Trigger *trigger = &((CaptureTrigger *) lfirst(cell))->trigger;

		if (TRIGGER_FOR_INSERT(trigger->tgtype) &&
			trigger->tgenabled != TRIGGER_DISABLED &&
			strcmp(trigger->tgargs[0], stream) == 0)
		{
			refuse_partition(lfirst(cell));
			return trigger;
		}
	}
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("table \"%s\" is not being captured into stream \"%s\"",
				RelationGetRelationName(table), stream),
		 errdetail(
			 "Without its later changes, the rows would be out of date at once."),
		 errhint("Call stream_ring.capture_table first.")));
}

/* Whether a partition is still one of the table's. */
static bool
still_belongs(Oid partition, Relation table)
{
	return partition == RelationGetRelid(table) ||
		   (get_rel_relispartition(partition) &&
			list_member_oid(get_partition_ancestors(partition),
							RelationGetRelid(table)));
}

/* The OIDs of the tables that may have the rows, in the order of reading. */
static List *
list_tables(const Step *step)
{
	Oid partition = step->backfill->order.partition;
	Oid root =
		OidIsValid(partition) ? partition : RelationGetRelid(step->table);
	List *tables = still_belongs(root, step->table)
					   ? table_with_partitions(root, NoLock)
					   : NIL;

	list_sort(tables, list_oid_cmp);
	return tables;
}

/*
 * A row whose place in the index changes can slip past the reading, so that
 * UPDATE must publish it whole.  One that changes the events' key always does.
 */
static bool
moved_rows_are_published(const CaptureDefinition *definition, Relation rel)
{
	List *primary_key = primary_key_columns(rel);

	if (OidIsValid(key_scan_index_on(rel, definition->key)))
		return true;
	if (definition->options.only_changed)
		return list_difference_int(primary_key, definition->key) == NIL;
	return !definition->options.skip_unchanged ||
		   list_difference_int(
			   list_difference_int(primary_key, definition->key),
			   definition->columns) == NIL;
}

/* The index to read a partition by. */
static Oid
require_index(Step *step, Relation partition)
{
	CaptureDefinition definition;
	Oid index;

	capture_definition_read(&definition, partition, step->trigger);
	index = key_scan_choose_index(partition, definition.key);
	if (!OidIsValid(index))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot backfill table \"%s\", which has no usable key",
					RelationGetRelationName(partition)),
			 errdetail(
				 "A mirror needs a key to match each row with its changes, and a backfill to find its place."),
			 errhint(
				 "Add a primary key, or capture the table with a key whose columns are NOT NULL and have a unique index.")));
	if (!moved_rows_are_published(&definition, partition))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot backfill table \"%s\" with %s and this key",
					RelationGetRelationName(partition),
					definition.options.only_changed ? "only_changed"
													: "skip_unchanged"),
			 errdetail(
				 "A row whose primary key changed during the backfill might never be published whole."),
			 errhint(
				 "Capture the table without that option, or with a key whose columns are NOT NULL and have a unique index.")));
	return index;
}

/* Is there a condition that the caller has written? */
static bool
tests_rows(const Step *step)
{
	return step->backfill->order.condition != NULL &&
		   !OidIsValid(step->backfill->order.partition);
}

/* NULL if there is none to test. */
static Node *
parse_condition(Step *step, Relation rel)
{
	return tests_rows(step)
			   ? chunk_parse_condition(
					 rel,
					 shard_table_name(&step->options,
									  RelationGetRelationName(step->table)),
					 step->backfill->order.condition)
			   : NULL;
}

/* What a table's events of this backfill have in their heads, after the op. */
static const char *
head_members(const Step *step, const CapturePlan *plan)
{
	StringInfoData members;

	if (step->backfill->order.consumer == NULL)
		return plan->table;
	initStringInfo(&members);
	appendStringInfo(&members, "%s" HEAD_ADDRESSEE, plan->table);
	escape_json(&members, step->backfill->order.consumer);
	return members.data;
}

/* The terms that a partition's rows meet, and those of the condition. */
static void
compare_terms(Step *step, Relation partition, List **own, List **asked)
{
	*own = make_ands_implicit(expression_planner(
		make_ands_explicit(RelationGetPartitionQual(partition))));
	*asked = make_ands_implicit((Expr *) parse_condition(step, partition));
}

/* Whether a table is known to store no row that meets the condition. */
static bool
is_left_out(Step *step, Relation partition)
{
	List *own;
	List *asked;

	if (partition->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
		return true;
	if (!tests_rows(step))
		return false;
	compare_terms(step, partition, &own, &asked);
	return predicate_refuted_by(own, asked, false);
}

/* Whether all of a partition's rows are known to meet it. */
static bool
is_covered(Step *step, Relation partition)
{
	List *own;
	List *asked;

	if (!tests_rows(step))
		return true;
	compare_terms(step, partition, &own, &asked);
	return predicate_implied_by(asked, own, false);
}

/* A mark names the table as its events do, and any partition of it. */
static Event
event_of_mark(Step *step, EventOp op, const char *members)
{
	Node *condition = parse_condition(step, step->table);
	CapturePlan *plan = capture_plan_acquire(step->table, step->trigger);

	/* Nothing frees a plan before the next is acquired. */
	capture_plan_release();
	if (plan->partition != NULL)
		members = psprintf(",\"partition\":{%s}%s", plan->partition, members);
	return event_of_some_rows(
		op, head_members(step, plan), members,
		condition ? scope_of_condition(plan, step->table, condition)
				  : step->backfill->order.scope);
}

/* Publishes the start mark or the end mark. */
static void
publish_mark(Step *step, EventOp op, const char *more)
{
	const BackfillOrder *order = &step->backfill->order;
	const char *rows = order->mark_members;
	Event event;

	if (rows == NULL)
		rows = condition_member(
			shard_narrow(shard_rows(&step->options), order->condition));
	event = event_of_mark(
		step, op, psprintf("%s%s%s", rows, more, shard_member(&step->options)));
	append_as_backfill();
	pending_capture(&step->stream, &event, NULL, 0);
}

/* A mirror that has met a gap may have missed an ALTER too. */
static char *
describe_table(Step *step)
{
	CapturedShape shape = {
		table_shape_read(RelationGetRelid(step->table), NULL), step->options};
	StringInfoData members;

	initStringInfo(&members);
	captured_shape_describe_columns(&members, &shape);
	return members.data;
}

/*
 * Rows that a WHEN leaves out would be published, and never brought up to date.
 * It is not simply applied, since it is another role's code.
 */
static void
require_condition_for_when(Step *step)
{
	const TriggerDesc *triggers = step->table->trigdesc;

	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
	{
		if (triggers->triggers[i].tgoid == step->trigger->tgoid &&
			triggers->triggers[i].tgqual != NULL &&
			step->backfill->order.condition == NULL)
			ereport(
				ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("backfill of table \"%s\" needs a condition",
						RelationGetRelationName(step->table)),
				 errdetail(
					 "Trigger \"%s\" captures only the rows that meet its WHEN.",
					 step->trigger->tgname),
				 errhint(
					 "Give the same test as condition, or 'true' for every row.")));
	}
}

static void
report_partition_left(const BackfillOrder *order)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg(
			 "the partition to backfill has left table \"%s\", or has other rows",
			 get_rel_name(order->feed.table)),
		 errhint("If it is still attached, call backfill again.")));
}

/* The marks must not stand for rows that are now another partition's. */
static void
require_same_partition(const BackfillOrder *order)
{
	BackfillOrder now = *order;

	if (OidIsValid(order->partition) &&
		(!backfill_narrow_to(&now, order->partition) ||
		 strcmp(now.condition, order->condition) != 0))
		report_partition_left(order);
}

/* Makes every check that can be made ahead, and publishes the start mark. */
static StepOutcome
begin(Step *step)
{
	const BackfillOrder *order = &step->backfill->order;
	List *covered = NIL;
	double rows = 0;
	ListCell *cell;

	require_condition_for_when(step);
	parse_condition(step, step->table);
	foreach(cell, list_tables(step))
	{
		Relation partition = open_if_free(lfirst_oid(cell));
		BlockNumber pages;
		double tuples = 0;
		double all_visible;

		if (partition == NULL)
			return held_up_by_lock(step);
		if (!is_left_out(step, partition))
		{
			require_index(step, partition);
			estimate_rel_size(partition, NULL, &pages, &tuples, &all_visible);
		}
		if (is_covered(step, partition))
			covered = lappend_oid(covered, lfirst_oid(cell));
		rows += tuples;
		relation_close(partition, RowExclusiveLock);
	}
	require_same_partition(order);
	publish_mark(step, OP_BACKFILL_START, describe_table(step));
	bookmark_begin(order->feed,
				   &(Bookmark){.condition = order->condition,
							   .consumer = order->consumer,
							   .consumer_id = step->consumer_id,
							   .for_partition = order->partition,
							   .by_server = order->turn_ms > 0},
				   rows);

	/* Whatever replaces it before its end, the consumer is still owed one. */
	if (order->consumer != NULL && order->condition == NULL &&
		order->turn_ms == 0)
		need_add(order->feed, (Need){.consumer = order->consumer});
	need_take(order->feed, covered, order->condition == NULL, order->consumer);
	step->backfill->restart = step->backfill->has_looked = false;
	return STEP_TAKEN;
}

/*
 * Reads a chunk.  Its events must be published before any migration, so the
 * session keeps its locks until the next step is over.
 */
static StepOutcome
read_chunk(Step *step, const ChunkSource *source)
{
	Backfill *backfill = step->backfill;
	Relation kept[] = {step->stream.rel, step->table, source->table};

	backfill->chunk = chunk_read(source, parse_condition(step, source->table));
	backfill->restart = backfill->chunk == NULL;
	if (backfill->restart)
		return STEP_TAKEN;
	for (int i = 0; i < lengthof(kept); i++)
	{
		backfill->kept[i] = kept[i]->rd_lockInfo.lockRelId;
		LockRelationIdForSession(&backfill->kept[i], RowExclusiveLock);
	}
	return STEP_READ;
}

/*
 * A chunk of another partition than the bookmark's is left, to be read again.
 */
static StepOutcome
publish_chunk(Step *step, const ChunkSource *source)
{
	const char *held_up_by = NULL;

	append_as_backfill();
	if (step->backfill->kept[2].relId == RelationGetRelid(source->table))
		held_up_by = chunk_publish(source, step->backfill->chunk);
	return held_up_by ? held_up(step, held_up_by) : STEP_TAKEN;
}

/* Reads or publishes the next rows of a partition that is open. */
static StepOutcome
go_on_in(Step *step, Relation partition, Allowance allowance)
{
	ChunkSource source = {&step->stream,
						  partition,
						  open_if_free(require_index(step, partition)),
						  .feed = step->backfill->order.feed,
						  .bookmark = &step->bookmark,
						  .pace = &step->backfill->pace,
						  .allowance = allowance};
	volatile StepOutcome outcome;

	if (source.index == NULL)
		return held_up_by_lock(step);
	source.plan = capture_plan_acquire(partition, step->trigger);
	PG_TRY();
	{
		source.head_members = head_members(step, source.plan);
		outcome = step->backfill->chunk ? publish_chunk(step, &source)
										: read_chunk(step, &source);
	}
	PG_FINALLY();
	{
		capture_plan_release();
	}
	PG_END_TRY();
	relation_close(source.index, NoLock);
	return outcome;
}

/*
 * Moves the bookmark to the next partition that may have rows to publish, or is
 * locked.  Returns false if there is none.
 */
static bool
find_next_partition(Step *step)
{
	Bookmark *bookmark = &step->bookmark;
	ListCell *cell;

	bookmark->position = NULL;
	foreach(cell, list_tables(step))
	{
		Relation partition;
		bool left_out;

		if (lfirst_oid(cell) <= bookmark->partition ||
			get_rel_relkind(lfirst_oid(cell)) == RELKIND_PARTITIONED_TABLE)
			continue;
		bookmark->partition = lfirst_oid(cell);
		if ((partition = open_if_free(bookmark->partition)) == NULL)
			return true;
		left_out = is_left_out(step, partition);
		relation_close(partition, RowExclusiveLock);
		if (!left_out)
			return true;
	}
	return false;
}

/* Publishes the next rows, or the end mark if there are none. */
static StepOutcome
go_on(Step *step, Allowance allowance)
{
	Bookmark *bookmark = &step->bookmark;
	Feed feed = step->backfill->order.feed;
	Relation partition;
	StepOutcome outcome;

	if ((bookmark->position == NULL ||
		 !still_belongs(bookmark->partition, step->table)) &&
		!find_next_partition(step))
	{
		/* The table may have changed since the call began. */
		coverage_require(feed.table, step->stream.name);
		publish_mark(step, OP_BACKFILL_END,
					 psprintf(",\"rows\":" INT64_FORMAT, bookmark->rows));
		bookmark_end(feed);
		need_meet(feed);
		return STEP_LAST;
	}

	partition = open_if_free(bookmark->partition);
	if (partition == NULL)
		return held_up_by_lock(step);
	outcome = go_on_in(step, partition, allowance);
	relation_close(partition, NoLock);
	return outcome;
}

/* Either may be NULL. */
static bool
texts_differ(const char *a, const char *b)
{
	return a && b ? strcmp(a, b) != 0 : a != b;
}

/* Rows that were sent before a migration changed them must be sent again. */
static bool
must_begin(const Step *step)
{
	const BackfillOrder *order = &step->backfill->order;

	return step->backfill->restart || !step->bookmark.underway ||
		   step->bookmark.outdated ||
		   texts_differ(order->condition, step->bookmark.condition) ||
		   step->consumer_id != step->bookmark.consumer_id;
}

/* One that takes the name of another must have a backfill from the start. */
static Oid
find_consumer(const BackfillOrder *order)
{
	Definition def = {0};

	if (order->consumer != NULL &&
		!definition_find(order->feed.stream, order->consumer, &def))
		consumer_report_missing(order->stream_name, order->consumer);
	return def.id;
}

/*
 * A mirror drops the rows that it has not heard of since the start mark.  So a
 * row whose INSERT is ahead of the mark must be read, even if its commit was
 * still under way.  A prepared one may be for long, so this does not queue.
 */
static bool
awaits_commits(Backfill *backfill)
{
	ListCell *cell;

	if (!backfill->has_looked)
	{
		MemoryContext old = MemoryContextSwitchTo(backfill->context);

		backfill->in_flight = gate_list_passed(backfill->order.feed.stream);
		backfill->has_looked = true;
		MemoryContextSwitchTo(old);
	}
	foreach(cell, backfill->in_flight)
		if (!TransactionIdIsInProgress((TransactionId) lfirst_int(cell)))
			backfill->in_flight =
				foreach_delete_current(backfill->in_flight, cell);
	return backfill->in_flight != NIL;
}

/* With the stream and the table open. */
static StepOutcome
choose_step(Step *step)
{
	Allowance allowance;
	ShardPlace place;

	step->trigger = find_trigger(step->table, step->stream.name);
	step->options = capture_options_read(step->trigger);

	/* The copy that a move leaves behind gets no more changes. */
	if ((place = shard_place(&step->options, true)) == SHARD_MOVING)
		return held_up(step, "a move of the shard");
	if (place == SHARD_ELSEWHERE)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("by this node's metadata, shard \"%s\" is not here",
						RelationGetRelationName(step->table)),
				 errhint("Backfill its table, on the coordinator.")));
	step->consumer_id = find_consumer(&step->backfill->order);
	step->bookmark = bookmark_load(step->backfill->order.feed);
	if (must_begin(step))
		return begin(step);
	if (awaits_commits(step->backfill))
		return held_up(step, STALLED_COMMIT);

	allowance = pace_allow(&step->backfill->pace, &step->stream);
	if (allowance.held_up_by != NULL)
		return held_up(step, allowance.held_up_by);
	return go_on(step, allowance);
}

/* Rights are checked at every step. */
static StepOutcome
take_step(Backfill *backfill)
{
	Step step = {backfill};
	StepOutcome outcome;

	capture_table_check(backfill->order.feed.table);
	stream_open(&step.stream, backfill->order.stream_name, STREAM_PUBLISH);
	backfill->order.feed.stream = step.stream.relid;
	step.table = open_if_free(backfill->order.feed.table);
	PushActiveSnapshot(GetTransactionSnapshot());
	outcome = step.table ? choose_step(&step) : held_up_by_lock(&step);
	PopActiveSnapshot();
	if (step.table != NULL)
		relation_close(step.table, NoLock);
	stream_close(&step.stream);
	return outcome;
}

/*
 * A consumer that is merely slower is looked at often, one that has stopped
 * seldom.  A wait for the table's lock ends as if it had queued.
 */
static void
rest(Backfill *backfill, StepOutcome outcome)
{
	TimestampTz now = GetCurrentTimestamp();
	long waited;

	if (backfill->held_up_since == 0)
		backfill->held_up_since = now;
	waited = TimestampDifferenceMilliseconds(backfill->held_up_since, now);
	if (outcome == STEP_LOCKED_OUT && LockTimeout > 0 && waited >= LockTimeout)
		ereport(
			ERROR,
			(errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			 errmsg("canceling backfill of table \"%s\" due to lock timeout",
					get_rel_name(backfill->order.feed.table)),
			 errhint("The same call resumes it.")));
	InvalidateCatalogSnapshot();
	WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
			  Min(waited / 4 + 1, LONGEST_SLEEP_MS),
			  compat_wait_event("StreamRingBackfill"));
	ResetLatch(MyLatch);
}

/* After the step that has published a chunk, or left it. */
static void
release_chunk(Backfill *backfill)
{
	for (int i = 0; backfill->chunk != NULL && i < lengthof(backfill->kept);
		 i++)
		UnlockRelationIdForSession(&backfill->kept[i], RowExclusiveLock);
	backfill->chunk = NULL;
}

/* Should the server leave the backfill for another turn? */
static bool
turn_is_over(const Backfill *backfill, int64 began_ms)
{
	return backfill->order.turn_ms > 0 &&
		   (background_clock_ms() - began_ms >= backfill->order.turn_ms ||
			(backfill->held_up_since != 0 &&
			 TimestampDifferenceExceeds(backfill->held_up_since,
										GetCurrentTimestamp(),
										TURN_PATIENCE_MS)));
}

static BackfillOutcome
run_steps(Backfill *backfill)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring backfill step", STEP_MEMORY_BYTES,
		ALLOCSET_DEFAULT_INITSIZE, ALLOCSET_DEFAULT_MAXSIZE);
	int64 began_ms = background_clock_ms();
	StepOutcome outcome = STEP_TAKEN;
	StepOutcome previous = STEP_TAKEN;
	bool has_read = false;

	backfill->order.next_transaction();
	while (outcome != STEP_LAST)
	{
		MemoryContext caller_context = MemoryContextSwitchTo(context);

		CHECK_FOR_INTERRUPTS();
		outcome = take_step(backfill);
		MemoryContextSwitchTo(caller_context);
		backfill->order.next_transaction();
		if (outcome == STEP_READ)
			continue;
		has_read |= backfill->chunk != NULL && outcome == STEP_TAKEN;
		release_chunk(backfill);
		MemoryContextReset(context);

		if (outcome != previous)
		{
			backfill->held_up_since = 0;
			backfill->told = false;
		}
		if (turn_is_over(backfill, began_ms))
			break;
		if (outcome == STEP_HELD_UP || outcome == STEP_LOCKED_OUT)
			rest(backfill, outcome);
		previous = outcome;
	}
	MemoryContextDelete(context);
	if (outcome == STEP_LAST)
		return BACKFILL_DONE;
	return has_read ? BACKFILL_PAUSED : BACKFILL_HELD_UP;
}

/*
 * Makes an order one for the rows of a partition of its table.  Returns false,
 * and leaves it, if a mirror could not pick them out.  The locks stay.
 */
bool
backfill_narrow_to(BackfillOrder *order, Oid partition)
{
	Relation table = relation_open(order->feed.table, AccessShareLock);
	Relation rel = try_relation_open(partition, AccessShareLock);
	volatile bool possible = false;
	CapturePlan *plan;

	if (rel == NULL || !still_belongs(partition, table))
		report_partition_left(order);
	plan = capture_plan_acquire(rel, find_trigger(table, order->stream_name));
	PG_TRY();
	{
		PartitionRows rows = partition_own_rows(plan, rel);

		if (rows.sql != NULL && plan->managed)
		{
			order->partition = partition;
			order->condition = rows.sql;
			order->mark_members = partition_members(plan->partition, &rows);
			order->scope = rows.scope;
			possible = true;
		}
	}
	PG_FINALLY();
	{
		capture_plan_release();
	}
	PG_END_TRY();
	relation_close(rel, NoLock);
	relation_close(table, NoLock);
	return possible;
}

/*
 * Call in a transaction, with a memory context that outlasts it.  The session
 * holds a lock that keeps other backfills out, which an error releases.  The
 * view captures looks for it.
 */
BackfillOutcome
backfill_run(const BackfillOrder *order)
{
	Backfill backfill = {*order, order->restart,
						 .context = CurrentMemoryContext,
						 .pace.began = GetCurrentTimestamp()};
	BackfillOutcome outcome;
	LOCKTAG claim;

	SET_LOCKTAG_OBJECT(claim, MyDatabaseId, order->feed.stream,
					   order->feed.table, 0);
	if (LockAcquire(&claim, ExclusiveLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		return BACKFILL_TAKEN;
	coverage_require(order->feed.table, order->stream_name);
	coverage_note_emptied(order->feed);

	/* The server comes back for what it has left, but a caller may not. */
	if (order->turn_ms == 0 && order->consumer == NULL &&
		(order->condition == NULL || OidIsValid(order->partition)))
		backfill.restart |= need_is_waiting(order->feed, order->partition);
	outcome = run_steps(&backfill);
	LockRelease(&claim, ExclusiveLock, true);
	return outcome;
}
