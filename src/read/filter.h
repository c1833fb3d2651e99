/*
 * filter.h
 *	  Which events a reader wants: by key, and by members of their headers.
 */
#ifndef SR_READ_FILTER_H
#define SR_READ_FILTER_H

#include "storage/facts.h"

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

	uint64 identity; /* equal for equal filters */

	/* The headers last judged, since neighbours tend to have the same. */
	StringInfoData judged;
	uint32 judged_bytes;
	EventView judged_view;
	bool judged_whole_table;
} Filter;

extern Filter *filter_create(FilterKey *keys, int key_count, Jsonb *headers);
extern EventView filter_judge(Filter *filter, const Event *event);
extern bool filter_may_match(const Filter *filter, const char *summary,
							 size_t stored_bytes);
extern const uint32 *filter_labels(const Filter *filter, int *count);

#endif
