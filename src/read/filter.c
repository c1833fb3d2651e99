/*
 * filter.c
 *	  Which events a reader wants: by key, and by members of their headers.
 *
 * An event matches if its key is one of the filter's, and its headers contain
 * the filter's as jsonb's operator @> has it.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "format/summary.h"
#include "read/filter.h"
#include "util/compat.h"
#include "utils/memutils.h"

static int
compare_keys(const void *a, const void *b)
{
	uint32 x = ((const FilterKey *) a)->hash;
	uint32 y = ((const FilterKey *) b)->hash;

	return (x > y) - (x < y);
}

static void
set_keys(Filter *filter, FilterKey *keys, int count)
{
	for (int i = 0; i < count; i++)
	{
		keys[i].hash = summary_hash(keys[i].text, keys[i].bytes);
		filter->identity += hash_bytes_extended(
			(const unsigned char *) keys[i].text, (int) keys[i].bytes, 0);
	}
	qsort(keys, count, sizeof(FilterKey), compare_keys);
	filter->keys = keys;
	filter->key_hashes = palloc((count + 1) * sizeof(uint32));
	for (int i = 0; i < count; i++)
		filter->key_hashes[i] = keys[i].hash;
}

static void
set_headers(Filter *filter, Jsonb *headers)
{
	filter->headers = headers;
	filter->member_hashes = palloc(JB_ROOT_COUNT(headers) * sizeof(uint32));
	filter->member_count = json_member_hashes(headers, filter->member_hashes);
	filter->identity += hash_bytes_extended((const unsigned char *) headers,
											(int) VARSIZE(headers), 1);
	filter->scratch = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring filter", ALLOCSET_SMALL_SIZES);
	initStringInfo(&filter->judged);
}

/*
 * With key_count -1 any key will do, and with 0 none.  The keys' hashes are set
 * here.  headers is an object or NULL.  Returns NULL if every event would
 * match.
 */
Filter *
filter_create(FilterKey *keys, int key_count, Jsonb *headers)
{
	Filter *filter;

	if (headers != NULL && JB_ROOT_COUNT(headers) == 0)
		headers = NULL;
	if (key_count < 0 && headers == NULL)
		return NULL;
	filter = palloc0(sizeof(Filter));
	filter->key_count = key_count;
	filter->identity = (uint64) key_count;
	if (key_count > 0)
		set_keys(filter, keys, key_count);
	if (headers != NULL)
		set_headers(filter, headers);
	return filter;
}

static inline bool
has_key(const Filter *filter, const Event *event)
{
	const uint32 *hashes = filter->key_hashes;
	uint32 hash;
	int at = 0;

	if (event->key == NULL || filter->key_count == 0)
		return false;

	/* A search without branches, which could not be predicted. */
	hash = summary_hash(event->key, event->key_bytes);
	for (int left = filter->key_count; left > 1; left -= left / 2)
		at += hashes[at + left / 2 - 1] < hash ? left / 2 : 0;
	for (; at < filter->key_count && hashes[at] == hash; at++)
		if (filter->keys[at].bytes == event->key_bytes &&
			memcmp(filter->keys[at].text, event->key, event->key_bytes) == 0)
			return true;
	return false;
}

static bool
has_headers(Filter *filter, const Event *event)
{
	Jsonb *own;
	JsonbIterator *have;
	JsonbIterator *want;
	MemoryContext old;

	if (event->headers == NULL)
		return false;
	if (filter->judged_bytes == event->headers_bytes &&
		memcmp(VARDATA(filter->judged.data), event->headers,
			   event->headers_bytes) == 0)
		return filter->judged_match;

	own = json_align(&filter->judged, event->headers, event->headers_bytes);
	old = MemoryContextSwitchTo(filter->scratch);
	have = JsonbIteratorInit(&own->root);
	want = JsonbIteratorInit(&filter->headers->root);
	filter->judged_match = JsonbDeepContains(&have, &want);
	filter->judged_bytes = event->headers_bytes;
	MemoryContextSwitchTo(old);
	MemoryContextReset(filter->scratch);
	return filter->judged_match;
}

bool
filter_matches(Filter *filter, const Event *event)
{
	return (filter->key_count < 0 || has_key(filter, event)) &&
		   (filter->headers == NULL || has_headers(filter, event));
}

/* Might one of the events that a summary covers match? */
bool
filter_may_match(const Filter *filter, const char *summary, size_t stored_bytes)
{
	const uint8 *bits = (const uint8 *) summary;
	size_t bytes = stored_bytes - SUMMARY_CRC_BYTES;

	for (int i = 0; i < filter->member_count; i++)
		if (!summary_may_have(bits, bytes, filter->member_hashes[i]))
			return false;
	for (int i = 0; i < filter->key_count; i++)
		if (summary_may_have(bits, bytes, filter->key_hashes[i]))
			return true;
	return filter->key_count < 0;
}

/* Labels of which every matching event has one.  There are none without a
 * filter. */
const uint32 *
filter_labels(const Filter *filter, int *count)
{
	*count = filter == NULL			 ? 0
			 : filter->key_count > 0 ? filter->key_count
									 : Min(filter->member_count, 1);
	return *count == 0			   ? NULL
		   : filter->key_count > 0 ? filter->key_hashes
								   : filter->member_hashes;
}
