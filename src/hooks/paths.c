/*
 * paths.c
 *	  Offering the planner the extension's own scans.
 */
#include "postgres.h"

#include "catalog/open.h"
#include "functions/read_scan.h"
#include "hooks/hooks.h"
#include "optimizer/paths.h"
#include "scan/planner.h"
#include "scan/scan_node.h"

static set_rel_pathlist_hook_type next_pathlist;

static void
set_pathlist(PlannerInfo *root, RelOptInfo *rel, Index index,
			 RangeTblEntry *entry)
{
	if (next_pathlist)
		next_pathlist(root, rel, index, entry);
	if (entry->rtekind == RTE_FUNCTION)
		read_scan_add_path(root, rel, entry);
	else if (entry->rtekind == RTE_RELATION &&
			 entry->relid >= FirstUnpinnedObjectId &&
			 relid_is_stream(entry->relid))
		planner_add_stream_paths(root, rel, index, entry);
}

void
paths_install_hook(void)
{
	RegisterCustomScanMethods(&scan_node_methods);
	RegisterCustomScanMethods(&read_scan_methods);
	next_pathlist = set_rel_pathlist_hook;
	set_rel_pathlist_hook = set_pathlist;
}
