/*
 * append.h
 *	  Numbering and storing one transaction's events for one stream.
 */
#ifndef SR_PUBLISH_APPEND_H
#define SR_PUBLISH_APPEND_H

#include "publish/stage.h"
#include "relation/open.h"

/* What an append has done so far; kept current in case it fails. */
typedef struct Receipt
{
	Range stored; /* the latest run of numbers of each kind */
	Range dropped;
	int64 batches;
	uint64 batch_pos; /* of the last batch */
	IdGiver giver;	  /* of its dedupe ids; zero if it has none */
} Receipt;

extern bool append_is_one_batch(const StreamSettings *settings,
								const Stage *stage);
extern void append_stage(Stream *stream, Stage *stage, bool with_xid,
						 Receipt *receipt);

#endif
