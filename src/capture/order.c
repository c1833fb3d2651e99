/*
 * order.c
 *	  Publishing changes, and noticing when they are out of order.
 *
 * Most transactions fire their triggers in an order that reproduces the table,
 * and their events are stored as they came.  This file watches for the signs
 * of any other, and then asks for arrange.c to run at commit.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "capture/arrange.h"
#include "capture/catalog.h"
#include "capture/gate.h"
#include "capture/order.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "publish/pending.h"
#include "storage/bufmgr.h"
#include "util/catalog_rows.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

/* An event about a whole table. */
typedef struct Barrier
{
	Oid table;
	Moment moment;
	SubTransactionId subtransaction;
	bool keys_shared; /* two rows may have had one key at that moment */
	SubTransactionId reported_in; /* where it last made a lapse */
} Barrier;

void (*order_report_lapse)(Oid stream, Oid table, const char *cause);

/* In TopTransactionContext.  Rolled-back changes only cause extra sorts. */
static List *orders;

/* Finds or creates a stream's StreamOrder, which lasts for the transaction. */
StreamOrder *
order_of(Oid relid)
{
	MemoryContext caller_context;
	StreamOrder *order;

	for (int i = list_length(orders) - 1; i >= 0; i--)
	{
		order = list_nth(orders, i);
		if (order->relid == relid)
			return order;
	}
	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	order = palloc0(sizeof(StreamOrder));
	order->relid = relid;
	orders = lappend(orders, order);
	MemoryContextSwitchTo(caller_context);
	return order;
}

/* Adds the event, and has all of them arranged if need be. */
static void
publish(Stream *stream, StreamOrder *order, const Event *event,
		const Change *change, bool in_doubt)
{
	pending_capture(stream, event, change, sizeof(Change));
	if (in_doubt || change->moment < order->latest ||
		change->place < order->latest_place)
		pending_arrange_with(stream, arrange_changes);
	order->latest = Max(order->latest, change->moment);
	order->latest_place = Max(order->latest_place, change->place);
	statement_note_captured(change->moment);
}

/* Only plain row triggers fire in the order of one command's changes. */
static bool
fires_late(const Trigger *trigger)
{
	return !TRIGGER_FOR_ROW(trigger->tgtype) || trigger->tgdeferrable;
}

/* The table's latest barrier, or NULL. */
static Barrier *
find_barrier(const StreamOrder *order, Oid table)
{
	for (int i = list_length(order->barriers) - 1; i >= 0; i--)
	{
		Barrier *barrier = list_nth(order->barriers, i);

		if (barrier->table == table)
			return barrier;
	}
	return NULL;
}

/*
 * Sorting never moves a change across a barrier.  If a change may belong on the
 * other side of the latest one, this records that the table needs a backfill.
 *
 * That happens in two ways.  A statement calls a function that truncates a
 * partition of its table or renames a column, and the statement's own events
 * cannot simply follow that.  Or two rows shared a deferrable key at the
 * barrier, and now one of them gives it up.
 */
static void
check_barrier(StreamOrder *order, const Change *change, const Trigger *trigger)
{
	Barrier *barrier = find_barrier(order, change->table);
	bool deferrable = (change->flags & CHANGE_DEFERRABLE) != 0;
	bool crosses;

	if (barrier == NULL || barrier->reported_in == GetCurrentSubTransactionId())
		return;
	if (change->moment < barrier->moment)
		crosses = deferrable || change->place < barrier->moment ||
				  change->moment < order->latest_row;
	else
		crosses = deferrable && change->to == 0 && barrier->keys_shared;
	if (!crosses || !capture_trigger_is_managed(trigger, NULL))
		return;
	barrier->reported_in = GetCurrentSubTransactionId();
	order_report_lapse(
		order->relid, change->table,
		"it was truncated or altered in the middle of a write to it");
}

/*
 * Publishes a change to a row.  may_pass_key says that the row gives up a key
 * which another could have taken already.
 */
void
order_publish(Stream *stream, const Event *event, const Change *change,
			  const Trigger *trigger, bool may_pass_key)
{
	StreamOrder *order = order_of(stream->relid);
	bool late = fires_late(trigger);
	bool interleaved = change->moment == order->latest &&
					   trigger->tgoid != order->last_trigger &&
					   (late || order->last_was_late);

	order->any_deferrable |= (change->flags & CHANGE_DEFERRABLE) != 0;
	if (change->moment < order->latest ||
		(order->any_deferrable && change->to == 0))
		check_barrier(order, change, trigger);
	publish(stream, order, event, change,
			interleaved || (may_pass_key && order->any_inserted));
	order->latest_row = Max(order->latest_row, change->moment);
	order->last_trigger = trigger->tgoid;
	order->last_was_late = late;
	order->any_inserted |= change->from == 0;
	if (change->to == 0)
		order->latest_removal = Max(order->latest_removal, change->moment);
}

/*
 * Whether the table has AFTER triggers pending, as it does while two rows share
 * a deferrable key.  An empty table, as after TRUNCATE, does not count.
 */
static bool
awaits_checks(Oid table)
{
	ListCell *cell;

	foreach(cell, table_with_partitions(table, NoLock))
	{
		Relation rel;
		bool has_rows;

		if (get_rel_relkind(lfirst_oid(cell)) != RELKIND_RELATION ||
			!AfterTriggerPendingOnRel(lfirst_oid(cell)))
			continue;
		rel = table_open(lfirst_oid(cell), NoLock);
		has_rows = RelationGetNumberOfBlocks(rel) > 0;
		table_close(rel, NoLock);
		if (has_rows)
			return true;
	}
	return false;
}

/* Publishes an event about a whole table. */
void
order_publish_barrier(Stream *stream, const Event *event, Oid table,
					  Moment moment)
{
	Change change = {.moment = moment, .place = moment, .table = table};
	StreamOrder *order = order_of(stream->relid);
	bool keys_shared = order->any_deferrable && awaits_checks(table);
	MemoryContext caller_context;

	publish(stream, order, event, &change, false);
	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	order->barriers = lappend(order->barriers, palloc(sizeof(Barrier)));
	*(Barrier *) llast(order->barriers) =
		(Barrier){table, moment, GetCurrentSubTransactionId(), keys_shared};
	MemoryContextSwitchTo(caller_context);
}

/* The first command since the table's latest barrier. */
CommandId
order_latest_barrier(const StreamOrder *order, Oid table)
{
	const Barrier *barrier = find_barrier(order, table);

	return barrier ? CommandAtMoment(barrier->moment) : FirstCommandId;
}

/*
 * Passes the gate (gate.c) of each stream before the events are stored.  If the
 * transaction has changed no row, it cannot make a backfill's copy stale.
 */
void
order_pre_commit(bool preparing)
{
	ListCell *cell;

	foreach(cell, orders)
	{
		const StreamOrder *order = lfirst(cell);

		if (OidIsValid(order->last_trigger))
			gate_pass(order->relid, preparing);
	}
}

/* Forgets the barriers of a subtransaction that has failed. */
void
order_roll_back(SubTransactionId id)
{
	ListCell *cell;

	foreach(cell, orders)
	{
		StreamOrder *order = lfirst(cell);

		while (order->barriers != NIL &&
			   ((Barrier *) llast(order->barriers))->subtransaction >= id)
			order->barriers = list_delete_last(order->barriers);
	}
}

void
order_end_transaction(void)
{
	orders = NIL;
}
