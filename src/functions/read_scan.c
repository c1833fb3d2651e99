/*
 * read_scan.c
 *	  Running read and read_batch without storing their results first.
 *
 * A function scan copies every row into a tuplestore, on disk past work_mem,
 * before it returns the first.  Where the function is all that a top-level
 * SELECT reads, nothing can scan it twice, and this node takes its place and
 * hands rows straight on.  Other queries, and cursors, call the functions as
 * usual.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "executor/executor.h"
#include "functions/read.h"
#include "functions/read_scan.h"
#include "miscadmin.h"
#include "nodes/extensible.h"
#include "nodes/makefuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/planmain.h"
#include "optimizer/restrictinfo.h"
#include "parser/parse_relation.h"
#include "scan/scan.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#define SCAN_NAME "Stream Read"

typedef struct ReadScanState
{
	CustomScanState node;
	List *arguments; /* of ExprState */
	bool is_batch;
	uint64 file;
	bool started;
	bool reading; /* the call has its stream open */
	ReadCall call;
	RowSpace space;
} ReadScanState;

static void
fill_slot(void *sink, const StoredEvent *stored, int64 missed)
{
	ReadScanState *state = sink;
	TupleTableSlot *slot = state->node.ss.ss_ScanTupleSlot;

	rows_fill(&state->space, stored, slot->tts_values, slot->tts_isnull);
	slot->tts_values[LEADING_COLUMNS] = Int64GetDatum(missed);
	slot->tts_isnull[LEADING_COLUMNS] = false;
	rows_fill_trailing(&state->space, stored,
					   slot->tts_values + LEADING_COLUMNS + 1,
					   slot->tts_isnull + LEADING_COLUMNS + 1);
	ExecStoreVirtualTuple(slot);
}

/* read_batch's one row goes into the slot at once. */
static void
start_call(ReadScanState *state, TupleTableSlot *slot)
{
	LOCAL_FCINFO(fcinfo, READ_ARGUMENTS);
	ReadCall *call = &state->call;
	const Node *caller = (const Node *) state->node.ss.ps.plan;

	InitFunctionCallInfoData(*fcinfo, NULL, READ_ARGUMENTS, InvalidOid, NULL,
							 NULL);
	for (int i = 0; i < READ_ARGUMENTS; i++)
		fcinfo->args[i].value = ExecEvalExprSwitchContext(
			list_nth(state->arguments, i), state->node.ss.ps.ps_ExprContext,
			&fcinfo->args[i].isnull);
	state->started = true;

	if (state->is_batch)
	{
		Output row = {0};

		read_batch_columns(fcinfo, caller, &row);
		memcpy(slot->tts_values, row.values, row.columns * sizeof(Datum));
		memcpy(slot->tts_isnull, row.nulls, row.columns * sizeof(bool));
		ExecStoreVirtualTuple(slot);
		return;
	}

	read_open(call, fcinfo, caller);
	state->reading = true;
	state->file = RelationFileId(call->stream.rel);
	rows_check_type(&call->stream, slot->tts_tupleDescriptor, 0);
	rows_init_space(&state->space);
	call->delivery.emit = fill_slot;
	call->delivery.sink = state;
	read_begin(call);
}

static void
end_scan(CustomScanState *node)
{
	ReadScanState *state = (ReadScanState *) node;

	if (state->reading)
		stream_close(&state->call.stream);
	state->reading = false;
}

static TupleTableSlot *
next_row(ScanState *node)
{
	ReadScanState *state = (ReadScanState *) node;
	TupleTableSlot *slot = ExecClearTuple(node->ss_ScanTupleSlot);

	if (!state->started)
		start_call(state, slot);
	if (state->reading && state->file != RelationFileId(state->call.stream.rel))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "a change to stream \"%s\" was rolled back while it was being read",
				 state->call.stream.name)));
	if (state->reading && !deliver_next(&state->call.cursor))
		end_scan(&state->node);
	return slot;
}

static TupleTableSlot *
run_scan(CustomScanState *node)
{
	return ExecScan(&node->ss, next_row, scan_recheck_nothing);
}

/* The plan's private list is the function, and whether it is read_batch. */
static void
begin_scan(CustomScanState *node, EState *estate, int flags)
{
	ReadScanState *state = (ReadScanState *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;
	Oid function = linitial_oid(plan->custom_private);
	AclResult permission =
		compat_function_aclcheck(function, GetUserId(), ACL_EXECUTE);

	if (permission != ACLCHECK_OK)
		aclcheck_error(permission, OBJECT_FUNCTION, get_func_name(function));
	InvokeFunctionExecuteHook(function);
	state->is_batch = lsecond_oid(plan->custom_private);
	state->arguments = ExecInitExprList(plan->custom_exprs, &node->ss.ps);
}

/* Only a cursor that is rewound comes here. */
static void
rescan(CustomScanState *node)
{
	end_scan(node);
	((ReadScanState *) node)->started = false;
}

static const CustomExecMethods exec_methods = {.CustomName = SCAN_NAME,
											   .BeginCustomScan = begin_scan,
											   .ExecCustomScan = run_scan,
											   .EndCustomScan = end_scan,
											   .ReScanCustomScan = rescan};

static Node *
create_state(CustomScan *plan)
{
	ReadScanState *state =
		(ReadScanState *) newNode(sizeof(ReadScanState), T_CustomScanState);

	state->node.methods = &exec_methods;
	return (Node *) state;
}

const CustomScanMethods read_scan_methods = {
	.CustomName = SCAN_NAME, .CreateCustomScanState = create_state};

static const FuncExpr *
function_of(const RangeTblEntry *entry)
{
	return (const FuncExpr *) linitial_node(RangeTblFunction, entry->functions)
		->funcexpr;
}

static Plan *
plan_scan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *targets,
		  List *conditions, List *children)
{
	CustomScan *plan = makeNode(CustomScan);
	RangeTblEntry *entry = root->simple_rte_array[rel->relid];
	List *columns;
	ListCell *cell;

	compat_expand_columns(entry, (int) rel->relid, &columns);
	foreach(cell, columns)
		plan->custom_scan_tlist = lappend(
			plan->custom_scan_tlist,
			makeTargetEntry(lfirst(cell),
							(AttrNumber) (foreach_current_index(cell) + 1),
							NULL, false));
	plan->scan.plan.targetlist = targets;
	plan->scan.plan.qual = extract_actual_clauses(conditions, false);
	plan->flags = path->flags;
	plan->methods = &read_scan_methods;
	plan->custom_exprs = copyObject(function_of(entry)->args);
	plan->custom_private = path->custom_private;
	record_plan_function_dependency(root, function_of(entry)->funcid);
	return &plan->scan.plan;
}

static const CustomPathMethods path_methods = {.CustomName = SCAN_NAME,
											   .PlanCustomPath = plan_scan};

/* The C function behind one of the extension's, or NULL. */
static PGFunction
own_function(Oid function)
{
	HeapTuple tuple = SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(function));
	const FormData_pg_proc *proc = (const FormData_pg_proc *) GETSTRUCT(tuple);
	FmgrInfo info;

	if (proc->prolang != ClanguageId ||
		proc->pronamespace != get_namespace_oid(EXTENSION_SCHEMA, true))
		return NULL;
	fmgr_info(function, &info);
	return info.fn_addr;
}

static bool
uses_whole_row(RelOptInfo *rel)
{
	Bitmapset *columns = NULL;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &columns);
	pull_varattnos(
		(Node *) extract_actual_clauses(rel->baserestrictinfo, false),
		rel->relid, &columns);
	return bms_is_member(0 - FirstLowInvalidHeapAttributeNumber, columns);
}

/* For a function in FROM. */
void
read_scan_add_path(PlannerInfo *root, RelOptInfo *rel,
				   const RangeTblEntry *entry)
{
	const FuncExpr *call = function_of(entry);
	PGFunction function;
	CustomPath *custom;

	if (!IsA(call, FuncExpr) || call->funcid < FirstUnpinnedObjectId ||
		list_length(call->args) != READ_ARGUMENTS ||
		list_length(entry->functions) != 1 || entry->funcordinality ||
		root->parent_root != NULL || root->tuple_fraction > 0 ||
		root->parse->commandType != CMD_SELECT ||
		rel->reloptkind != RELOPT_BASEREL ||
		bms_membership(root->all_baserels) != BMS_SINGLETON ||
		IS_DUMMY_REL(rel) || uses_whole_row(rel))
		return;
	function = own_function(call->funcid);
	if (function != sr_read && function != sr_read_batch)
		return;

	custom = makeNode(CustomPath);
	custom->path = *(Path *) linitial(rel->pathlist);
	custom->path.type = T_CustomPath;
	custom->path.pathtype = T_CustomScan;
	custom->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	custom->custom_private =
		list_make2_oid(call->funcid, function == sr_read_batch);
	custom->methods = &path_methods;
	rel->pathlist = list_make1(custom);
}
