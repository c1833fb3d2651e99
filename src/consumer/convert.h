/*
 * convert.h
 *	  Turning the partitions of releases before 1.2.0 into steps.
 */
#ifndef SR_CONSUMER_CONVERT_H
#define SR_CONSUMER_CONVERT_H

#include "consumer/rows.h"

/* What those releases allowed. */
#define MAX_OLD_PARTITIONS 256
#define MAX_OLD_LAYOUTS 8

extern bool convert_is_valid(const StepRow *old_step);
extern List *convert_preview(Consumer *consumer, List *old_steps);
extern void convert_consumer(Consumer *consumer);

/* These also serve a database that has yet to be updated. */
extern int convert_partition_of(const char *key, uint32 bytes, int64 seq,
								int partitions);
extern bool convert_was_done(const int64 *layouts, int words,
							 const StoredEvent *stored);

#endif
