/*
 * plan.h
 *	  What a capture trigger works out once and keeps for every row.
 */
#ifndef SR_CAPTURE_PLAN_H
#define SR_CAPTURE_PLAN_H

#include "capture/key_index.h"
#include "nodes/execnodes.h"
#include "row_json/row_json.h"
#include "utils/rel.h"

/* A generated column that is not stored, so that a trigger sees it as null. */
typedef struct VirtualColumn
{
	int index; /* in RowValues */
	Expr *source;
	ExprState *expression; /* NULL if it fails for every row */
} VirtualColumn;

/* A column that events have in their rows. */
typedef struct PlanColumn
{
	int index; /* in RowValues */
	int16 length;
	bool by_value;
	char *name; /* as a JSON string */
} PlanColumn;

typedef struct CapturePlan
{
	char *stream;
	bool strict;  /* the stream's payloads are json, not text */
	bool managed; /* the options of these names */
	bool skip_unchanged;
	bool only_changed;
	bool *old_columns; /* indexed as in RowValues, with the key; NULL: all */
	bool fetches_late; /* a TOASTed value is fetched only to be written */

	List *lineage;	 /* as in CaptureDefinition */
	char *table;	 /* the members "schema" and "table" of every event */
	char *partition; /* those members for a partition of it, or NULL */
	char *shard;	 /* as from shard_member */
	char *shard_rows;

	int column_count;
	PlanColumn *columns;
	RowFormat *row;
	List *key_attnums;
	RowFormat *key;
	KeyGuard key_guard;
	List *header_attnums;
	List *uncaptured_headers; /* those of them that rows do not have */
	RowFormat *headers;
	List *virtual_columns;
	Oid role;	  /* whose rights to functions those were prepared with */
	List *relids; /* a change to any of these ends the plan */
	MemoryContext context;
} CapturePlan;

extern CapturePlan *capture_plan_acquire(Relation rel, const Trigger *trigger);
extern void capture_plan_release(void);

#endif
