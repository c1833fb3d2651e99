/*
 * chunk.h
 *	  Reading some of a table's rows, and publishing those that are current.
 */
#ifndef SR_BACKFILL_CHUNK_H
#define SR_BACKFILL_CHUNK_H

#include "backfill/pace.h"
#include "capture/plan.h"
#include "migration/bookmark.h"

/* What to read.  The caller has it all open and locked. */
typedef struct ChunkSource
{
	Stream *stream;
	Relation table; /* one that stores rows */
	Relation index;
	CapturePlan *plan;
	const char *head_members; /* those of its events that follow the op */
	Feed feed;
	Bookmark *bookmark;
	Pacing *pace;
	Allowance allowance;
} ChunkSource;

/* Rows as events, which last as long as the memory context. */
typedef struct Chunk Chunk;

extern Node *chunk_parse_condition(Relation table, const char *alias,
								   const char *condition);
extern Chunk *chunk_read(const ChunkSource *source, Node *condition);
extern const char *chunk_publish(const ChunkSource *source, Chunk *chunk);

#endif
