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

/* Twice what a claim of 100 small events spans among 256 partitions. */
#define MAX_MAP_MEMORY (24 * 1024 * 1024)

static PartitionMap *maps[MAP_SLOTS];
static MemoryContext map_context;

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

/* If the bytes at *p begin with the word, move past it. */
static bool
skip_word(const char **p, const char *end, const char *word)
{
	size_t bytes = strlen(word);

	if ((size_t) (end - *p) < bytes || memcmp(*p, word, bytes) != 0)
		return false;
	*p += bytes;
	return true;
}

/*
 * Must a shared consumer do the event after all earlier ones, and before any
 * later one?  That is a captured change which may concern any row: it has no
 * key, and does more than add a row.
 */
bool
event_is_barrier(const Event *event)
{
	const char *p = event->payload;
	const char *end = p + event->payload_bytes;

	if (event->key != NULL || !skip_word(&p, end, "{\"op\":\"") ||
		skip_word(&p, end, "INSERT\"") || skip_word(&p, end, "READ\""))
		return false;
	p = memchr(p, '"', end - p);
	return p != NULL && skip_word(&p, end, "\",\"schema\":");
}

static PartitionMap **
map_slot(Oid relid, const Batch *batch)
{
	return &maps[(batch->pos / BYTES_PER_SLOT + relid) % MAP_SLOTS];
}

/* NULL if there is none.  Good until the next partition_map_build. */
const PartitionMap *
partition_map_find(Oid relid, const Batch *batch, int partitions)
{
	const PartitionMap *map = *map_slot(relid, batch);

	if (map == NULL || map->relid != relid || map->partitions != partitions ||
		map->header.first_seq != batch->header.first_seq ||
		map->header.xid != batch->header.xid ||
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
	PartitionMap **slot = map_slot(relid, batch);
	const char *p = batch->events;
	size_t kept_bytes = header->codec == CODEC_NONE ? 0 : header->raw_bytes;
	PartitionMap *map;

	if (header->raw_bytes < MIN_MAPPED_BYTES || header->events == 1)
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
								 (header->events + 1) * (sizeof(uint32) + 1) +
								 kept_bytes);
	*map = (PartitionMap){relid, partitions, *header,
						  (uint8 *) &map->offsets[header->events + 1]};
	if (kept_bytes > 0)
		map->events =
			memcpy(map->parts + header->events, batch->events, kept_bytes);
	map->offsets[0] = 0;
	for (int i = 0; i < header->events; i++)
	{
		Event event;

		if ((p = event_decode(p, batch->events + header->raw_bytes, &event)) ==
				NULL ||
			event_is_barrier(&event))
		{
			pfree(map);
			return;
		}
		map->parts[i] = (uint8) partition_of_event(
			&event, header->first_seq + i, partitions);
		map->offsets[i + 1] = (uint32) (p - batch->events);
	}
	if (*slot != NULL)
		pfree(*slot);
	*slot = map;
}
