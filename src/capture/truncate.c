/*
 * truncate.c
 *	  Capturing TRUNCATE.
 *
 * TRUNCATE fires only statement triggers, which partitions do not inherit.  So
 * each table that has a row trigger of capture_table's, or a copy of one, gets
 * an internal trigger beside it.  That is not dumped, goes when the row trigger
 * does, and has no options or rights of its own.
 */
#include "postgres.h"

#include "access/xact.h"
#include "capture/event.h"
#include "capture/order.h"
#include "capture/partition.h"
#include "capture/shard.h"
#include "capture/truncate.h"
#include "catalog/dependency.h"
#include "catalog/pg_trigger.h"
#include "nodes/makefuncs.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

/* A partitioned table whose TRUNCATE has been published. */
typedef struct Truncated
{
	Oid stream;
	Oid table;
	Moment statement;
} Truncated;

static List *truncated; /* in TopTransactionContext */

/* Gives a row trigger of capture_table's its internal one, if it has none. */
void
truncate_trigger_add(const CaptureTrigger *row_trigger)
{
	char *stream = row_trigger->trigger.tgargs[0];
	CreateTrigStmt *create = makeNode(CreateTrigStmt);
	ObjectAddress created;
	ObjectAddress owner;
	ListCell *cell;

	if (get_rel_relkind(row_trigger->relid) == RELKIND_FOREIGN_TABLE)
		return;
	foreach(cell, capture_triggers_of(row_trigger->relid, NULL))
	{
		const Trigger *other = &((CaptureTrigger *) lfirst(cell))->trigger;

		if (other->tgisinternal && strcmp(other->tgargs[0], stream) == 0)
			return;
	}

	create->trigname = "stream_ring_truncate";
	create->args = list_make1(makeString(stream));
	create->timing = TRIGGER_TYPE_AFTER;
	create->events = TRIGGER_TYPE_TRUNCATE;
	created = CreateTriggerFiringOn(create, NULL, row_trigger->relid,
									InvalidOid, InvalidOid, InvalidOid,
									capture_function(), InvalidOid, NULL, true,
									false, TRIGGER_FIRES_ALWAYS);
	ObjectAddressSet(owner, TriggerRelationId, row_trigger->trigger.tgoid);
	recordDependencyOn(&created, &owner, DEPENDENCY_AUTO);
	CommandCounterIncrement();
}

/*
 * The row trigger that an internal one fires for, or NULL if that is disabled.
 */
const Trigger *
truncate_row_trigger(const TriggerData *data)
{
	const TriggerDesc *triggers = data->tg_relation->trigdesc;

	for (int i = 0; i < triggers->numtriggers; i++)
	{
		const Trigger *trigger = &triggers->triggers[i];

		if (trigger->tgfoid == data->tg_trigger->tgfoid &&
			trigger->tgenabled != TRIGGER_DISABLED &&
			capture_trigger_is_managed(trigger, data->tg_trigger->tgargs[0]))
			return trigger;
	}
	return NULL;
}

/*
 * Truncating a partitioned table fires its trigger and then each partition's,
 * and the first event says it all.  Returns whether this is one of the rest.
 */
static bool
is_covered(Stream *stream, const CapturePlan *plan, Relation rel)
{
	Truncated this = {stream->relid, RelationGetRelid(rel),
					  moment_of_statement()};
	MemoryContext caller_context;

	for (int i = list_length(truncated) - 1; i >= 0; i--)
	{
		const Truncated *earlier = list_nth(truncated, i);

		if (earlier->statement < this.statement)
			break;
		if (earlier->statement == this.statement &&
			earlier->stream == this.stream && earlier->table != this.table &&
			list_member_oid(plan->lineage, earlier->table))
			return true;
	}
	if (rel->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		return false;
	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	truncated =
		lappend(truncated, memcpy(palloc(sizeof(this)), &this, sizeof(this)));
	MemoryContextSwitchTo(caller_context);
	return false;
}

/*
 * The members of a partition's TRUNCATE.  If a mirror cannot pick its rows out,
 * it is told to remove none, and needs a backfill.
 */
static char *
members_for_partition(Stream *stream, const CapturePlan *plan,
					  const PartitionRows *rows)
{
	if (!plan->managed)
		return psprintf(",\"partition\":{%s}", plan->partition);
	if (rows->sql != NULL)
		return partition_members(plan->partition, rows);
	order_report_lapse(stream->relid, llast_oid(plan->lineage),
					   "a partition was truncated");
	return psprintf(
		",\"partition\":{%s},\"condition\":\"false\",\"rows_changed\":true",
		plan->partition);
}

/*
 * Truncating a partition leaves the rest of its table, so the event names it.
 */
void
capture_truncate(Stream *stream, const CapturePlan *plan, Relation rel)
{
	PartitionRows rows = {0};
	const char *members = condition_member(plan->shard_rows);
	Event event;

	if (plan->managed && is_covered(stream, plan, rel))
		return;
	if (plan->partition != NULL)
	{
		rows = partition_own_rows(plan, rel);
		members = members_for_partition(stream, plan, &rows);
	}
	event =
		event_of_some_rows(OP_TRUNCATE, plan->table,
						   psprintf("%s%s", members, plan->shard), rows.scope);
	order_publish_barrier(stream, &event, llast_oid(plan->lineage),
						  moment_of_truncate(rel));
}

void
truncate_end_transaction(void)
{
	truncated = NIL;
}
