/*
 * search.h
 *	  Finding a shared consumer's oldest event that is not done.
 */
#ifndef SR_CONSUMER_SEARCH_H
#define SR_CONSUMER_SEARCH_H

#include "consumer/consumer.h"
#include "read/partition.h"

/* The position of a partition whose events a reader is not to return. */
#define UNWANTED MAX_SEQ

#define MAX_EARLIER_LAYOUTS 8

/* ConsumerRow.earlier_layouts, taken apart. */
typedef struct Layouts
{
	int count;
	int partitions[MAX_EARLIER_LAYOUTS];
	const int64 *acked[MAX_EARLIER_LAYOUTS];
	int64 furthest; /* no event after this was done under any of them */
} Layouts;

typedef struct Search Search;

struct Search
{
	Consumer *consumer;
	StateCopy *copy;
	int partitions;
	Layouts layouts;

	/* If set, partitions for which this returns false are passed over. */
	bool (*wants)(Search *search, const PartitionRow *row);

	/* What search_next found.  The event is reader.current. */
	Reader reader;
	bool at_barrier;
	int64 position; /* no wanted partition has an event to do up to here */
	Range gap;		/* the numbers that were missing on the way */

	/* The rest is private to search.c, but for reading. */
	Snapshot snapshot;
	bool reading;
	bool passed_over; /* some partition was not wanted */
	int64 proven_seq; /* as position, but before any gap, and for good */
	bool unprovable;  /* going further rests on this transaction's work */
	Hint hints[MAX_PARTITIONS];
	PartitionRow *rows[MAX_PARTITIONS]; /* NULL until needed */
	int64 done[MAX_PARTITIONS];			/* as this transaction sees it */
	int64 after[MAX_PARTITIONS];		/* the same, or UNWANTED */
	bool pinned[MAX_PARTITIONS];		/* its hint is to rise no further */
};

extern bool layouts_read(Datum array, Layouts *layouts);
extern bool layouts_next_event(const Layouts *layouts, Reader *reader,
							   int64 last_seq, bool stop_at_gap);

extern void search_begin(Search *search, Consumer *consumer, StateCopy *copy,
						 Snapshot snapshot);
extern PartitionRow *search_row(Search *search, int part);
extern PartitionRow *search_row_again(Search *search, int part);
extern void search_load_rows(Search *search);
extern void search_pin(Search *search, int part);
extern void search_assume_done(Search *search, int part, int64 seq);
extern void search_pass_over(Search *search, int part);
extern int search_next(Search *search);
extern void search_narrow(Search *search, int part);
extern void search_clear_gap(Search *search);
extern int64 search_floor(const Search *search);
extern void search_end(Search *search);

#endif
