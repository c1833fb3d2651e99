/*
 * early_stop.c
 *	  Keeping a query that stops early from acknowledging what it left unread.
 *
 * The server has a function produce all its rows before the query sees the
 * first, and never says how many were wanted.  So consume with auto_ack looks
 * at the plan above it.  Where a LIMIT counts the events themselves, it reads
 * no more than that.  Under any other LIMIT that could cut rows off, it fails.
 * Under a cursor, the statement owes the rest of its rows, and fails if it ends
 * before they are out.
 *
 * A WHERE or a join drops rows on purpose, and is no concern of this file.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/xact.h"
#include "catalog/pg_operator.h"
#include "executor/executor.h"
#include "functions/early_stop.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "stream/settings.h"
#include "tcop/pquery.h"
#include "utils/memutils.h"

#define NO_LIMIT PG_INT64_MAX

/* How a plan node passes the function's rows on, from worst to best. */
typedef enum FlowKind
{
	FLOW_ABSENT,   /* the function is not below it */
	FLOW_CUT,	   /* some may never be read */
	FLOW_MIXED,	   /* as any number of rows */
	FLOW_THINNED,  /* as that many rows or fewer, in any order */
	FLOW_DIRECT,   /* one for one */
	FLOW_ABSORBED, /* it reads them all before it returns any row */
} FlowKind;

typedef struct RowFlow
{
	FlowKind kind;
	int64 limit;		/* all get through if there are no more than this */
	int64 direct_limit; /* the same, of the limits met while it was direct */
	const PlanState *source;
} RowFlow;

/* A visit to the children of a node. */
typedef struct FlowWalk
{
	const ExprContext *caller;
	PlanState *parent;
	RowFlow best;
} FlowWalk;

/* Acknowledged events whose rows a query has yet to return. */
typedef struct Debt
{
	QueryDesc *query; /* NULL once that has failed */
	SubTransactionId subtransaction;
	int64 rows; /* this many more are enough; NO_LIMIT if only the end is */
	char consumer[NAMEDATALEN];
} Debt;

static QueryRun *running;
static List *debts; /* in TopTransactionContext */

static RowFlow flow_of(PlanState *node, const ExprContext *caller);

/* The subquery that a node runs as that child, or NULL. */
static const SubPlan *
subquery_of(const PlanState *node, const PlanState *child)
{
	ListCell *cell;

	foreach(cell, list_concat_copy(node->initPlan, node->subPlan))
		if (lfirst_node(SubPlanState, cell)->planstate == child)
			return lfirst_node(SubPlanState, cell)->subplan;
	return NULL;
}

/*
 * A walker.  A CTE may have several readers, and one that takes all is enough.
 */
static bool
visit_child(PlanState *child, void *arg)
{
	FlowWalk *walk = arg;
	const SubPlan *subquery = subquery_of(walk->parent, child);
	RowFlow flow = flow_of(child, walk->caller);

	if (subquery != NULL && subquery->subLinkType == CTE_SUBLINK)
		flow.kind = IsA(child, ModifyTableState) ? flow.kind : FLOW_ABSENT;
	else if (subquery != NULL && flow.kind > FLOW_CUT &&
			 flow.kind != FLOW_ABSORBED)
		flow.kind =
			subquery->subLinkType == EXISTS_SUBLINK ? FLOW_CUT : FLOW_ABSORBED;
	if (flow.kind > walk->best.kind)
		walk->best = flow;
	return false;
}

/* What is left of a flow when only its first rows are taken. */
static RowFlow
limited(RowFlow flow, int64 count)
{
	if (flow.kind == FLOW_MIXED)
		flow.kind = FLOW_CUT;
	if (flow.kind == FLOW_THINNED || flow.kind == FLOW_DIRECT)
		flow.limit = Min(flow.limit, count);
	if (flow.kind == FLOW_DIRECT)
		flow.direct_limit = Min(flow.direct_limit, count);
	return flow;
}

/* Does a sort begin with the order in which a function returns its events? */
static bool
keeps_order(const Sort *sort)
{
	const Plan *input = outerPlan(sort);
	const Var *key =
		(const Var *) get_tle_by_resno(input->targetlist, sort->sortColIdx[0])
			->expr;

	return IsA(input, FunctionScan) && IsA(key, Var) &&
		   key->varattno == Anum_stream_seq &&
		   sort->sortOperators[0] == Int8LessOperator;
}

/* The best that a node can do with rows that come to it one for one. */
static FlowKind
kind_of_node(const PlanState *node)
{
	switch (nodeTag(node))
	{
		case T_LimitState:
			if (((const LimitState *) node)->lstate == LIMIT_INITIAL ||
				((const LimitState *) node)->offset > 0)
				return FLOW_MIXED;
			return FLOW_DIRECT;
		case T_FunctionScanState:
		case T_ResultState:
		case T_SubqueryScanState:
		case T_CteScanState:
		case T_MaterialState:
			return node->plan->qual != NIL ? FLOW_THINNED : FLOW_DIRECT;
		case T_AggState:
			if (((const Agg *) node->plan)->groupingSets != NIL)
				return FLOW_MIXED;
			return FLOW_THINNED;
		case T_SortState:
			return keeps_order((const Sort *) node->plan) ? FLOW_DIRECT
														  : FLOW_THINNED;
		case T_IncrementalSortState:
		case T_UniqueState:
		case T_GroupState:
		case T_WindowAggState:
			return FLOW_THINNED;
		default:
			return FLOW_MIXED;
	}
}

/* Does the node read all of its input, whatever is asked of it? */
static bool
absorbs(const PlanState *node)
{
	return IsA(node, ModifyTableState) ||
		   (IsA(node, AggState) &&
			((const Agg *) node->plan)->aggstrategy == AGG_PLAIN);
}

/* The flow out of the node that calls the function. */
static RowFlow
flow_from_source(const PlanState *node)
{
	RowFlow flow = {kind_of_node(node), NO_LIMIT, NO_LIMIT, node};
	const PlanState *input = outerPlanState(node);

	/* In the select list of a query with no FROM, it is called only once. */
	if (IsA(node, ProjectSetState) && IsA(input, ResultState) &&
		outerPlanState(input) == NULL)
		flow.kind = FLOW_DIRECT;
	return flow;
}

/* How a node passes on the rows of the function that runs in that context. */
static RowFlow
flow_of(PlanState *node, const ExprContext *caller)
{
	FlowWalk walk = {caller, node, {FLOW_ABSENT, NO_LIMIT, NO_LIMIT}};
	RowFlow *flow = &walk.best;

	if (node->ps_ExprContext == caller)
		return flow_from_source(node);
	if (IsA(node, CteScanState))
		*flow = flow_of(((CteScanState *) node)->cteplanstate, caller);
	planstate_tree_walker(node, visit_child, &walk);
	if (flow->kind <= FLOW_CUT || flow->kind == FLOW_ABSORBED)
		return *flow;

	flow->kind =
		absorbs(node) ? FLOW_ABSORBED : Min(flow->kind, kind_of_node(node));
	if (IsA(node, LimitState) && ((Limit *) node->plan)->limitCount != NULL &&
		!((LimitState *) node)->noCount)
		return limited(*flow, ((LimitState *) node)->count);
	return *flow;
}

/* Is the query that of the portal being run, so that it may be run again? */
static bool
is_portals(const QueryDesc *query)
{
	return ActivePortal != NULL && ActivePortal->queryDesc == query;
}

/* Are the query's rows being put away for a cursor that outlives the commit? */
static bool
is_being_held(const QueryDesc *query)
{
	return is_portals(query) && ActivePortal->holdStore != NULL;
}

/* How a run passes on the rows of the function that runs in that context. */
static RowFlow
flow_of_run(const QueryRun *run, const ExprContext *caller)
{
	RowFlow flow = flow_of(run->query->planstate, caller);

	/* SELECT INTO asks once, for its first row. */
	if (run->count > 0 && run->query->dest->mydest == DestSPI &&
		!is_portals(run->query))
		return limited(flow, (int64) run->count);
	return flow;
}

/* How the running query passes on the rows of this call. */
static RowFlow
flow_of_call(FunctionCallInfo fcinfo)
{
	const ReturnSetInfo *info = (const ReturnSetInfo *) fcinfo->resultinfo;

	/* Outside ExecutorRun, a query only finishes its writes. */
	if (running == NULL || info == NULL ||
		info->econtext->ecxt_estate != running->query->estate)
		return (RowFlow){FLOW_ABSENT, NO_LIMIT, NO_LIMIT};
	return flow_of_run(running, info->econtext);
}

/* How many events a LIMIT directly above the call takes. */
int64
early_stop_limit(FunctionCallInfo fcinfo)
{
	return Max(1, flow_of_call(fcinfo).direct_limit);
}

/*
 * The same for a claim, since ack_lease acknowledges all of a lease.  A query
 * that takes only the lease's own columns is not after the events.
 */
int64
early_stop_claim_limit(FunctionCallInfo fcinfo, int lease_columns)
{
	RowFlow flow = flow_of_call(fcinfo);
	Bitmapset *columns = NULL;

	if (flow.direct_limit == NO_LIMIT || !IsA(flow.source, FunctionScanState))
		return NO_LIMIT;
	pull_varattnos((Node *) flow.source->plan->targetlist,
				   ((const Scan *) flow.source->plan)->scanrelid, &columns);
	for (int column = 1; column <= lease_columns; column++)
		columns = bms_del_member(columns,
								 column - FirstLowInvalidHeapAttributeNumber);
	return bms_is_empty(columns) ? NO_LIMIT : Max(1, flow.direct_limit);
}

/* Fail the statement, and with it the acknowledgement. */
static void
report_early_stop(const char *consumer)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg(
			 "query stops before it has returned all the events that auto_ack acknowledges for consumer \"%s\"",
			 consumer),
		 errhint(
			 "Limit the call with max_events and fetch every row, or leave auto_ack out and call stream_ring.ack.")));
}

/* A query's memory is freed; a debt that it leaves can no longer be paid. */
static void
forget_query(void *query)
{
	ListCell *cell;

	foreach(cell, debts)
		if (((Debt *) lfirst(cell))->query == query)
			((Debt *) lfirst(cell))->query = NULL;
}

/* Have a query owe that many rows. */
static void
add_debt(QueryDesc *query, const char *consumer, int64 rows)
{
	MemoryContext query_context = query->estate->es_query_cxt;
	MemoryContextCallback *callback =
		MemoryContextAlloc(query_context, sizeof(MemoryContextCallback));
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);
	Debt *debt = palloc(sizeof(Debt));

	*callback = (MemoryContextCallback){forget_query, query};
	MemoryContextRegisterResetCallback(query_context, callback);
	*debt = (Debt){query, GetCurrentSubTransactionId(), rows};
	strlcpy(debt->consumer, consumer, sizeof(debt->consumer));
	debts = lappend(debts, debt);
	MemoryContextSwitchTo(old);
}

/* Does a FunctionScan's function come from a user or an extension? */
static bool
is_user_defined(const RangeTblFunction *function)
{
	return IsA(function->funcexpr, FuncExpr) &&
		   ((const FuncExpr *) function->funcexpr)->funcid >=
			   FirstUnpinnedObjectId;
}

/* A walker: lists the nodes that may be calling a set-returning wrapper. */
static bool
list_callers(PlanState *node, void *callers)
{
	bool calls = IsA(node, ProjectSetState);
	ListCell *cell;

	if (IsA(node, FunctionScanState))
		foreach(cell, ((FunctionScan *) node->plan)->functions)
			calls |= is_user_defined(lfirst(cell));
	if (calls)
		*(List **) callers = lappend(*(List **) callers, node);
	return planstate_tree_walker(node, list_callers, callers);
}

/* Do the run's rows become those of a function that an outer query reads? */
static bool
is_wrapped(const QueryRun *run)
{
	CommandDest dest = run->query->dest->mydest;

	return run->outer != NULL && run->count == 0 && !is_portals(run->query) &&
		   (dest == DestTuplestore || dest == DestSQLFunction);
}

/*
 * Make sure that a run returns rows for all of these events.  If it is the body
 * of a function, so must the query that calls that.  Nothing says which of its
 * nodes does, so all are held to it.
 */
static void
require_rows(QueryRun *run, RowFlow flow, const char *consumer, int64 events)
{
	List *callers = NIL;
	ListCell *cell;

	if (flow.kind == FLOW_CUT || events > flow.limit)
		report_early_stop(consumer);
	if (flow.kind == FLOW_ABSENT || flow.kind == FLOW_ABSORBED)
		return;
	if (run->count > 0 || is_being_held(run->query))
		add_debt(run->query, consumer,
				 flow.kind == FLOW_MIXED ? NO_LIMIT : events);
	if (!is_wrapped(run))
		return;

	run = run->outer;
	run->relayed += events;
	list_callers(run->query->planstate, &callers);
	foreach(cell, callers)
		require_rows(
			run, flow_of_run(run, ((PlanState *) lfirst(cell))->ps_ExprContext),
			consumer, run->relayed);
}

/* This call has acknowledged its events, so they must all reach the caller. */
void
early_stop_acknowledged(FunctionCallInfo fcinfo, const char *consumer,
						int64 events)
{
	if (events > 0)
		require_rows(running, flow_of_call(fcinfo), consumer, events);
}

/*
 * A PL/pgSQL FOR loop, which pins its portal, fetches many rows at a time and
 * may leave in the middle of them.  It is known to have used them all only when
 * it comes back for more, which it does even after the last.
 */
static bool
has_fetched_ahead(const QueryDesc *query)
{
	return is_portals(query) && ActivePortal->portalPinned &&
		   query->estate->es_processed > 1;
}

/* Count the rows that a run has returned against its query's debts. */
void
early_stop_count_rows(const QueryRun *run, ScanDirection direction)
{
	QueryDesc *query = run->query;
	uint64 count = run->count;
	uint64 rows = query->estate->es_processed;
	ListCell *cell;

	if (debts == NIL || is_being_held(query))
		return;
	foreach(cell, debts)
	{
		Debt *debt = lfirst(cell);

		if (debt->query != query)
			continue;
		if (ScanDirectionIsForward(direction) && (count == 0 || rows < count))
			debt->rows = 0;
		else if (debt->rows != NO_LIMIT)
			debt->rows -= direction * (int64) rows;
		if (debt->rows <= 0 && !has_fetched_ahead(query))
			debts = foreach_delete_current(debts, cell);
	}
}

/*
 * Let the functions that a query calls find its plan, until early_stop_leave.
 */
void
early_stop_enter(QueryRun *run, QueryDesc *query, uint64 count)
{
	*run = (QueryRun){query, count, running};
	running = run;
}

void
early_stop_leave(const QueryRun *run)
{
	running = run->outer;
}

/* Fail a query that ends with rows unread. */
void
early_stop_check_query(const QueryDesc *query)
{
	ListCell *cell;

	foreach(cell, debts)
		if (((Debt *) lfirst(cell))->query == query)
			report_early_stop(((Debt *) lfirst(cell))->consumer);
}

/*
 * The error that a query ended with may have been caught, but its ack stands.
 */
void
early_stop_pre_commit(void)
{
	if (debts != NIL)
		report_early_stop(((Debt *) linitial(debts))->consumer);
}

/* An acknowledgement that is rolled back leaves nothing owing. */
void
early_stop_roll_back(SubTransactionId id)
{
	ListCell *cell;

	foreach(cell, debts)
		if (((Debt *) lfirst(cell))->subtransaction >= id)
			debts = foreach_delete_current(debts, cell);
}

void
early_stop_end_transaction(void)
{
	debts = NIL;
}
