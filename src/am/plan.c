/*
 * plan.c
 *	  Planning and running queries on a stream's relation.
 *
 * A stream is in order of seq and of published_at, so its one kind of scan
 * does an index's work: comparisons with either column bound it, and it runs
 * forward or backward.  The comparisons are also kept as filters, so a bound
 * need only be wide enough.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "am/plan.h"
#include "functions/read_scan.h"
#include "am/scan.h"
#include "am/tableam.h"
#include "executor/executor.h"
#include "nodes/extensible.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "utils/date.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

#include "util/compat.h"

#define SCAN_NAME "Stream Scan"
#define SEEK_COST 1.0

/* A condition "column strategy value". */
typedef struct Bound
{
	AttrNumber column;
	int strategy;
	Expr *value;
} Bound;

typedef struct StreamScanState
{
	CustomScanState node;
	List *values; /* an ExprState per bound */
	bool opened;
	bool positioned;
	StreamScan scan;
} StreamScanState;

static set_rel_pathlist_hook_type next_pathlist;
static ExecutorStart_hook_type next_executor_start;

static bool
is_ordered_column(const Node *node, Index relid)
{
	const Var *var = (const Var *) node;

	return IsA(node, Var) && var->varno == (int) relid &&
		   var->varlevelsup == 0 &&
		   (var->varattno == Anum_stream_seq ||
			var->varattno == Anum_stream_published_at);
}

static bool
match_bound(PlannerInfo *root, RelOptInfo *rel, const RestrictInfo *condition,
			Bound *bound)
{
	const OpExpr *op = (const OpExpr *) condition->clause;
	bool commuted;
	const Var *column;

	if (!IsA(op, OpExpr) || list_length(op->args) != 2 ||
		condition->pseudoconstant)
		return false;
	commuted = !is_ordered_column(linitial(op->args), rel->relid);
	column = list_nth(op->args, commuted);
	bound->value = list_nth(op->args, !commuted);
	if (!is_ordered_column((const Node *) column, rel->relid) ||
		contain_volatile_functions((Node *) bound->value) ||
		contain_subplans((Node *) bound->value) ||
		bms_is_member((int) rel->relid,
					  pull_varnos(root, (Node *) bound->value)))
		return false;

	bound->column = column->varattno;
	bound->strategy = get_op_opfamily_strategy(
		op->opno, lookup_type_cache(column->vartype, TYPECACHE_BTREE_OPFAMILY)
					  ->btree_opf);
	if (bound->strategy != InvalidStrategy && commuted)
		bound->strategy = BTMaxStrategyNumber + 1 - bound->strategy;
	return bound->strategy != InvalidStrategy;
}

static int64
bound_value(Datum value, Oid type)
{
	int overflow;

	switch (type)
	{
		case INT2OID:
			return DatumGetInt16(value);
		case INT4OID:
			return DatumGetInt32(value);
		case DATEOID:
			return date2timestamptz_opt_overflow(DatumGetDateADT(value),
												 &overflow);
		case TIMESTAMPOID:
			return timestamp2timestamptz_opt_overflow(DatumGetTimestamp(value),
													  &overflow);
		default:
			return DatumGetInt64(value);
	}
}

/* The plan's private list is the direction, then each column and strategy. */
static ScanBounds
evaluate_bounds(StreamScanState *state)
{
	CustomScan *plan = (CustomScan *) state->node.ss.ps.plan;
	ScanBounds bounds = WHOLE_STREAM;

	for (int i = 0; i < list_length(state->values); i++)
	{
		bool by_seq =
			list_nth_int(plan->custom_private, 1 + 2 * i) == Anum_stream_seq;
		int strategy = list_nth_int(plan->custom_private, 2 + 2 * i);
		int64 *first = by_seq ? &bounds.first_seq : &bounds.first_time;
		int64 *last = by_seq ? &bounds.last_seq : &bounds.last_time;
		bool isnull;
		Datum datum = ExecEvalExprSwitchContext(
			list_nth(state->values, i), state->node.ss.ps.ps_ExprContext,
			&isnull);
		int64 value =
			isnull
				? 0
				: bound_value(datum, exprType(list_nth(plan->custom_exprs, i)));

		if (isnull)
			bounds.last_seq = 0;
		if (strategy >= BTEqualStrategyNumber)
			*first = Max(*first, value);
		if (strategy <= BTEqualStrategyNumber)
			*last = Min(*last, value);
	}
	return bounds;
}

static TupleTableSlot *
next_row(ScanState *node)
{
	StreamScanState *state = (StreamScanState *) node;

	if (!state->positioned)
		scan_restart(&state->scan, evaluate_bounds(state));
	state->positioned = true;
	scan_next(&state->scan, node->ss_ScanTupleSlot);
	return node->ss_ScanTupleSlot;
}

/* Opens the stream now, since parallel mode may begin before the first row. */
static void
begin_scan(CustomScanState *node, EState *estate, int flags)
{
	StreamScanState *state = (StreamScanState *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;

	state->values = ExecInitExprList(plan->custom_exprs, &node->ss.ps);
	state->opened = !(flags & EXEC_FLAG_EXPLAIN_ONLY);
	if (state->opened)
		scan_begin(&state->scan, node->ss.ss_currentRelation,
				   estate->es_snapshot, linitial_int(plan->custom_private));
}

static TupleTableSlot *
run_scan(CustomScanState *node)
{
	return ExecScan(&node->ss, next_row, scan_recheck_nothing);
}

static void
rescan(CustomScanState *node)
{
	((StreamScanState *) node)->positioned = false;
	ExecScanReScan(&node->ss);
}

static void
end_scan(CustomScanState *node)
{
	if (((StreamScanState *) node)->opened)
		scan_end(&((StreamScanState *) node)->scan);
}

static const CustomExecMethods exec_methods = {.CustomName = SCAN_NAME,
											   .BeginCustomScan = begin_scan,
											   .ExecCustomScan = run_scan,
											   .EndCustomScan = end_scan,
											   .ReScanCustomScan = rescan};

static Node *
create_state(CustomScan *plan)
{
	StreamScanState *state =
		(StreamScanState *) newNode(sizeof(StreamScanState), T_CustomScanState);

	state->node.methods = &exec_methods;
	return (Node *) state;
}

static const CustomScanMethods scan_methods = {
	.CustomName = SCAN_NAME, .CreateCustomScanState = create_state};

static Plan *
create_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *targets,
			List *conditions, List *children)
{
	CustomScan *plan = makeNode(CustomScan);
	ListCell *cell;

	plan->scan.plan.targetlist = targets;
	plan->scan.plan.qual = extract_actual_clauses(conditions, false);
	plan->scan.scanrelid = rel->relid;
	plan->flags = path->flags;
	plan->methods = &scan_methods;
	plan->custom_private = list_copy(path->custom_private);
	foreach(cell, conditions)
	{
		Bound bound;

		if (!match_bound(root, rel, lfirst(cell), &bound))
			continue;
		plan->custom_exprs =
			lappend(plan->custom_exprs, copyObject(bound.value));
		plan->custom_private = lappend_int(
			lappend_int(plan->custom_private, bound.column), bound.strategy);
	}
	return &plan->scan.plan;
}

static const CustomPathMethods path_methods = {.CustomName = SCAN_NAME,
											   .PlanCustomPath = create_plan};

/* The order of one column, if the query has a use for it. */
static List *
column_order(PlannerInfo *root, RelOptInfo *rel, AttrNumber column,
			 bool backward)
{
	Oid type = column == Anum_stream_seq ? INT8OID : TIMESTAMPTZOID;
	TypeCacheEntry *operators =
		lookup_type_cache(type, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);

	return compat_expression_pathkeys(
		root,
		(Expr *) makeVar((int) rel->relid, column, type, -1, InvalidOid, 0),
		backward ? operators->gt_opr : operators->lt_opr, rel->relids);
}

static void
add_scan_path(PlannerInfo *root, RelOptInfo *rel, Relids outer, List *order,
			  bool backward)
{
	CustomPath *custom = makeNode(CustomPath);
	Path *path = &custom->path;
	List *bounds = NIL;
	double rows_read;
	ListCell *cell;

	path->pathtype = T_CustomScan;
	path->parent = rel;
	path->pathtarget = rel->reltarget;
	path->param_info = get_baserel_parampathinfo(
		root, rel, bms_union(outer, rel->lateral_relids));
	path->pathkeys = truncate_useless_pathkeys(root, rel, order);
	path->rows = path->param_info ? path->param_info->ppi_rows : rel->rows;

	foreach(cell, list_concat_copy(
					  rel->baserestrictinfo,
					  path->param_info ? path->param_info->ppi_clauses : NIL))
	{
		Bound bound;

		if (match_bound(root, rel, lfirst(cell), &bound))
			bounds = lappend(bounds, lfirst(cell));
		else
			continue;
		/* There are no statistics to say that seq is unique. */
		if (bound.column == Anum_stream_seq &&
			bound.strategy == BTEqualStrategyNumber)
			path->rows = 1;
	}
	rows_read = path->rows <= 1 && bounds != NIL
					? 1
					: rel->tuples * clauselist_selectivity(root, bounds,
														   (int) rel->relid,
														   JOIN_INNER, NULL);
	path->startup_cost =
		rel->baserestrictcost.startup +
		(bounds != NIL || backward ? SEEK_COST * cpu_tuple_cost : 0);
	path->total_cost = path->startup_cost +
					   rows_read * (cpu_tuple_cost * (backward ? 1.5 : 1) +
									rel->baserestrictcost.per_tuple);

	custom->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	custom->custom_private = list_make1_int(backward);
	custom->methods = &path_methods;
	add_path(rel, path);
}

static bool
is_ordered_member(PlannerInfo *root, RelOptInfo *rel, EquivalenceClass *class,
				  EquivalenceMember *member, void *arg)
{
	return is_ordered_column((Node *) member->em_expr, rel->relid);
}

/* Let a nested loop seek once for each outer row. */
static void
add_join_paths(PlannerInfo *root, RelOptInfo *rel)
{
	List *conditions = generate_implied_equalities_for_column(
		root, rel, is_ordered_member, NULL, rel->lateral_referencers);
	ListCell *cell;

	foreach(cell, list_concat(conditions, rel->joininfo))
	{
		RestrictInfo *condition = lfirst(cell);
		Bound bound;

		if (join_clause_is_movable_to(condition, rel) &&
			match_bound(root, rel, condition, &bound))
			add_scan_path(root, rel,
						  bms_difference(condition->clause_relids, rel->relids),
						  NIL, false);
	}
}

static void
check_query(PlannerInfo *root, Index index, const RangeTblEntry *entry)
{
	const PlanRowMark *mark = get_plan_rowmark(root->rowMarks, index);

	if ((int) index == root->parse->resultRelation)
		tableam_refuse(get_rel_name(entry->relid), "UPDATE, DELETE or MERGE",
					   CHANGE_HINT);
	if (mark != NULL && RowMarkRequiresRowShareLock(mark->markType))
		tableam_refuse(get_rel_name(entry->relid), "row locks", LOCK_HINT);
	if (entry->tablesample != NULL)
		tableam_refuse(get_rel_name(entry->relid), "TABLESAMPLE",
					   "Filter on seq instead.");
}

static void
set_pathlist(PlannerInfo *root, RelOptInfo *rel, Index index,
			 RangeTblEntry *entry)
{
	if (next_pathlist)
		next_pathlist(root, rel, index, entry);
	if (entry->rtekind == RTE_FUNCTION)
		read_scan_consider(root, rel, entry);
	if (entry->rtekind != RTE_RELATION || entry->relid < FirstNormalObjectId ||
		!relid_is_stream(entry->relid))
		return;
	check_query(root, index, entry);
	if (IS_DUMMY_REL(rel))
		return;

	rel->consider_parallel = false;
	rel->pathlist = rel->partial_pathlist = NIL;
	for (int backward = false; backward <= true; backward++)
	{
		List *by_seq = column_order(root, rel, Anum_stream_seq, backward);

		add_scan_path(root, rel, NULL, by_seq, backward);
		add_scan_path(
			root, rel, NULL,
			list_concat(
				column_order(root, rel, Anum_stream_published_at, backward),
				by_seq),
			backward);
	}
	add_join_paths(root, rel);
}

static void
executor_start(QueryDesc *query, int flags)
{
	visibility_note_snapshot();
	(next_executor_start ? next_executor_start : standard_ExecutorStart)(query,
																		 flags);
}

void
plan_install_hooks(void)
{
	RegisterCustomScanMethods(&scan_methods);
	read_scan_register();
	next_pathlist = set_rel_pathlist_hook;
	set_rel_pathlist_hook = set_pathlist;
	next_executor_start = ExecutorStart_hook;
	ExecutorStart_hook = executor_start;
}
