/*
 * partition.c
 *	  Which partition an event is in.
 *
 * Partitions are interleaved in the stream, and nothing stored indexes them.
 * So a backend keeps a map of each batch that it has lately read for a shared
 * consumer, and its next claims copy only their own events out of that batch.
 * The map of a compressed batch keeps its events, to decompress them only once.
 */
#include "postgres.h"

#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"
#include "read/partition.h"
#include "utils/memutils.h"

/* A smaller batch is as quick to read whole. */
#define MIN_MAPPED_BYTES 4096
#define BYTES_PER_SLOT 512
#define MAP_SLOTS 8192

/*
 * Maps lie in a circle of memory, and new ones write over the oldest.  Fresh
 * memory costs more than building a map does, so the circle starts small.  It
 * doubles when a batch has to be mapped a second time, up to more than twice
 * what a claim of 100 small events spans among 256 partitions.
 */
#define MIN_CIRCLE_BYTES ((Size) 1024 * 1024)
#define MAX_CIRCLE_BYTES (32 * MIN_CIRCLE_BYTES)

typedef struct MapSlot
{
	uint64 start; /* counted over all laps of the circle */
	int64 first_seq;
	Oid relid;
} MapSlot;

static MapSlot slots[MAP_SLOTS];
static char *circle;
static Size circle_bytes;
static uint64 circle_end; /* likewise */

/* Of the key in UTF-8, or as it is if it has no such form. */
static uint32
converted_crc(const char *key, int bytes)
{
	int encoding = GetDatabaseEncoding();
	Oid conversion =
		FindDefaultConversion(PG_CATALOG_NAMESPACE, encoding, PG_UTF8);
	Size space = (Size) bytes * MAX_CONVERSION_GROWTH + 1;
	char *utf8 = palloc(space);
	bool converted = OidIsValid(conversion) &&
					 pg_do_encoding_conversion_buf(
						 conversion, encoding, PG_UTF8,
						 (unsigned char *) unconstify(char *, key), bytes,
						 (unsigned char *) utf8, (int) space, true) == bytes;
	uint32 crc = converted ? crc_of(utf8, strlen(utf8)) : crc_of(key, bytes);

	pfree(utf8);
	return crc;
}

/* A restore into another encoding must leave each key in its partition. */
int
partition_of_key(const char *key, size_t bytes, int partitions)
{
	size_t same = GetDatabaseEncoding() == PG_UTF8 ? bytes : 0;

	while (same < bytes && !IS_HIGHBIT_SET(key[same]))
		same++;
	return (int) ((same == bytes ? crc_of(key, bytes)
								 : converted_crc(key, (int) bytes)) %
				  (uint32) partitions);
}

int
partition_of_event(const Event *event, int64 seq, int partitions)
{
	if (partitions == 1)
		return 0;
	return event->key
			   ? partition_of_key(event->key, event->key_bytes, partitions)
			   : (int) (seq % partitions);
}

static MapSlot *
map_slot(Oid relid, const Batch *batch)
{
	return &slots[(batch->pos / BYTES_PER_SLOT + relid) % MAP_SLOTS];
}

static bool
is_slot_of(const MapSlot *slot, Oid relid, const Batch *batch)
{
	return slot->relid == relid && slot->first_seq == batch->header.first_seq;
}

static bool
is_written_over(const MapSlot *slot)
{
	return slot->start + circle_bytes < circle_end;
}

/* Forget every map, and start again with a circle of that size. */
static void
replace_circle(Size bytes)
{
	char *old = circle;

	circle = MemoryContextAlloc(TopMemoryContext, bytes);
	circle_bytes = bytes;
	circle_end = 0;
	memset(slots, 0, sizeof(slots));
	if (old != NULL)
		pfree(old);
}

/* Take the circle's next bytes, in one piece.  Returns where they start. */
static uint64
take_from_circle(Size bytes)
{
	Size left = circle_bytes - circle_end % circle_bytes;

	circle_end += (bytes > left ? left : 0) + bytes;
	return circle_end - bytes;
}

/* NULL if there is none.  Good until the next partition_map_build. */
const PartitionMap *
partition_map_find(Oid relid, const Batch *batch, int partitions)
{
	const MapSlot *slot = map_slot(relid, batch);
	const PartitionMap *map;

	if (!is_slot_of(slot, relid, batch) || is_written_over(slot))
		return NULL;
	map = (const PartitionMap *) (circle + slot->start % circle_bytes);
	if (map->partitions != partitions || map->header.xid != batch->header.xid ||
		map->header.events != batch->header.events ||
		map->header.crc != batch->header.crc ||
		BatchBytes(&map->header) != BatchBytes(&batch->header))
		return NULL;
	return map;
}

/* Does nothing for a small batch, or one that has a barrier or is damaged. */
void
partition_map_build(Oid relid, const Batch *batch, int partitions)
{
	const BatchHeader *header = &batch->header;
	MapSlot *slot = map_slot(relid, batch);
	const char *p = batch->events;
	size_t kept_bytes = header->codec == CODEC_NONE ? 0 : header->raw_bytes;
	Size bytes =
		MAXALIGN(sizeof(PartitionMap) +
				 (header->events + 1) * (sizeof(uint32) + 1) + kept_bytes);
	PartitionMap *map;
	uint64 start;

	if (header->raw_bytes < MIN_MAPPED_BYTES || header->events == 1 ||
		bytes > MIN_CIRCLE_BYTES)
		return;
	if (circle == NULL)
		replace_circle(MIN_CIRCLE_BYTES);
	else if (is_slot_of(slot, relid, batch) && is_written_over(slot) &&
			 circle_bytes < MAX_CIRCLE_BYTES)
		replace_circle(2 * circle_bytes);

	start = take_from_circle(bytes);
	map = (PartitionMap *) (circle + start % circle_bytes);
	*map = (PartitionMap){partitions, *header,
						  (uint8 *) &map->offsets[header->events + 1]};
	if (kept_bytes > 0)
		map->events =
			memcpy(map->parts + header->events, batch->events, kept_bytes);
	map->offsets[0] = 0;
	for (int i = 0; i < header->events; i++)
	{
		Event event;

		if ((p = batch_decode_event(header, p,
									batch->events + header->raw_bytes,
									&event)) == NULL ||
			event_is_barrier(&event))
			return;
		map->parts[i] = (uint8) partition_of_event(
			&event, header->first_seq + i, partitions);
		map->offsets[i + 1] = (uint32) (p - batch->events);
	}
	*slot = (MapSlot){start, header->first_seq, relid};
}
