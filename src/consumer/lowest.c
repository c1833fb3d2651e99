/*
 * lowest.c
 *	  Finding the slowest consumer of a stream.
 */
#include "postgres.h"

#include "access/xact.h"
#include "consumer/lowest.h"
#include "consumer/progress.h"

/* Answers ack_horizon_find_lowest. */
LowestAck
lowest_ack(StateCopy *copy, bool moved_here)
{
	LowestAck lowest = {0};
	Catalog catalog;
	List *consumers;
	ListCell *cell;

	/* In this order, so that a row which commits in between is still seen. */
	catalog_open(&catalog, copy->stream->relid, false);
	lowest.position = lowest.uncommitted =
		catalog_lowest_uncommitted(&catalog, &lowest.name);
	consumers = catalog_load_all(&catalog);
	catalog_close(&catalog);

	copy_refresh(copy);
	foreach(cell, consumers)
	{
		const Consumer *consumer = lfirst(cell);
		int64 position = progress_position(copy, consumer);

		if (position < lowest.position)
			lowest.name = consumer->head.name;
		lowest.position = Min(lowest.position, position);
		lowest.any_committed |=
			!moved_here ||
			consumer->head.f.created_at < GetCurrentTransactionStartTimestamp();
	}
	return lowest;
}
