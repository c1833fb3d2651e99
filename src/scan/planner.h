/*
 * planner.h
 *	  Planning and running queries on a stream's relation.
 */
#ifndef SR_SCAN_PLANNER_H
#define SR_SCAN_PLANNER_H

#include "nodes/pathnodes.h"

extern void planner_add_stream_paths(PlannerInfo *root, RelOptInfo *rel,
									 Index index, const RangeTblEntry *entry);

#endif
