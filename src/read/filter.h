/*
 * filter.h
 *	  Which events a reader wants: by key, headers, table and operation.
 */
#ifndef SR_READ_FILTER_H
#define SR_READ_FILTER_H

#include "nodes/pg_list.h"
#include "storage/facts.h"

#define OpBit(op) ((uint32) 1 << (op))

typedef struct FilterKey
{
	uint32 hash;
	uint32 bytes;
	const char *text;
} FilterKey;

typedef struct Filter
{
	int key_count;	 /* -1: any key, or none */
	FilterKey *keys; /* by hash */
	uint32 *key_hashes;

	int member_count; /* 0: any headers */
	JsonbPair *members;
	uint32 *member_hashes;

	List *tables; /* strings, as from origin_table; NIL: any table, or none */
	uint32 ops;	  /* the OpBit of each; 0: any operation, or none */

	uint64 identity; /* equal for equal filters */

	/* The headers last judged, since neighbours tend to have the same. */
	StringInfoData judged;
	uint32 judged_bytes;
	EventView judged_view;
	bool judged_whole_table;
} Filter;

/* Does it ask for a key or a header?  Summaries know of nothing else. */
static inline bool
filter_has_labels(const Filter *filter)
{
	return filter != NULL &&
		   (filter->key_count >= 0 || filter->member_count > 0);
}

extern Filter *filter_create(FilterKey *keys, int key_count, Jsonb *headers);
extern Filter *filter_ensure(Filter *filter);
extern Filter *filter_by_origin(Filter *filter, List *tables, uint32 ops);
extern EventView filter_judge(Filter *filter, const Event *event);
extern bool filter_may_match(const Filter *filter, const char *summary,
							 size_t stored_bytes);
extern const uint32 *filter_labels(const Filter *filter, int *count);

#endif
