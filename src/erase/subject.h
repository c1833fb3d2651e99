/*
 * subject.h
 *	  Which events a call of erase means.
 */
#ifndef SR_ERASE_SUBJECT_H
#define SR_ERASE_SUBJECT_H

#include "format/erasure.h"
#include "read/filter.h"
#include "stream/stream.h"
#include "utils/hsearch.h"

typedef struct Subject
{
	Stream *stream;
	bool keep_key;

	/* Each is narrower than the one before. */
	Filter *keys;	/* NULL if none were given */
	Filter *labels; /* the headers too */
	Filter *filter; /* the tables too */

	Erasure stored; /* the events that have been found in the stream */

	/* The rest is private to subject.c. */
	MemoryContext context;
	HTAB *lines;
	List *tables;		  /* of the events that have matched */
	List *shared_tables;  /* those of them that have a key in common */
	List *missing_tables; /* as the user named them */
} Subject;

/* Does it mean all events of its keys? */
static inline bool
subject_is_whole_keys(const Subject *subject)
{
	return subject->filter->member_count == 0 && subject->filter->tables == NIL;
}

extern void subject_init(Subject *subject, Stream *stream, FilterKey *keys,
						 int key_count, Jsonb *headers, List *tables,
						 bool keep_key);
extern bool subject_may_have_key(Subject *subject, const char *key,
								 uint32 bytes);
extern bool subject_matches(Subject *subject, const StoredEvent *stored);
extern bool subject_has_line(const Subject *subject, int64 line);
extern void subject_add_seq(const Subject *subject, Erasure *erasure,
							int64 seq);
extern void subject_check_tables(const Subject *subject);

#endif
