/*
 * read_scan.h
 *	  Running read and read_batch without storing their results first.
 */
#ifndef SR_FUNCTIONS_READ_SCAN_H
#define SR_FUNCTIONS_READ_SCAN_H

#include "nodes/extensible.h"

extern const CustomScanMethods read_scan_methods;

extern void read_scan_add_path(PlannerInfo *root, RelOptInfo *rel,
							   const RangeTblEntry *entry);

#endif
