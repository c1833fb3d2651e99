/*
 * planner.c
 *	  Planning queries on a stream's relation.
 *
 * A stream is in order of seq and of published_at, so its one kind of scan does
 * an index's work: comparisons with either column bound it, and it runs forward
 * or backward.  Equality of key becomes a filter.  The comparisons are also
 * kept as conditions, so a bound need only be wide enough.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/open.h"
#include "catalog/pg_operator.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "scan/planner.h"
#include "scan/scan_node.h"
#include "scan/tableam.h"
#include "util/compat.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#define SEEK_COST 1.0

/* A condition "column strategy value". */
typedef struct Bound
{
	AttrNumber column;
	int strategy;
	Expr *value;
} Bound;

/* A driver may send a position as numeric, and then seq is cast to match. */
static const Node *
without_numeric_cast(const Node *node)
{
	const FuncExpr *cast = (const FuncExpr *) node;

	return IsA(node, FuncExpr) && cast->funcid == F_NUMERIC_INT8
			   ? linitial(cast->args)
			   : node;
}

static bool
is_ordered_column(const Node *node, Index relid)
{
	const Var *var = (const Var *) node;

	return IsA(node, Var) && var->varno == (int) relid &&
		   var->varlevelsup == 0 &&
		   (var->varattno == Anum_stream_seq ||
			var->varattno == Anum_stream_published_at);
}

/* Can the value be worked out once, before the scan? */
static bool
is_fixed(PlannerInfo *root, RelOptInfo *rel, Expr *value)
{
	return !contain_volatile_functions((Node *) value) &&
		   !contain_subplans((Node *) value) &&
		   !bms_is_member((int) rel->relid, pull_varnos(root, (Node *) value));
}

static bool
is_key_column(const Node *node, Index relid)
{
	const Var *var = (const Var *) node;

	return IsA(node, Var) && var->varno == (int) relid &&
		   var->varlevelsup == 0 && var->varattno == Anum_stream_key;
}

/* Under a nondeterministic collation, keys with other bytes are equal too. */
static bool
compares_bytes(Oid opno, Oid collation)
{
	return opno == TextEqualOperator && OidIsValid(collation) &&
		   get_collation_isdeterministic(collation);
}

static bool
match_key(PlannerInfo *root, RelOptInfo *rel, const RestrictInfo *condition,
		  Bound *bound)
{
	const OpExpr *op = (const OpExpr *) condition->clause;
	const ScalarArrayOpExpr *any = (const ScalarArrayOpExpr *) op;

	*bound = (Bound){Anum_stream_key,
					 IsA(op, OpExpr) ? BTEqualStrategyNumber : ANY_EQUAL};
	if (IsA(op, OpExpr) && compares_bytes(op->opno, op->inputcollid))
	{
		if (is_key_column(linitial(op->args), rel->relid))
			bound->value = lsecond(op->args);
		else if (is_key_column(lsecond(op->args), rel->relid))
			bound->value = linitial(op->args);
	}
	else if (IsA(any, ScalarArrayOpExpr) && any->useOr &&
			 compares_bytes(any->opno, any->inputcollid) &&
			 is_key_column(linitial(any->args), rel->relid))
		bound->value = lsecond(any->args);
	return bound->value != NULL && !condition->pseudoconstant &&
		   is_fixed(root, rel, bound->value);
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
	commuted = !is_ordered_column(without_numeric_cast(linitial(op->args)),
								  rel->relid);
	column = (const Var *) without_numeric_cast(list_nth(op->args, commuted));
	bound->value = list_nth(op->args, !commuted);
	if (!is_ordered_column((const Node *) column, rel->relid) ||
		!is_fixed(root, rel, bound->value))
		return false;

	bound->column = column->varattno;
	bound->strategy = get_op_opfamily_strategy(
		op->opno, lookup_type_cache(exprType(list_nth(op->args, commuted)),
									TYPECACHE_BTREE_OPFAMILY)
					  ->btree_opf);
	if (bound->strategy != InvalidStrategy && commuted)
		bound->strategy = BTMaxStrategyNumber + 1 - bound->strategy;
	return bound->strategy != InvalidStrategy;
}

/* Does the query use any column that a client could take for a position? */
static bool
uses_positions(RelOptInfo *rel, List *conditions)
{
	static const AttrNumber columns[] = {
		0, Anum_stream_seq, Anum_stream_published_at, Anum_stream_txn};
	Bitmapset *used = NULL;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &used);
	pull_varattnos((Node *) extract_actual_clauses(conditions, false),
				   rel->relid, &used);
	for (int i = 0; i < lengthof(columns); i++)
		if (bms_is_member(columns[i] - FirstLowInvalidHeapAttributeNumber,
						  used))
			return true;
	return false;
}

/* What a query that is no poll may do with the numbers of its events. */
static ScanUse
classify(PlannerInfo *root, RelOptInfo *rel, List *conditions)
{
	const Query *query = root->parse;

	if (!uses_positions(rel, conditions))
		return USE_NO_POSITION;
	if (conditions == NIL && root->parent_root == NULL &&
		list_length(query->rtable) == 1 && query->sortClause == NIL &&
		!query->hasAggs && query->limitCount == NULL)
		return USE_WHOLE;
	return USE_POSITIONS;
}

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
	plan->methods = &scan_node_methods;
	plan->custom_private = list_copy(path->custom_private);
	if (list_nth_int(plan->custom_private, PRIVATE_USE) == USE_POSITIONS)
		lfirst_int(list_nth_cell(plan->custom_private, PRIVATE_USE)) =
			classify(root, rel, conditions);
	foreach(cell, conditions)
	{
		Bound bound;

		if (!match_bound(root, rel, lfirst(cell), &bound) &&
			!match_key(root, rel, lfirst(cell), &bound))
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
			  bool backward, ScanUse use)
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
	custom->custom_private = list_make2_int(backward, use);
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
						  NIL, false, USE_POSITIONS);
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

/*
 * For min(seq), the planner makes up a subquery with ORDER BY seq LIMIT 1.  The
 * name that it gives the column is all that tells it from one that a user
 * wrote.
 */
static bool
stands_for_aggregate(const PlannerInfo *root)
{
	const char *name =
		linitial_node(TargetEntry, root->parse->targetList)->resname;

	return root->parent_root != NULL && root->parent_root->parse->hasAggs &&
		   name != NULL && strcmp(name, "agg_target") == 0;
}

/*
 * Does ORDER BY begin with seq or published_at, ascending?  The planner keeps
 * no order for a column that a condition fixes, and another for NULLS FIRST.
 */
static bool
sorts_forward(const Query *query, Index relid)
{
	SortGroupClause *first;
	Node *column;

	if (query->sortClause == NIL)
		return false;
	first = linitial(query->sortClause);
	column = get_sortgroupclause_expr(first, query->targetList);
	return is_ordered_column(column, relid) &&
		   first->sortop ==
			   lookup_type_cache(exprType(column), TYPECACHE_LT_OPR)->lt_opr;
}

/*
 * Does the query say "seq > position", and ask for its rows in this order? That
 * goes by the query alone, so that no choice of plan decides whether a gap is
 * reported.
 */
static bool
is_poll(PlannerInfo *root, RelOptInfo *rel, List *order)
{
	bool in_order = order != NIL && root->sort_pathkeys != NIL &&
					linitial(root->sort_pathkeys) == linitial(order);
	ListCell *cell;

	if (!(in_order || sorts_forward(root->parse, rel->relid)) ||
		stands_for_aggregate(root))
		return false;
	foreach(cell, rel->baserestrictinfo)
	{
		Bound bound;

		if (match_bound(root, rel, lfirst(cell), &bound) &&
			bound.column == Anum_stream_seq &&
			bound.strategy == BTGreaterStrategyNumber)
			return true;
	}
	return false;
}

/* Replace the paths that the server has made for a stream's relation. */
void
planner_add_stream_paths(PlannerInfo *root, RelOptInfo *rel, Index index,
						 const RangeTblEntry *entry)
{
	check_query(root, index, entry);
	if (IS_DUMMY_REL(rel))
		return;

	rel->consider_parallel = false;
	rel->pathlist = rel->partial_pathlist = NIL;
	for (int backward = false; backward <= true; backward++)
	{
		List *by_seq = column_order(root, rel, Anum_stream_seq, backward);
		List *by_time = list_concat(
			column_order(root, rel, Anum_stream_published_at, backward),
			by_seq);
		ScanUse use = USE_POSITIONS;

		if (!backward &&
			(is_poll(root, rel, by_seq) || is_poll(root, rel, by_time)))
			use = bms_membership(root->all_baserels) == BMS_SINGLETON
					  ? USE_POLL
					  : USE_JOINED_POLL;
		add_scan_path(root, rel, NULL, by_seq, backward, use);
		add_scan_path(root, rel, NULL, by_time, backward, use);

		/* Any other way of scanning could step over a gap. */
		if (use != USE_POSITIONS)
			return;
	}
	add_join_paths(root, rel);
}
