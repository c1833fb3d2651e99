/*
 * partition.h
 *	  Which partition an event is in.
 */
#ifndef SR_READ_PARTITION_H
#define SR_READ_PARTITION_H

#include "format/page.h"

#define MAX_PARTITIONS 256

/* Where each of a batch's events lies, and its partition. */
typedef struct PartitionMap
{
	int partitions;
	BatchHeader header;
	uint8 *parts;
	const char
		*events; /* decompressed; NULL if the stream has them as they are */
	uint32 offsets[FLEXIBLE_ARRAY_MEMBER]; /* and one for the end */
} PartitionMap;

extern int partition_of_key(const char *key, size_t bytes, int partitions);
extern int partition_of_event(const Event *event, int64 seq, int partitions);
extern const PartitionMap *partition_map_find(Oid relid, const Batch *batch,
											  int partitions);
extern void partition_map_build(Oid relid, const Batch *batch, int partitions);

#endif
