/*
 * search.h
 *	  Finding the free partition with the oldest work.
 */
#ifndef SR_CONSUMER_SEARCH_H
#define SR_CONSUMER_SEARCH_H

#include "consumer/consumer.h"

#define NOT_FREE MAX_SEQ

typedef struct Search
{
	OpenConsumer *open;
	Row *parts;
	int partitions;
	int64 after[MAX_PARTITIONS]; /* its position, or NOT_FREE */

	StateCopy copy;
	Reader reader;
	Crossing crossing;
} Search;

extern void search_unlock(Search *search, int part, LOCKMODE mode);
extern bool search_take(Search *search, int part);
extern bool search_is_unlocked(Search *search, int part, TimestampTz *retry_at);
extern void search_begin(Search *search, OpenConsumer *open);
extern bool search_begin_reading(Search *search, Snapshot snapshot);
extern int search_next_work(Search *search);
extern int64 search_count_loss(Search *search, int64 position, bool report);
extern void search_note_unused(Search *search);
extern int search_take_work(Search *search, int64 *position);
extern void search_advance_idle(Search *search, int64 position);

#endif
