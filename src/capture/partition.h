/*
 * partition.h
 *	  Telling a mirror which of its rows are a partition's.
 */
#ifndef SR_CAPTURE_PARTITION_H
#define SR_CAPTURE_PARTITION_H

#include "capture/plan.h"
#include "nodes/parsenodes.h"
#include "utils/jsonb.h"

/* The rows of a partition. */
typedef struct PartitionRows
{
	Node *condition; /* on the columns of the plan's table; NULL: any row */
	Jsonb *scope;	 /* what scope_of_condition makes of that */

	/* These are NULL if a mirror cannot pick the rows out. */
	char *sql;
	char *bounds; /* the member "bounds" after a comma, or nothing */
} PartitionRows;

extern PartitionBoundSpec *partition_bound(Oid partition, Snapshot snapshot);
extern PartitionRows partition_rows(const CapturePlan *plan, Relation rel,
									Oid parent, PartitionBoundSpec *bound);
extern PartitionRows partition_own_rows(const CapturePlan *plan, Relation rel);
extern char *partition_members(const char *name, const PartitionRows *rows);

#endif
