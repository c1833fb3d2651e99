/*
 * lowest.c
 *	  Finding the slowest consumer that a stream's publishers must wait for.
 */
#include "postgres.h"

#include "access/xact.h"
#include "consumer/consumer.h"
#include "consumer/ledger.h"
#include "consumer/lowest.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/*
 * Any reader can create a consumer while a stream drops its oldest events.  It
 * must not gain power over the publishers when the owner changes that policy.
 */
bool
lowest_holds_publishers(const Definition *def)
{
	return def->approved ||
		   stream_permits(def->stream, STREAM_ALTER, def->owner);
}

/* Count a consumer at a position. */
static void
note_position(LowestAck *lowest, int64 position, const char *name)
{
	if (position < lowest->position)
	{
		lowest->position = position;
		lowest->name = name;
	}
}

/* Count the positions that other transactions are writing. */
static void
note_uncommitted(Oid stream, LowestAck *lowest)
{
	ConsumerRow row = {.head.stream = stream};
	Tables tables = {0};
	SnapshotData dirty;
	RowScan scan;

	InitDirtySnapshot(dirty);
	row_scan_begin(
		&scan, &tables,
		(RowQuery){&consumer_table, NULL, &row, 1, .snapshot = &dirty});
	while (row_scan_next(&scan, &row))
	{
		Definition def;

		if (TransactionIdIsValid(dirty.xmin) &&
			row.acked_seq < lowest->position &&
			definition_find_uncommitted(stream, row.head.consumer, &def) &&
			lowest_holds_publishers(&def))
			note_position(lowest, row.acked_seq, pstrdup(def.name));
	}
	row_scan_end(&scan);
	tables_close(&tables);
	lowest->uncommitted = lowest->position;
}

/*
 * The position before the oldest event that the consumer needs the stream for.
 */
static int64
position_of(Consumer *consumer)
{
	Ledger ledger;

	if (consumer->def.partitions == 0)
		return consumer->row.acked_seq;
	ledger_load_parts(consumer, NULL, LEDGER_OWN_STEPS, &ledger);
	return ledger_position(&ledger);
}

/* Count a consumer as last committed, with this transaction's changes. */
static void
note_consumer(StateCopy *copy, const Definition *def, bool moved_here,
			  LowestAck *lowest)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring lowest", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	Consumer consumer;

	consumer_attach(&consumer, copy->stream, def);
	note_position(lowest, position_of(&consumer), def->name);
	lowest->any_committed |=
		!moved_here ||
		consumer.row.created_at < GetCurrentTransactionStartTimestamp();
	consumer_close(&consumer);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}

/*
 * Answers ack_horizon_find_lowest.  A stream with no consumer keeps its events
 * until they expire.  Consumers that may not hold publishers back only ever
 * improve on that, and only if there are no others.  old_position is NULL
 * unless the tables are an earlier release's, in which no consumer can move.
 */
LowestAck
lowest_ack(StateCopy *copy, bool moved_here, OldPosition old_position)
{
	const Stream *stream = copy->stream;
	LowestAck lowest = {PG_INT64_MAX, PG_INT64_MAX};
	LowestAck guests = lowest;
	List *definitions;
	ListCell *cell;

	/* In this order, so that a row which commits in between is still seen. */
	if (old_position == NULL)
		note_uncommitted(stream->relid, &lowest);
	definitions = definition_list(stream->relid, NULL);
	copy_refresh(copy);
	foreach(cell, definitions)
	{
		const Definition *def = lfirst(cell);
		LowestAck *group = lowest_holds_publishers(def) ? &lowest : &guests;

		if (old_position == NULL)
			note_consumer(copy, def, moved_here, group);
		else
		{
			note_position(group, old_position(copy, def), def->name);
			group->any_committed = true;
		}
	}
	if (lowest.position != PG_INT64_MAX || guests.position == PG_INT64_MAX)
		return lowest;

	guests.uncommitted = 0;
	guests.position =
		Max(guests.position,
			copy_position_since(
				copy, copy->now - (int64) (stream->settings.retention_seconds *
										   USECS_PER_SEC)));
	return guests;
}
