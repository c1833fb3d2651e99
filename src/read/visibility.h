/*
 * visibility.h
 *	  Which batches a snapshot sees.
 */
#ifndef SR_READ_VISIBILITY_H
#define SR_READ_VISIBILITY_H

#include "stream/state_copy.h"
#include "utils/snapshot.h"

typedef struct Visibility
{
	Snapshot snapshot; /* NULL: whatever has committed by now */
	uint64 xmin;	   /* of the snapshot, with their epochs */
	uint64 xmax;
} Visibility;

/* Where a snapshot stops seeing a stream. */
typedef struct SnapshotEnd
{
	int64
		stop_seq; /* of the first batch that it does not see, or of the head */
	bool overtaken;	 /* events that it does not see may have been lost */
	bool sees_later; /* it sees a batch after that one */
} SnapshotEnd;

extern void visibility_begin(Visibility *visibility, Snapshot snapshot);
extern Fate visibility_judge(const Visibility *visibility, StateCopy *copy,
							 const Batch *batch);
extern SnapshotEnd visibility_find_end(StateCopy *copy, Snapshot snapshot,
									   int64 from_seq);
extern void visibility_note_read(Stream *stream, Snapshot snapshot);

#endif
