/*
 * chunk.c
 *	  Publishing some of a table's rows, in one short transaction.
 *
 * The rows are read and written as JSON with no lock.  Then, with the stream's
 * gate closed (see capture/gate.c), any that a writer has changed meanwhile are
 * read again.  The condition is tested row by row instead of being planned, so
 * that a chunk takes a bounded time however few rows meet it.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/tableam.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_clause.h"
#include "parser/parse_collate.h"
#include "parser/parse_relation.h"
#include "parser/parser.h"
#include "storage/bufmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "capture/event.h"
#include "capture/gate.h"
#include "follow/chunk.h"
#include "follow/key_scan.h"
#include "publish/pending.h"
#include "util/compat.h"
#include "util/fault.h"

/* A chunk holds its snapshot and its locks for about this long at most. */
#define MAX_CHUNK_MS 100
#define ROWS_PER_CLOCK_READING 16

typedef struct ChunkRow
{
	ItemPointerData tid;
	Event event; /* its payload is NULL if the row has gone */
} ChunkRow;

typedef struct Chunk
{
	const ChunkSource *source;
	ChunkRow *rows;
	int count;
	int64 bytes;
	int64 scanned;
	MemoryContext context; /* of the events */
	ExprContext *row_context;
} Chunk;

/* A parse error's position is in the condition, not in the CALL. */
static void
report_position_in_condition(void *arg)
{
	int position = geterrposition();

	if (position > 0)
	{
		errposition(0);
		internalerrposition(position);
		internalerrquery(arg);
	}
}

/* The expression that a condition must be, and nothing more. */
static Node *
raw_condition(const char *condition)
{
	SelectStmt *select =
		(SelectStmt *) linitial_node(
			RawStmt, raw_parser(condition, RAW_PARSE_PLPGSQL_EXPR))
			->stmt;
	SelectStmt *bare = makeNode(SelectStmt);

	bare->targetList = select->targetList;
	bare->limitOption = select->limitOption;
	if (list_length(select->targetList) != 1 || !equal(select, bare))
		ereport(ERROR,
				(errcode(ERRCODE_SYNTAX_ERROR),
				 errmsg("the condition of a backfill must be one expression"),
				 errhint("Write it as after WHERE, as in 'tenant = 7'.")));
	return linitial_node(ResTarget, select->targetList)->val;
}

/* A condition on the rows of a table, which it may call by the alias. */
Node *
chunk_parse_condition(Relation table, const char *alias, const char *condition)
{
	ErrorContextCallback callback = {error_context_stack,
									 report_position_in_condition,
									 unconstify(char *, condition)};
	ParseState *state = make_parsestate(NULL);
	Node *expression;

	error_context_stack = &callback;
	state->p_sourcetext = condition;
	addNSItemToQuery(
		state,
		addRangeTableEntryForRelation(state, table, AccessShareLock,
									  makeAlias(alias, NIL), false, false),
		false, true, true);
	expression = transformWhereClause(state, raw_condition(condition),
									  EXPR_KIND_WHERE, "WHERE");
	if (state->p_hasSubLinks)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("the condition of a backfill cannot have a subquery"),
			 errhint(
				 "Put the subquery in a function, or list its values in an array.")));
	assign_expr_collations(state, expression);
	error_context_stack = callback.previous;
	free_parsestate(state);
	return (Node *) expression_planner(
		(Expr *) compat_expand_virtual_columns(expression, table));
}

/* The row in the slot as an event that lasts as long as the chunk. */
static Event
read_event(Chunk *chunk, TupleTableSlot *slot)
{
	MemoryContext caller_context =
		MemoryContextSwitchTo(chunk->row_context->ecxt_per_tuple_memory);
	CapturedRow row;
	Event event;
	char *copy;

	captured_row_load(&row, chunk->source->plan, chunk->source->table, slot);
	captured_row_find_key(&row, chunk->source->plan);
	event = event_of_row(chunk->source->plan, "READ", &row, false);
	MemoryContextSwitchTo(caller_context);

	copy = MemoryContextAlloc(chunk->context, EventContentBytes(&event));
	event.payload = memcpy(copy, event.payload, event.payload_bytes);
	copy += event.payload_bytes;
	if (event.key != NULL)
		event.key = memcpy(copy, event.key, event.key_bytes);
	if (event.headers != NULL)
		event.headers =
			memcpy(copy + event.key_bytes, event.headers, event.headers_bytes);
	chunk->bytes += (int64) event_bytes(&event);
	ResetExprContext(chunk->row_context);
	return event;
}

/* Reads rows until the chunk is full, the time is up or the table ends. */
static void
read_rows(Chunk *chunk, KeyScan *scan, Allowance allowance)
{
	ExprState *condition = ExecInitQual(
		make_ands_implicit((Expr *) chunk->source->condition), NULL);
	TimestampTz deadline =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), MAX_CHUNK_MS);

	chunk->row_context->ecxt_scantuple = scan->slot;
	while (chunk->count < allowance.events && chunk->bytes < allowance.bytes &&
		   key_scan_next(scan))
	{
		CHECK_FOR_INTERRUPTS();
		if (ExecQualAndReset(condition, chunk->row_context))
			chunk->rows[chunk->count++] =
				(ChunkRow){scan->slot->tts_tid, read_event(chunk, scan->slot)};
		if (++chunk->scanned % ROWS_PER_CLOCK_READING == 0 &&
			GetCurrentTimestamp() > deadline)
			break;
	}
}

/* Whether any transaction, whatever its fate, has updated or deleted a version.
 */
static bool
is_touched(Relation table, ItemPointer tid, Buffer *buffer)
{
	HeapTupleHeader tuple;
	Page page;
	bool touched;

	if (table->rd_tableam != GetHeapamTableAmRoutine())
		return true;
	*buffer =
		ReleaseAndReadBuffer(*buffer, table, ItemPointerGetBlockNumber(tid));
	LockBuffer(*buffer, BUFFER_LOCK_SHARE);
	page = BufferGetPage(*buffer);
	tuple = (HeapTupleHeader) PageGetItem(
		page, PageGetItemId(page, ItemPointerGetOffsetNumber(tid)));
	touched = !(tuple->t_infomask & HEAP_XMAX_INVALID) &&
			  !HEAP_XMAX_IS_LOCKED_ONLY(tuple->t_infomask);
	LockBuffer(*buffer, BUFFER_LOCK_UNLOCK);
	return touched;
}

/* The snapshot that the rows were read under keeps each in its place. */
static List *
find_touched(Chunk *chunk)
{
	Buffer buffer = InvalidBuffer;
	List *touched = NIL;

	for (int i = 0; i < chunk->count; i++)
	{
		if (is_touched(chunk->source->table, &chunk->rows[i].tid, &buffer))
			touched = lappend(touched, &chunk->rows[i]);
	}
	if (BufferIsValid(buffer))
		ReleaseBuffer(buffer);
	return touched;
}

/* Replaces each of these rows with its latest committed version, if it has one.
 */
static void
read_again(Chunk *chunk, List *rows)
{
	Relation table = chunk->source->table;
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = table_beginscan_tid(table, snapshot);
	TupleTableSlot *slot = table_slot_create(table, NULL);
	ListCell *cell;

	foreach(cell, rows)
	{
		ChunkRow *row = lfirst(cell);

		table_tuple_get_latest_tid(scan, &row->tid);
		if (table_tuple_fetch_row_version(table, &row->tid, snapshot, slot))
			row->event = read_event(chunk, slot);
		else
			row->event.payload = NULL;
	}
	ExecDropSingleTupleTableSlot(slot);
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
}

/*
 * Closes the gate, and sees to it that there is room for the rows and that none
 * is older than a change to it that is in the stream.  Returns what stands in
 * the way, or NULL.
 */
static const char *
make_ready(Chunk *chunk, const Allowance *allowance)
{
	Stream *stream = chunk->source->stream;
	const char *held_up_by;
	List *touched;

	FAULT_POINT("backfill_read");
	gate_close(stream->relid);
	held_up_by = pace_confirm(allowance, stream, chunk->count, chunk->bytes);
	if (held_up_by != NULL)
		return held_up_by;
	touched = find_touched(chunk);
	if (touched == NIL)
		return NULL;
	if (!gate_drain(stream->relid))
		return STALLED_COMMIT;
	read_again(chunk, touched);
	return NULL;
}

/*
 * Publishes the rows after bookmark->position, and moves that on.  The caller
 * must commit without delay.  Returns NULL, or what has kept it from doing
 * anything.
 */
const char *
chunk_publish(const ChunkSource *source, Allowance allowance,
			  Bookmark *bookmark, Pacing *pace)
{
	Chunk chunk = {.source = source,
				   .rows = palloc(allowance.events * sizeof(ChunkRow)),
				   .context = CurrentMemoryContext,
				   .row_context = CreateStandaloneExprContext()};
	const char *held_up_by;
	bytea *position;
	KeyScan scan;

	/* One from before the table's lock would miss the rows of a rewrite. */
	PopActiveSnapshot();
	PushActiveSnapshot(GetTransactionSnapshot());
	key_scan_begin(&scan, source->table, source->index, GetActiveSnapshot(),
				   bookmark->position);
	read_rows(&chunk, &scan, allowance);
	position = key_scan_end(&scan);
	held_up_by = chunk.count > 0 ? make_ready(&chunk, &allowance) : NULL;
	if (held_up_by != NULL)
		return held_up_by;
	FAULT_POINT("backfill_checked");

	for (int i = 0; i < chunk.count; i++)
	{
		if (chunk.rows[i].event.payload == NULL)
			continue;
		pending_capture(source->stream, &chunk.rows[i].event, NULL, 0);
		bookmark->rows++;
	}
	bookmark->position = position;
	bookmark->scanned += chunk.scanned;
	pace->events += chunk.count;
	pace->bytes += chunk.bytes;
	return NULL;
}
