/*
 * selection.h
 *	  Which events a consumer gets: by their headers, table and operation.
 */
#ifndef SR_CONSUMER_SELECTION_H
#define SR_CONSUMER_SELECTION_H

#include "consumer/rows.h"
#include "read/filter.h"
#include "stream/state_copy.h"

extern bool selection_is_partial(const Consumer *consumer);
extern Filter *selection_filter(const Consumer *consumer);
extern int64 selection_count(StateCopy *copy, const Consumer *consumer,
							 Filter *filter, int64 first, int64 last,
							 int64 *budget, TimestampTz *first_time);
extern char *selection_table(const char *name);

/* For a definition that is being created or restored. */
extern char *selection_compose(Jsonb *headers, List *tables, List *ops);
extern void selection_check(const Definition *def);

#endif
