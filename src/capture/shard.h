/*
 * shard.h
 *	  Capturing a table that is one shard of a table spread over servers.
 */
#ifndef SR_CAPTURE_SHARD_H
#define SR_CAPTURE_SHARD_H

#include "capture/options.h"
#include "nodes/plannodes.h"

/* Where the shard is that a table on this server has the rows of. */
typedef enum ShardPlace
{
	SHARD_HERE,
	SHARD_MOVING,	/* an open transaction is taking it away */
	SHARD_ELSEWHERE /* the table is a copy that is being filled, or is left */
} ShardPlace;

extern const char *shard_table_name(const CaptureOptions *options,
									const char *table);
extern char *shard_table_members(const CaptureOptions *options,
								 const char *schema, const char *table);
extern char *shard_member(const CaptureOptions *options);
extern char *shard_rows(const CaptureOptions *options);
extern char *shard_narrow(const char *rows, const char *condition);
extern char *condition_member(const char *condition);

extern ShardPlace shard_place(const CaptureOptions *options, bool keep);
extern char *shard_publisher(Oid relid, const CaptureOptions *options);
extern bool shard_all_are_captured(Oid relid, const CaptureOptions *options);
extern void shard_run_everywhere(const char *command);
extern PlannedStmt *shard_place_trigger(PlannedStmt *planned, bool top_level);

#endif
