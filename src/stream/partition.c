/*
 * partition.c
 *	  Which partition an event is in.
 *
 * Partitions are interleaved in the stream, and nothing stored indexes them.
 * So a backend keeps a map of each batch that it has lately read for a shared
 * consumer, and its next claims copy only their own events out of that batch.
 */
#include "postgres.h"

#include "stream/partition.h"
#include "utils/memutils.h"

/* A smaller batch is as quick to read whole.  Neighbours never share a slot. */
#define MIN_MAPPED_BYTES 4096
#define MAP_SLOTS 4096
#define MAX_MAP_MEMORY (8 * 1024 * 1024)

static PartitionMap *maps[MAP_SLOTS];
static MemoryContext map_context;

int
partition_of_key(const char *key, size_t bytes, int partitions)
{
	return (int) (crc_of(key, bytes) % (uint32) partitions);
}

int
partition_of_event(const Event *event, int64 seq, int partitions)
{
	return event->key
			   ? partition_of_key(event->key, event->key_bytes, partitions)
			   : (int) (seq % partitions);
}

static PartitionMap **
map_slot(Oid relid, const Batch *batch)
{
	return &maps[(batch->pos / MIN_MAPPED_BYTES + relid) % MAP_SLOTS];
}

/* NULL if there is none.  Good until the next partition_map_build. */
const PartitionMap *
partition_map_find(Oid relid, const Batch *batch, int partitions)
{
	const PartitionMap *map = *map_slot(relid, batch);

	if (map == NULL || map->relid != relid || map->partitions != partitions ||
		memcmp(&map->header.check, &batch->header.check,
			   BATCH_HEADER_BYTES - offsetof(BatchHeader, check)) != 0)
		return NULL;
	return map;
}

/* Does nothing for a small batch, or one that does not parse. */
void
partition_map_build(Oid relid, const Batch *batch, int partitions)
{
	const BatchHeader *header = &batch->header;
	PartitionMap **slot = map_slot(relid, batch);
	const char *p = batch->events;
	PartitionMap *map;

	if (header->bytes < MIN_MAPPED_BYTES || header->events == 1)
		return;
	if (map_context == NULL)
		map_context = AllocSetContextCreate(TopMemoryContext,
											"stream_ring partition maps",
											ALLOCSET_DEFAULT_SIZES);
	if (MemoryContextMemAllocated(map_context, false) > MAX_MAP_MEMORY)
	{
		memset(maps, 0, sizeof(maps));
		MemoryContextReset(map_context);
	}

	map = MemoryContextAlloc(map_context,
							 sizeof(PartitionMap) +
								 (header->events + 1) * (sizeof(uint32) + 1));
	*map = (PartitionMap){relid, partitions, *header,
						  (uint8 *) &map->offsets[header->events + 1]};
	map->offsets[0] = 0;
	for (int i = 0; i < header->events; i++)
	{
		Event event;

		if ((p = event_decode(p, batch->events + header->bytes, &event)) ==
			NULL)
			return;
		map->parts[i] = (uint8) partition_of_event(
			&event, header->first_seq + i, partitions);
		map->offsets[i + 1] = (uint32) (p - batch->events);
	}
	if (*slot != NULL)
		pfree(*slot);
	*slot = map;
}
