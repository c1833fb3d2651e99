/*
 * scan_node.c
 *	  Running the plan node that scans a stream's relation.
 */
#include "postgres.h"

#include <math.h>

#include "access/xact.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "scan/scan.h"
#include "scan/scan_node.h"
#include "util/compat.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/date.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

typedef struct StreamScanState
{
	CustomScanState node;
	List *values; /* an ExprState per bound */
	bool opened;
	bool positioned;
	MemoryContext filter_context;
	StreamScan scan;
} StreamScanState;

/* Rounding down loses no row, since each is checked against the condition. */
static int64
numeric_bound(Datum value)
{
	double rough =
		DatumGetFloat8(DirectFunctionCall1(numeric_float8_no_overflow, value));

	if (!(fabs(rough) <= (double) MAX_SEQ))
		return rough < 0 ? -MAX_SEQ : MAX_SEQ;
	return DatumGetInt64(DirectFunctionCall1(
		numeric_int8, DirectFunctionCall1(numeric_floor, value)));
}

static int64
bound_value(Datum value, Oid type)
{
	switch (type)
	{
		case INT2OID:
			return DatumGetInt16(value);
		case INT4OID:
			return DatumGetInt32(value);
		case NUMERICOID:
			return numeric_bound(value);
		case DATEOID:
			return compat_date_to_timestamptz(DatumGetDateADT(value));
		case TIMESTAMPOID:
			return compat_timestamp_to_timestamptz(DatumGetTimestamp(value));
		default:
			return DatumGetInt64(value);
	}
}

/* The keys that a text, or an array of them, allows. */
static Filter *
key_filter(Datum value, bool is_array)
{
	Datum *texts = &value;
	bool *nulls = &(bool){false};
	int count = 1;
	FilterKey *keys;
	int key_count = 0;

	if (is_array)
		deconstruct_array(DatumGetArrayTypePCopy(value), TEXTOID, -1, false,
						  TYPALIGN_INT, &texts, &nulls, &count);
	keys = palloc((count + 1) * sizeof(FilterKey));
	for (int i = 0; i < count; i++)
		if (!nulls[i])
		{
			char *key = TextDatumGetCString(texts[i]);

			keys[key_count++] =
				(FilterKey){.bytes = (uint32) strlen(key), .text = key};
		}
	return filter_create(keys, key_count, NULL);
}

static void
narrow(ScanBounds *bounds, AttrNumber column, int strategy, int64 value)
{
	int64 *first =
		column == Anum_stream_seq ? &bounds->first_seq : &bounds->first_time;
	int64 *last =
		column == Anum_stream_seq ? &bounds->last_seq : &bounds->last_time;

	/* A poll must know its position exactly. */
	if (column == Anum_stream_seq && strategy == BTGreaterStrategyNumber &&
		value < PG_INT64_MAX)
	{
		bounds->position = Max(bounds->position, value);
		value++;
	}
	if (strategy >= BTEqualStrategyNumber)
		*first = Max(*first, value);
	if (strategy <= BTEqualStrategyNumber)
		*last = Min(*last, value);
}

static ScanBounds
evaluate_bounds(StreamScanState *state)
{
	CustomScan *plan = (CustomScan *) state->node.ss.ps.plan;
	ScanBounds bounds = WHOLE_STREAM;

	for (int i = 0; i < list_length(state->values); i++)
	{
		AttrNumber column =
			list_nth_int(plan->custom_private, PRIVATE_BOUNDS + 2 * i);
		int strategy =
			list_nth_int(plan->custom_private, PRIVATE_BOUNDS + 2 * i + 1);
		bool isnull;
		Datum value = ExecEvalExprSwitchContext(
			list_nth(state->values, i), state->node.ss.ps.ps_ExprContext,
			&isnull);

		if (isnull)
			bounds.last_seq = 0;
		else if (column != Anum_stream_key)
			narrow(
				&bounds, column, strategy,
				bound_value(value, exprType(list_nth(plan->custom_exprs, i))));
		else if (bounds.filter == NULL)
		{
			MemoryContext old;

			if (state->filter_context == NULL)
				state->filter_context = AllocSetContextCreate(
					state->node.ss.ps.state->es_query_cxt, "stream_ring keys",
					ALLOCSET_SMALL_SIZES);
			MemoryContextReset(state->filter_context);
			old = MemoryContextSwitchTo(state->filter_context);
			bounds.filter = key_filter(value, strategy == ANY_EQUAL);
			MemoryContextSwitchTo(old);
		}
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

/* pg_dump reads in a read-only transaction, under one snapshot. */
static ScanMode
mode_for(ScanUse use)
{
	if (use == USE_NO_POSITION)
		return SCAN_ALL;
	if (use == USE_WHOLE && XactReadOnly && IsolationUsesXactSnapshot())
		return SCAN_COPY;
	return use == USE_POLL || use == USE_JOINED_POLL ? SCAN_POLL : SCAN_PREFIX;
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
				   estate->es_snapshot,
				   mode_for(list_nth_int(plan->custom_private, PRIVATE_USE)),
				   list_nth_int(plan->custom_private, PRIVATE_BACKWARD));
}

static TupleTableSlot *
run_scan(CustomScanState *node)
{
	const CustomScan *plan = (const CustomScan *) node->ss.ps.plan;
	TupleTableSlot *slot = ExecScan(&node->ss, next_row, scan_recheck_nothing);

	/* If a join dropped the rows before a gap, no later poll would reach it. */
	((StreamScanState *) node)->scan.gave_row =
		list_nth_int(plan->custom_private, PRIVATE_USE) != USE_JOINED_POLL;
	return slot;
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

const CustomScanMethods scan_node_methods = {
	.CustomName = SCAN_NAME, .CreateCustomScanState = create_state};
