/*
 * visibility.h
 *	  Which batches a snapshot sees.
 */
#ifndef SR_READ_VISIBILITY_H
#define SR_READ_VISIBILITY_H

#include "log/settle.h"
#include "log/state_copy.h"
#include "utils/snapshot.h"

typedef struct Visibility
{
	Snapshot snapshot; /* NULL: whatever has committed by now */
	uint64 xmin;	   /* of the snapshot, with their epochs */
	uint64 xmax;
	int running;		   /* ids below xmax that it takes as unfinished */
	struct Unseen *unseen; /* NULL unless the snapshot must repeat its reads */
} Visibility;

extern BatchHeader visibility_stamp(bool needs_xid);

extern void visibility_note_snapshot(void);
extern void visibility_end_transaction(void);

extern void visibility_begin(Visibility *visibility, const StateCopy *copy,
							 Snapshot snapshot);
extern Fate visibility_judge(const Visibility *visibility,
							 const BatchHeader *header, Fate fate);

#endif
