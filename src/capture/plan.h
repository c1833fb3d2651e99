/*
 * plan.h
 *	  What a capture trigger works out once and keeps for every row.
 */
#ifndef SR_CAPTURE_PLAN_H
#define SR_CAPTURE_PLAN_H

#include "nodes/execnodes.h"
#include "utils/rel.h"

#include "capture/row_json.h"

/* A generated column that is not stored, so that a trigger sees it as null. */
typedef struct VirtualColumn
{
	int index; /* in RowValues */
	ExprState *expression;
} VirtualColumn;

typedef struct CapturePlan
{
	char *stream;
	bool strict;	 /* the stream's payloads are json, not text */
	char *table;	 /* the members "schema" and "table" of every event */
	char *partition; /* the same for the table itself, or NULL if it is the root
					  */
	RowFormat *row;
	RowFormat *key;
	List *virtual_columns;
	List *relids; /* a change to any of these ends the plan */
	MemoryContext context;
} CapturePlan;

extern CapturePlan *capture_plan_acquire(Relation rel, const Trigger *trigger);
extern void capture_plan_release(void);

#endif
