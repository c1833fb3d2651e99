/*
 * selection.h
 *	  Which events a consumer gets: by their headers, table and operation.
 */
#ifndef SR_CONSUMER_SELECTION_H
#define SR_CONSUMER_SELECTION_H

#include "consumer/definition.h"
#include "read/filter.h"
#include "stream/state_copy.h"

extern Filter *selection_filter(const Definition *def);
extern int64 selection_count(StateCopy *copy, Filter *filter, int64 first,
							 int64 last, int64 *budget,
							 TimestampTz *first_time);
extern char *selection_table(const char *name);

/* For a definition that is being created or restored. */
extern char *selection_compose(Jsonb *headers, List *tables, List *ops);
extern void selection_check(const Definition *def);

#endif
