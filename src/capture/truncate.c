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

#include "access/sysattr.h"
#include "access/xact.h"
#include "capture/event.h"
#include "capture/order.h"
#include "capture/scope.h"
#include "capture/truncate.h"
#include "catalog/dependency.h"
#include "catalog/pg_trigger.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "row_json/row_json_settings.h"
#include "utils/fmgroids.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/ruleutils.h"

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

/* A hash partition's condition names its table by OID.  A tree walker. */
static bool
hashes(Node *node, void *context)
{
	if (node != NULL && IsA(node, FuncExpr) &&
		((FuncExpr *) node)->funcid == F_SATISFIES_HASH_PARTITION)
		return true;
	return node != NULL && expression_tree_walker(node, hashes, context);
}

/* Whether a mirror, which has only the captured columns, can test this. */
static bool
mirror_can_test(const CapturePlan *plan, Node *condition)
{
	Bitmapset *used = NULL;

	pull_varattnos(condition, 1, &used);
	for (int i = 0; i < plan->column_count; i++)
		used = bms_del_member(used, plan->columns[i].index + 1 -
										FirstLowInvalidHeapAttributeNumber);
	return bms_is_empty(used) && !hashes(condition, NULL);
}

/*
 * Appends the condition, in SQL, that a partition's rows meet.  If a mirror
 * cannot pick them out, it is told to remove none, and needs a backfill.
 */
static void
append_condition(StringInfo members, Stream *stream, const CapturePlan *plan,
				 Relation rel)
{
	Node *condition = (Node *) get_partition_qual_relid(RelationGetRelid(rel));
	int level;

	if (!mirror_can_test(plan, condition))
	{
		appendStringInfoString(
			members, ",\"condition\":\"false\",\"rows_changed\":true");
		order_report_lapse(stream->relid, llast_oid(plan->lineage),
						   "a partition was truncated");
		return;
	}

	level = pin_settings(SETTINGS_STYLES | SETTINGS_SEARCH_PATH);
	appendStringInfoString(members, ",\"condition\":");
	escape_json(members,
				condition == NULL
					? "true"
					: deparse_expression(
						  condition,
						  deparse_context_for(RelationGetRelationName(rel),
											  RelationGetRelid(rel)),
						  false, false));
	unpin_settings(level);
}

/*
 * Truncating a partition leaves the rest of its table, so the event names it.
 */
void
capture_truncate(Stream *stream, const CapturePlan *plan, Relation rel)
{
	StringInfoData members;
	Jsonb *scope = NULL;
	Event event;

	if (plan->managed && is_covered(stream, plan, rel))
		return;
	initStringInfo(&members);
	if (plan->partition != NULL)
		appendStringInfo(&members, ",\"partition\":{%s}", plan->partition);
	if (plan->partition != NULL && plan->managed)
		append_condition(&members, stream, plan, rel);
	if (plan->partition != NULL)
		scope = scope_of_condition(
			plan, rel,
			(Node *) get_partition_qual_relid(RelationGetRelid(rel)));
	event = event_of_some_rows(OP_TRUNCATE, plan->table, members.data, scope);
	order_publish_barrier(stream, &event, llast_oid(plan->lineage),
						  moment_of_truncate(rel));
}

void
truncate_end_transaction(void)
{
	truncated = NIL;
}
