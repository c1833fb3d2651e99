/*
 * order.c
 *	  Publishing changes, and noticing when they are out of order.
 *
 * Most transactions fire their triggers in an order that reproduces the table,
 * and their events are stored as they came.  This file watches for the signs
 * of any other, and then asks for arrange.c to run at commit.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_trigger.h"
#include "utils/memutils.h"

#include "capture/arrange.h"
#include "capture/gate.h"
#include "capture/order.h"
#include "publish/pending.h"

/* An event about a whole table. */
typedef struct Barrier
{
	Oid table;
	CommandId command; /* the first after it */
	SubTransactionId subtransaction;
} Barrier;

/* In TopTransactionContext.  What is rolled back only makes them cautious. */
static List *orders;

/* Lasts as long as the transaction. */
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

	publish(stream, order, event, change,
			interleaved || (may_pass_key && order->any_inserted));
	order->last_trigger = trigger->tgoid;
	order->last_was_late = late;
	order->any_inserted |= change->from == 0;
	if (change->to == 0)
		order->latest_removal = Max(order->latest_removal, change->moment);
}

/* Publishes an event about a whole table. */
void
order_publish_barrier(Stream *stream, const Event *event, Oid table,
					  Moment moment)
{
	Change change = {.moment = moment, .place = moment, .table = table};
	StreamOrder *order = order_of(stream->relid);
	MemoryContext caller_context;

	publish(stream, order, event, &change, false);
	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	order->barriers = lappend(order->barriers, palloc(sizeof(Barrier)));
	*(Barrier *) llast(order->barriers) =
		(Barrier){table, CommandAtMoment(moment), GetCurrentSubTransactionId()};
	MemoryContextSwitchTo(caller_context);
}

/* The first command since the table's latest barrier. */
CommandId
order_latest_barrier(const StreamOrder *order, Oid table)
{
	for (int i = list_length(order->barriers) - 1; i >= 0; i--)
	{
		const Barrier *barrier = list_nth(order->barriers, i);

		if (barrier->table == table)
			return barrier->command;
	}
	return FirstCommandId;
}

/* Runs before the transaction's events are stored. */
void
order_pre_commit(void)
{
	ListCell *cell;

	foreach(cell, orders)
		gate_pass(((StreamOrder *) lfirst(cell))->relid);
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
