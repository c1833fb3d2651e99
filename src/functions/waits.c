/*
 * waits.c
 *	  The SQL functions that wait.
 *
 * A statement's snapshot holds back vacuum, and on a standby it can stop the
 * very replay that the waiter needs.  So a statement that is nothing but the
 * wait, or a read that waits, gives its snapshot up meanwhile, and takes a new
 * one at the end.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_type.h"
#include "functions/waits.h"
#include "tcop/pquery.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "value/args.h"
#include "value/headers.h"
#include "value/label.h"

#define DEFAULT_WAIT_SECONDS 10

PG_FUNCTION_INFO_V1(sr_wait);
PG_FUNCTION_INFO_V1(sr_wait_for);
PG_FUNCTION_INFO_V1(sr_wait_for_consumers);
PG_FUNCTION_INFO_V1(sr_wait_for_streams);
PG_FUNCTION_INFO_V1(sr_client_wait);
PG_FUNCTION_INFO_V1(sr_wait_any);
PG_FUNCTION_INFO_V1(sr_wait_ready);

/* The running SELECT, if it has no subquery and its snapshot is in use. */
static QueryDesc *
simple_query(void)
{
	QueryDesc *query = ActivePortal ? ActivePortal->queryDesc : NULL;

	if (query == NULL || query->operation != CMD_SELECT ||
		query->plannedstmt->subplans != NIL ||
		query->snapshot != GetActiveSnapshot() || IsolationUsesXactSnapshot() ||
		CurrentResourceOwner != ActivePortal->resowner)
		return NULL;
	return query;
}

/* Does the plan do nothing after this call but return it? */
static bool
returns_only(const Plan *plan, const Node *call)
{
	return IsA(plan, Result) && plan->lefttree == NULL &&
		   list_length(plan->targetlist) == 1 &&
		   (Node *) linitial_node(TargetEntry, plan->targetlist)->expr == call;
}

/* Is the caller, a function call or a scan, the plan's one source of rows? */
static bool
reads_only(const Plan *plan, const Node *caller)
{
	const List *functions;

	/* A Result's filter may have read tables before the call. */
	while (plan->lefttree != NULL && plan->righttree == NULL &&
		   !(IsA(plan, Result) &&
			 ((const Result *) plan)->resconstantqual != NULL))
		plan = plan->lefttree;
	if (!IsA(plan, FunctionScan))
		return (const Node *) plan == caller;
	functions = ((const FunctionScan *) plan)->functions;
	return list_length(functions) == 1 &&
		   linitial_node(RangeTblFunction, functions)->funcexpr == caller;
}

static bool
wait_without_snapshot(QueryDesc *query, Watch *watches, int count, int64 usecs)
{
	bool ready;

	PopActiveSnapshot();
	UnregisterSnapshot(query->estate->es_snapshot);
	UnregisterSnapshot(query->snapshot);
	query->snapshot = query->estate->es_snapshot = InvalidSnapshot;

	ready = wait_for_any(watches, count, usecs);

	query->snapshot = RegisterSnapshot(GetTransactionSnapshot());
	query->estate->es_snapshot = RegisterSnapshot(query->snapshot);
	PushActiveSnapshot(query->snapshot);
	return ready;
}

static bool
wait_as_asked(FunctionCallInfo fcinfo, Watch *watches, int count)
{
	int64 usecs =
		arg_usecs(fcinfo, 2, "timeout_seconds", 0, DEFAULT_WAIT_SECONDS);
	QueryDesc *query = simple_query();

	if (query != NULL &&
		returns_only(query->plannedstmt->planTree, fcinfo->flinfo->fn_expr))
		return wait_without_snapshot(query, watches, count, usecs);
	return wait_for_any(watches, count, usecs);
}

/* Is the active snapshot the only one on the stack? */
static bool
is_outermost(QueryDesc *query)
{
	bool outermost;

	PopActiveSnapshot();
	outermost = !ActiveSnapshotSet();
	PushActiveSnapshot(query->snapshot);
	return outermost;
}

/*
 * Wait until a read has something to return.  Only a client's own SELECT of
 * nothing but this read can then take a new snapshot.  Returns false if any
 * other query had to sleep, since its snapshot cannot see what has arrived.
 */
bool
wait_before_read(Watch *watch, int64 usecs, const Node *caller)
{
	QueryDesc *query = simple_query();

	if (query != NULL && reads_only(query->plannedstmt->planTree, caller) &&
		is_outermost(query))
		wait_without_snapshot(query, watch, 1, usecs);
	else
	{
		wait_for_any(watch, 1, usecs);
		return watch->looks == 1;
	}
	return true;
}

/*
 * With a filter, a gap ends the wait too.  It may have held a wanted event, and
 * no later one may come to bring it to light.
 */
static void
set_filter(FunctionCallInfo fcinfo, Watch *watches, int count)
{
	Filter *filter =
		headers_filter_from_arguments(watches[0].stream, fcinfo, 3);

	for (int i = 0; i < count; i++)
	{
		watches[i].filter = filter;
		watches[i].gap_is_news =
			filter != NULL && watches[i].start.kind != START_OLDEST;
	}
}

Datum
sr_wait(PG_FUNCTION_ARGS)
{
	Watch watch = {.stream = arg_text(fcinfo, 0, "stream"),
				   .start = PG_ARGISNULL(1) ? (ReadStart){START_OLDEST, 0}
											: (ReadStart){START_AFTER_SEQ,
														  PG_GETARG_INT64(1)}};

	set_filter(fcinfo, &watch, 1);
	PG_RETURN_BOOL(wait_as_asked(fcinfo, &watch, 1));
}

Datum
sr_wait_for(PG_FUNCTION_ARGS)
{
	Watch watch = {.stream = arg_text(fcinfo, 0, "stream"),
				   .consumer = arg_text(fcinfo, 1, "consumer")};

	if (PG_NARGS() > 3 && !PG_ARGISNULL(3))
		watch.lease = PG_GETARG_INT64(3);
	PG_RETURN_BOOL(wait_as_asked(fcinfo, &watch, 1));
}

/* The strings of a text[] argument. */
static List *
read_names(FunctionCallInfo fcinfo, int arg, const char *name)
{
	arg_require(fcinfo, arg, name);
	return label_names(NULL, (Value){PG_GETARG_DATUM(arg), TEXTARRAYOID}, name);
}

/* A watch for each consumer, of the stream at its place in the other list. */
static Watch *
watch_pairs(List *streams, List *consumers)
{
	int count = list_length(consumers);
	Watch *watches = palloc(count * sizeof(Watch));

	if (list_length(streams) != count)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("streams and consumers differ in length"),
						errhint("Give one stream for each consumer.")));
	for (int i = 0; i < count; i++)
		watches[i] = (Watch){.stream = list_nth(streams, i),
							 .consumer = list_nth(consumers, i)};
	return watches;
}

static bool
wait_for_pairs(FunctionCallInfo fcinfo, List *streams, List *consumers)
{
	return wait_as_asked(fcinfo, watch_pairs(streams, consumers),
						 list_length(consumers));
}

Datum
sr_wait_for_consumers(PG_FUNCTION_ARGS)
{
	char *stream = arg_text(fcinfo, 0, "stream");
	List *consumers = read_names(fcinfo, 1, "consumers");
	List *streams = NIL;

	while (list_length(streams) < list_length(consumers))
		streams = lappend(streams, stream);
	PG_RETURN_BOOL(wait_for_pairs(fcinfo, streams, consumers));
}

Datum
sr_wait_for_streams(PG_FUNCTION_ARGS)
{
	List *streams = read_names(fcinfo, 0, "streams");

	PG_RETURN_BOOL(
		wait_for_pairs(fcinfo, streams, read_names(fcinfo, 1, "consumers")));
}

/* Each consumer has a lease, or 0.  Returns a digit for each: 1 if ready. */
Datum
sr_client_wait(PG_FUNCTION_ARGS)
{
	List *consumers = read_names(fcinfo, 1, "consumers");
	Watch *watches = watch_pairs(read_names(fcinfo, 0, "streams"), consumers);
	List *leases = read_names(fcinfo, 3, "leases");
	int count = list_length(consumers);
	char *ready = palloc(count);

	for (int i = 0; i < Min(count, list_length(leases)); i++)
		watches[i].lease = pg_strtoint64(list_nth(leases, i));
	wait_as_asked(fcinfo, watches, count);
	for (int i = 0; i < count; i++)
		ready[i] = watches[i].ready ? '1' : '0';
	PG_RETURN_TEXT_P(cstring_to_text_with_len(ready, count));
}

static Watch *
read_watches(FunctionCallInfo fcinfo, int *count)
{
	Values names;
	Values positions = {0};
	Watch *watches;

	arg_require(fcinfo, 0, "streams");
	deconstruct_array(PG_GETARG_ARRAYTYPE_P(0), TEXTOID, -1, false,
					  TYPALIGN_INT, &names.datums, &names.nulls, &names.count);
	if (!PG_ARGISNULL(1))
		deconstruct_array(PG_GETARG_ARRAYTYPE_P(1), INT8OID, sizeof(int64),
						  FLOAT8PASSBYVAL, TYPALIGN_DOUBLE, &positions.datums,
						  &positions.nulls, &positions.count);
	if (names.count == 0 || memchr(names.nulls, true, names.count) != NULL)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("streams must not be empty or contain null"),
						errhint("Name each stream to wait for.")));
	if (!PG_ARGISNULL(1) && positions.count != names.count)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("cannot wait for %d streams at %d positions",
							   names.count, positions.count),
						errhint("Give one position for each stream.")));

	watches = palloc(names.count * sizeof(Watch));
	for (int i = 0; i < names.count; i++)
		watches[i] = (Watch){
			.stream = TextDatumGetCString(names.datums[i]),
			.start = positions.count == 0 || positions.nulls[i]
						 ? (ReadStart){START_OLDEST, 0}
						 : (ReadStart){START_AFTER_SEQ,
									   DatumGetInt64(positions.datums[i])}};
	set_filter(fcinfo, watches, names.count);
	*count = names.count;
	return watches;
}

Datum
sr_wait_any(PG_FUNCTION_ARGS)
{
	int count;
	Watch *watches = read_watches(fcinfo, &count);

	PG_RETURN_BOOL(wait_as_asked(fcinfo, watches, count));
}

Datum
sr_wait_ready(PG_FUNCTION_ARGS)
{
	ArrayBuildState *ready =
		initArrayResult(TEXTOID, CurrentMemoryContext, false);
	int count;
	Watch *watches = read_watches(fcinfo, &count);

	wait_as_asked(fcinfo, watches, count);
	for (int i = 0; i < count; i++)
		if (watches[i].ready)
			accumArrayResult(ready, CStringGetTextDatum(watches[i].stream),
							 false, TEXTOID, CurrentMemoryContext);
	return makeArrayResult(ready, CurrentMemoryContext);
}
