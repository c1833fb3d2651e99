/*
 * read_scan.h
 *	  Running read and read_batch without storing their results first.
 */
#ifndef SR_FUNCTIONS_READ_SCAN_H
#define SR_FUNCTIONS_READ_SCAN_H

#include "nodes/pathnodes.h"

extern void read_scan_register(void);
extern void read_scan_consider(PlannerInfo *root, RelOptInfo *rel,
							   const RangeTblEntry *entry);

#endif
