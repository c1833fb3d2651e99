/*
 * filter.c
 *	  Which events a reader wants: by key, headers, table and operation.
 *
 * An event matches if its key is one of the filter's, and its headers have each
 * of the filter's members with an equal value.  Captured events follow the
 * rules of PostgreSQL's row filters besides.  One about a whole table matches,
 * and an UPDATE of which only one row matches is an INSERT or a DELETE.
 *
 * A consumer's filter may also list tables and operations.  Only captured
 * events match those, by their origin.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "format/origin.h"
#include "format/summary.h"
#include "read/filter.h"
#include "util/compat.h"
#include "util/table_name.h"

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
	filter->key_hashes = palloc(count * sizeof(uint32));
	for (int i = 0; i < count; i++)
		filter->key_hashes[i] = keys[i].hash;
}

static void
set_headers(Filter *filter, Jsonb *headers)
{
	filter->members = json_members(&headers->root);
	filter->member_hashes = palloc(JB_ROOT_COUNT(headers) * sizeof(uint32));
	filter->member_count =
		json_member_hashes(&headers->root, filter->member_hashes);
	filter->identity += hash_bytes_extended((const unsigned char *) headers,
											(int) VARSIZE(headers), 1);
}

static Filter *
allocate_filter(int key_count)
{
	Filter *filter = palloc0(sizeof(Filter));

	filter->key_count = key_count;
	filter->identity = (uint64) key_count;
	initStringInfo(&filter->judged);
	return filter;
}

/*
 * key_count -1 matches any key, and 0 none.  headers is an object or NULL.
 * Sets the keys' hashes.  Returns NULL if every event would match.
 */
Filter *
filter_create(FilterKey *keys, int key_count, Jsonb *headers)
{
	Filter *filter;

	if (headers != NULL && JB_ROOT_COUNT(headers) == 0)
		headers = NULL;
	if (key_count < 0 && headers == NULL)
		return NULL;
	filter = allocate_filter(key_count);
	if (key_count > 0)
		set_keys(filter, keys, key_count);
	if (headers != NULL)
		set_headers(filter, headers);
	return filter;
}

/*
 * A reader passes over events that are addressed to others.  Where there are
 * some, it must keep track of what it has passed, as one with a filter does.
 * So it gets a filter, if it has none, which every event matches.
 */
Filter *
filter_ensure(Filter *filter)
{
	return filter != NULL ? filter : allocate_filter(-1);
}

/* Narrow a filter, which may be NULL.  See Filter for the arguments. */
Filter *
filter_by_origin(Filter *filter, List *tables, uint32 ops)
{
	ListCell *cell;

	filter = filter_ensure(filter);
	filter->tables = tables;
	filter->ops = ops;
	filter->identity += hash_bytes_uint32_extended(ops, 2);
	foreach(cell, tables)
		filter->identity +=
			hash_bytes_extended(lfirst(cell), (int) strlen(lfirst(cell)), 3);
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

/* Do the headers match?  The members of over, if given, replace theirs. */
static bool
has_members(const Filter *filter, JsonbContainer *headers, JsonbContainer *over)
{
	for (int i = 0; i < filter->member_count; i++)
	{
		const JsonbPair *wanted = &filter->members[i];
		JsonbValue space;
		JsonbValue *value =
			over ? json_member(over, &wanted->key, &space) : NULL;

		if (value == NULL)
			value = json_member(headers, &wanted->key, &space);
		if (!json_equal(&wanted->value, value))
			return false;
	}
	return true;
}

/* Might an event about a table concern rows that match?  See Facts.table. */
static bool
may_concern(const Filter *filter, JsonbContainer *table)
{
	for (int i = 0; i < filter->member_count; i++)
	{
		JsonbPair *wanted = &filter->members[i];
		JsonbValue values;
		JsonbValue *found;

		if (json_member(table, &wanted->key, &values) == NULL ||
			values.type != jbvBinary || !IsAJsonbScalar(&wanted->value))
			continue;
		found = findJsonbValueFromContainer(values.val.binary.data, JB_FARRAY,
											&wanted->value);
		if (found == NULL)
			return false;
		pfree(found);
	}
	return true;
}

static EventView
view_by_headers(const Filter *filter, const Facts *facts)
{
	bool matches;

	if (facts->table != NULL)
		return may_concern(filter, facts->table) ? VIEW_AS_PUBLISHED
												 : VIEW_NOTHING;
	matches = has_members(filter, facts->headers, NULL);
	if (facts->moved &&
		matches != (facts->old != NULL &&
					has_members(filter, facts->headers, facts->old)))
		return matches ? VIEW_AS_INSERT : VIEW_AS_DELETE;
	return matches ? VIEW_AS_PUBLISHED : VIEW_NOTHING;
}

/* Fill in the filter's judged fields.  The event has headers. */
static void
judge_headers(Filter *filter, const Event *event)
{
	Facts facts;

	if (filter->judged_bytes == event->headers_bytes &&
		memcmp(VARDATA(filter->judged.data), event->headers,
			   event->headers_bytes) == 0)
		return;
	facts_read(
		json_align(&filter->judged, event->headers, event->headers_bytes),
		&facts);
	filter->judged_bytes = event->headers_bytes;
	filter->judged_view = view_by_headers(filter, &facts);
	filter->judged_whole_table = facts.table != NULL;
}

static inline EventView
view_by_labels(Filter *filter, const Event *event)
{
	bool key_matches = filter->key_count < 0 || has_key(filter, event);

	if (key_matches && filter->member_count == 0)
		return VIEW_AS_PUBLISHED;
	if (event->headers == NULL || filter->key_count == 0 ||
		(!key_matches && !event_has_facts(event)))
		return VIEW_NOTHING;
	judge_headers(filter, event);
	return key_matches || filter->judged_whole_table ? filter->judged_view
													 : VIEW_NOTHING;
}

/* An ALTER that renames a table is about both of its names. */
static bool
has_table(const Filter *filter, const Event *event)
{
	uint32 bytes;
	const char *name = origin_table(event, &bytes);

	if (table_name_find(filter->tables, name, bytes) != NULL)
		return true;
	name = origin_old_table(event, &bytes);
	return name != NULL && table_name_find(filter->tables, name, bytes) != NULL;
}

/* The operation that the reader will find in the event. */
static EventOp
op_in_view(const Event *event, EventView view)
{
	if (event->op != OP_UPDATE || view == VIEW_AS_PUBLISHED)
		return event->op;
	return view == VIEW_AS_INSERT ? OP_INSERT : OP_DELETE;
}

/* What an event, as it is stored, is to a reader with this filter. */
EventView
filter_judge(Filter *filter, const Event *event)
{
	EventView view = view_by_labels(filter, event);

	if (view == VIEW_NOTHING ||
		(filter->ops != 0 &&
		 (filter->ops & OpBit(op_in_view(event, view))) == 0) ||
		(filter->tables != NIL && !has_table(filter, event)))
		return VIEW_NOTHING;
	return view;
}

static bool
may_have_all(const uint8 *bits, size_t bytes, const uint32 *labels, int count)
{
	for (int i = 0; i < count; i++)
		if (!summary_may_have(bits, bytes, labels[i]))
			return false;
	return true;
}

/* Might one of the events that a summary covers match? */
bool
filter_may_match(const Filter *filter, const char *summary, size_t stored_bytes)
{
	const uint8 *bits = (const uint8 *) summary;
	size_t bytes = stored_bytes - SUMMARY_CRC_BYTES;

	if (may_have_all(bits, bytes, facts_table_labels, TABLE_LABELS))
		return true;
	if (!may_have_all(bits, bytes, filter->member_hashes, filter->member_count))
		return false;
	for (int i = 0; i < filter->key_count; i++)
		if (summary_may_have(bits, bytes, filter->key_hashes[i]))
			return true;
	return filter->key_count < 0;
}

/*
 * Labels of which every matching event has one, in the current memory context.
 * There are none unless the filter asks for a key or a header.
 */
const uint32 *
filter_labels(const Filter *filter, int *count)
{
	uint32 *labels;
	int own;

	*count = 0;
	if (!filter_has_labels(filter))
		return NULL;
	own = filter->key_count >= 0 ? filter->key_count : 1;
	labels = palloc((own + 1) * sizeof(uint32));
	for (int i = 0; i < own; i++)
		labels[i] = filter->key_count >= 0 ? filter->key_hashes[i]
										   : filter->member_hashes[i];
	labels[own] = facts_table_labels[0];
	*count = own + 1;
	return labels;
}
