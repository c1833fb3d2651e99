/*
 * change.h
 *	  What is noted of each captured change, in case it must be reordered.
 */
#ifndef SR_CAPTURE_CHANGE_H
#define SR_CAPTURE_CHANGE_H

#include "capture/key_index.h"
#include "capture/statement.h"

/* The key has a deferrable constraint. */
#define CHANGE_DEFERRABLE 0x01
/* Another row may have had the key first, and there is no index to ask. */
#define CHANGE_MAYBE_HELD 0x02

/* The image of an old row that the trigger cannot see.  Real images are odd. */
#define IMAGE_UNKNOWN 2

/*
 * from and to are images: hashes of the row before and after, or 0 for no row.
 * A change with neither is a barrier, such as TRUNCATE.  Sorting never moves
 * the table's other changes across a barrier.
 */
typedef struct Change
{
	uint64 from;
	uint64 to;
	Moment moment; /* of the command that made it */
	Moment place;  /* what it is sorted by; see moment_for_readers */
	Oid table;
	Birth from_birth; /* of the old version, if known */
	Birth held_since; /* what key_index_held_since said, if it was asked */
	uint32 flags;
} Change;

#define ChangeIsBarrier(change) ((change)->from == 0 && (change)->to == 0)

#endif
