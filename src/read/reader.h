/*
 * reader.h
 *	  Reading events in order, and noticing what is missing between them.
 */
#ifndef SR_READ_READER_H
#define SR_READ_READER_H

#include "read/filter.h"
#include "read/visibility.h"

/* The name of a reader that is no consumer. */
#define PLAIN_READER ""

typedef struct Reader
{
	StateCopy *copy;
	Visibility visibility;
	bool skip_invisible; /* pass over unfinished batches instead of stopping */
	bool with_uncommitted; /* return void and unfinished batches' events too */
	Filter *filter;		   /* if given, reader_next passes over other events */
	const char *name; /* if given, it passes over what is addressed to others */
	bool with_facts;  /* return events as they are stored, for a copy */
	int64 end_seq;	  /* open no batch beyond it; 0: no limit */
	RangeSet *skipped; /* if given, gets the uncommitted numbers it passes */

	/* The event that reader_next returned, and what was lost before it. */
	StoredEvent current;
	Range gap;
	Batch batch;

	/* The rest is private to reader.c. */
	int64 next_seq; /* every lower number is accounted for */
	uint64 next_pos;
	int64 rewrites; /* positions hold while the state has this count */
	int64 stop_seq; /* of the batch that reading stopped at, or 0 */
	const char *cursor;
	int events_left;
	uint64 next_span; /* the first that has not been tried for skipping */
	char *raw;		  /* the events of a compressed batch */
	size_t raw_space;
	MemoryContext context;
	MemoryContext shown; /* what facts_show has made of the current event */
	char *buffer;
	size_t buffer_space;
	size_t buffer_bytes;
	uint64 buffer_pos;
	bool buffer_unchecked;
	int copy_refreshes;
	StringInfoData quoted_name; /* once it has been needed */
} Reader;

extern void reader_begin(Reader *reader, StateCopy *copy, Snapshot snapshot,
						 int64 after_seq);
extern void reader_move(Reader *reader, int64 after_seq);
extern bool reader_next(Reader *reader);
extern void reader_skip(Reader *reader, int64 through_seq);
extern bool reader_next_batch(Reader *reader);
extern Space reader_rest_of_txn(Reader *reader);
extern void reader_finish_gap(Reader *reader);
extern int64 reader_position(const Reader *reader);
extern void reader_end(Reader *reader);

#endif
