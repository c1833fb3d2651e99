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

/* An image that equals no other, as of the old row that a trigger lacks. */
#define IMAGE_UNKNOWN 2

/*
 * A change turns one image of the row under its key into another, and 0 stands
 * for no row.  With neither image it is a barrier, such as TRUNCATE, across
 * which the table's other changes do not move.
 */
typedef struct Change
{
	uint64 from;
	uint64 to;
	Moment moment; /* of the command that made it */
	Moment place;  /* where it goes, if its key's other changes allow */
	Oid table;
	Birth from_birth; /* of the old version, if known */
	Birth held_since; /* what key_index_held_since said, if it was asked */
	uint32 flags;
} Change;

#define ChangeIsBarrier(change) ((change)->from == 0 && (change)->to == 0)

#endif
