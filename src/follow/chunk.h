/*
 * chunk.h
 *	  Publishing some of a table's rows, in one short transaction.
 */
#ifndef SR_FOLLOW_CHUNK_H
#define SR_FOLLOW_CHUNK_H

#include "capture/plan.h"
#include "follow/pace.h"
#include "follow/state.h"

/* What to read.  The caller has it all open and locked. */
typedef struct ChunkSource
{
	Stream *stream;
	Relation table; /* one that stores rows */
	Relation index;
	CapturePlan *plan;
	Node *condition; /* NULL: every row */
} ChunkSource;

extern Node *chunk_parse_condition(Relation table, const char *alias,
								   const char *condition);
extern const char *chunk_publish(const ChunkSource *source, Allowance allowance,
								 Bookmark *bookmark, Pacing *pace);

#endif
