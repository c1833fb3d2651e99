/*
 * chunk.c
 *	  Reading some of a table's rows, and publishing those that are current.
 *
 * One transaction reads the rows, tests them and writes them as JSON, with no
 * lock on them.  That runs users' code, and so may its commit.  The next one
 * runs none, so it may keep writers waiting: it closes the stream's gate (see
 * capture/gate.c), and publishes the rows up to the first that a writer has
 * changed meanwhile.  The next chunk begins with that row.
 *
 * The condition is tested row by row instead of being planned, so that a chunk
 * takes a bounded time however few rows meet it.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/subtrans.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "backfill/chunk.h"
#include "backfill/key_scan.h"
#include "capture/event.h"
#include "capture/gate.h"
#include "executor/executor.h"
#include "migration/coverage.h"
#include "migration/locks.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_clause.h"
#include "parser/parse_collate.h"
#include "parser/parse_relation.h"
#include "parser/parser.h"
#include "publish/pending.h"
#include "storage/bufmgr.h"
#include "util/compat.h"
#include "util/fault.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* A chunk holds its snapshot and its locks for about this long at most. */
#define MAX_CHUNK_MS 100
#define ROWS_PER_CLOCK_READING 16

/* A row that changes under this many chunks in succession is locked. */
#define CHANGES_BEFORE_LOCK 4

typedef struct ChunkRow
{
	ItemPointerData tid;
	TransactionId xmin; /* tells this version from a later one in its place */
	Event event;
	Datum *key;
	int64 scanned; /* the chunk's rows before it, met by the condition or not */
	int64 bytes;   /* of the chunk's events before it */
} ChunkRow;

struct Chunk
{
	ChunkRow *rows; /* and one more, with only the totals at the end */
	int count;
	KeyScan scan;
	bytea *end;			 /* the position after the last row that was scanned */
	Bitmapset *tested;	 /* the condition's columns, as from pull_varattnos */
	bytea *first_tested; /* their values in the first row */
};

/* An attempt to lock a chunk's first row. */
typedef struct RowLock
{
	const ChunkSource *source;
	Chunk *chunk;
	bool found;
} RowLock;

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

/* A copy in the current memory context. */
static void *
copy_bytes(const void *data, size_t bytes)
{
	return data ? memcpy(palloc(bytes), data, bytes) : NULL;
}

static TransactionId
xmin_of(TupleTableSlot *slot)
{
	bool isnull;

	return DatumGetTransactionId(
		slot_getsysattr(slot, MinTransactionIdAttributeNumber, &isnull));
}

/* The row in the slot as an event. */
static Event
read_event(const ChunkSource *source, TupleTableSlot *slot)
{
	CapturedRow row;

	captured_row_read(&row, source->plan, source->table, slot);
	captured_row_find_key(&row, source->plan);
	return event_of_read(source->plan, source->head_members, &row);
}

/* Adds the row that the scan has found.  The caller resets scratch. */
static void
add_row(Chunk *chunk, const ChunkSource *source, int64 scanned,
		MemoryContext scratch)
{
	TupleTableSlot *slot = chunk->scan.slot;
	ChunkRow *row = &chunk->rows[chunk->count++];
	MemoryContext caller_context = MemoryContextSwitchTo(scratch);
	Event event = read_event(source, slot);

	MemoryContextSwitchTo(caller_context);
	event.payload = copy_bytes(event.payload, event.payload_bytes);
	event.key = copy_bytes(event.key, event.key_bytes);
	event.headers = copy_bytes(event.headers, event.headers_bytes);
	*row = (ChunkRow){slot->tts_tid, xmin_of(slot),
					  event,		 key_scan_key(&chunk->scan),
					  scanned,		 row->bytes};
	row[1].bytes = row->bytes + (int64) event_bytes(&event);
}

/* The position from which the row with that index is the next. */
static bytea *
position_of(const Chunk *chunk, int index)
{
	return index == chunk->count
			   ? chunk->end
			   : key_scan_position(&chunk->scan, chunk->rows[index].key);
}

/* The stored bytes of those of the row's columns that the condition tests. */
static bytea *
tested_values(const Chunk *chunk, TupleTableSlot *slot)
{
	bool whole_row =
		bms_is_member(-FirstLowInvalidHeapAttributeNumber, chunk->tested);
	TupleDesc desc = slot->tts_tupleDescriptor;
	bool *omitted = palloc(desc->natts * sizeof(bool));
	HeapTuple tuple;

	slot_getallattrs(slot);
	for (int i = 0; i < desc->natts; i++)
		omitted[i] = slot->tts_isnull[i] ||
					 !(whole_row ||
					   bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber,
									 chunk->tested));
	tuple = heap_form_tuple(desc, slot->tts_values, omitted);
	return (bytea *) tuple->t_data;
}

/* Reads rows until the chunk is full, the time is up or the table ends. */
static void
read_rows(Chunk *chunk, const ChunkSource *source, Node *condition)
{
	KeyScan *scan = &chunk->scan;
	ExprState *test =
		ExecInitQual(make_ands_implicit((Expr *) condition), NULL);
	ExprContext *row_context = CreateStandaloneExprContext();
	TimestampTz deadline =
		TimestampTzPlusMilliseconds(GetCurrentTimestamp(), MAX_CHUNK_MS);
	int64 scanned = 0;

	chunk->rows[0].bytes = 0;
	row_context->ecxt_scantuple = scan->slot;
	while (chunk->count < source->allowance.events &&
		   chunk->rows[chunk->count].bytes < source->allowance.bytes &&
		   key_scan_next(scan))
	{
		CHECK_FOR_INTERRUPTS();
		if (ExecQual(test, row_context))
		{
			if (chunk->count == 0)
				chunk->first_tested = tested_values(chunk, scan->slot);
			add_row(chunk, source, scanned, row_context->ecxt_per_tuple_memory);
		}
		ResetExprContext(row_context);
		if (++scanned % ROWS_PER_CLOCK_READING == 0 &&
			GetCurrentTimestamp() > deadline)
			break;
	}
	chunk->rows[chunk->count].scanned = scanned;
}

/*
 * Reads the next rows that meet the condition, which may be NULL.  Returns NULL
 * if the bookmark's position is void.
 */
Chunk *
chunk_read(const ChunkSource *source, Node *condition)
{
	Chunk *chunk = palloc0(sizeof(Chunk));
	bool valid;

	/* count_current reads the heap's pages, and a migration may have come. */
	if (source->table->rd_tableam != GetHeapamTableAmRoutine())
		coverage_require(RelationGetRelid(source->table), source->stream->name);
	chunk->rows = palloc((source->allowance.events + 1) * sizeof(ChunkRow));
	pull_varattnos(condition, 1, &chunk->tested);

	/* One from before the table's lock would miss the rows of a rewrite. */
	PopActiveSnapshot();
	PushActiveSnapshot(GetTransactionSnapshot());
	valid = key_scan_begin(&chunk->scan, source->table, source->index,
						   GetActiveSnapshot(), source->bookmark->position);
	read_rows(chunk, source, condition);
	chunk->end = key_scan_end(&chunk->scan);
	if (chunk->count > 0)
		FAULT_POINT("backfill_read");
	return valid ? chunk : NULL;
}

/*
 * Whether a row's version has no newer change that is in the stream, or on its
 * way there from the gate.  Its snapshot has ended, so vacuum may have taken
 * the version, and another row its place.  The caller has locked its page.
 */
static bool
is_current(const ChunkRow *row, Oid relid, Buffer buffer, List *passed)
{
	SnapshotData dirty = {.snapshot_type = SNAPSHOT_DIRTY};
	HeapTupleData tuple = {.t_self = row->tid, .t_tableOid = relid};
	OffsetNumber offset = ItemPointerGetOffsetNumber(&row->tid);
	Page page = BufferGetPage(buffer);

	if (offset > PageGetMaxOffsetNumber(page) ||
		!ItemIdIsNormal(PageGetItemId(page, offset)))
		return false;
	tuple.t_data =
		(HeapTupleHeader) PageGetItem(page, PageGetItemId(page, offset));
	return HeapTupleHeaderGetRawXmin(tuple.t_data) == row->xmin &&
		   HeapTupleSatisfiesVisibility(&tuple, &dirty, buffer) &&
		   !(TransactionIdIsValid(dirty.xmax) &&
			 list_member_int(passed,
							 (int) SubTransGetTopmostTransaction(dirty.xmax)));
}

/* How many of the first rows are current.  The gate must be closed. */
static int
count_current(const ChunkSource *source, Chunk *chunk, int most)
{
	List *passed = gate_list_passed(source->stream->relid);
	Buffer buffer = InvalidBuffer;
	int count = 0;

	for (; count < most; count++)
	{
		const ChunkRow *row = &chunk->rows[count];
		BlockNumber block = ItemPointerGetBlockNumber(&row->tid);

		if (count == 0 || block != ItemPointerGetBlockNumber(&row[-1].tid))
		{
			if (count > 0)
				UnlockReleaseBuffer(buffer);
			buffer = ReadBuffer(source->table, block);
			LockBuffer(buffer, BUFFER_LOCK_SHARE);
		}
		if (!is_current(row, RelationGetRelid(source->table), buffer, passed))
			break;
	}
	if (BufferIsValid(buffer))
		UnlockReleaseBuffer(buffer);
	return count;
}

/* What keeps the first rows out of the stream, or NULL if it has room. */
static const char *
check_room(const ChunkSource *source, const Chunk *chunk, int count)
{
	return pace_confirm(&source->allowance, source->stream, count,
						chunk->rows[count].bytes);
}

/* Stores the bookmark as it will be once the first rows are published. */
static void
save_progress(const ChunkSource *source, const Chunk *chunk, int count)
{
	Bookmark bookmark = *source->bookmark;

	bookmark.position = position_of(chunk, count);
	bookmark.scanned += chunk->rows[count].scanned;
	bookmark.rows += count;
	bookmark_save(source->feed, &bookmark);
}

/*
 * A row that is written without pause is never current for long enough.  So it
 * is locked and read again, which puts the event in order as a writer's is,
 * with no need of the gate.  Its writers are waiting, so the condition is not
 * run: the answer stands if the columns that it tests are as they were.  If so,
 * this makes that row the whole chunk.  Takes a RowLock.
 */
static void
lock_first_row(void *arg)
{
	RowLock *attempt = arg;
	const ChunkSource *source = attempt->source;
	Chunk *chunk = attempt->chunk;
	TupleTableSlot *slot = table_slot_create(source->table, NULL);
	ChunkRow *row = &chunk->rows[0];
	TM_FailureData failure;
	ItemPointerData tid;
	KeyScan scan;
	bool found;
	bytea *next;

	key_scan_begin(&scan, source->table, source->index, GetActiveSnapshot(),
				   position_of(chunk, 0));
	found = key_scan_next(&scan);
	tid = scan.slot->tts_tid;
	next = key_scan_end(&scan);
	found = found &&
			table_tuple_lock(source->table, &tid, GetActiveSnapshot(), slot,
							 GetCurrentCommandId(true), LockTupleShare,
							 LockWaitBlock, TUPLE_LOCK_FLAG_FIND_LAST_VERSION,
							 &failure) == TM_Ok &&
			datumIsEqual(PointerGetDatum(tested_values(chunk, slot)),
						 PointerGetDatum(chunk->first_tested), false, -1);
	if (found)
	{
		row->event = read_event(source, slot);
		row[1] = (ChunkRow){.scanned = row->scanned + 1,
							.bytes = (int64) event_bytes(&row->event)};
		chunk->end = next;
		chunk->count = 1;
	}
	ExecDropSingleTupleTableSlot(slot);
	attempt->found = found;
}

/*
 * Whoever has the row may keep it for long, or be a migration that next waits
 * for the backfill.  So the wait is short.  It grows with each failure, or a
 * long queue of writers could keep the row for ever.
 */
static bool
try_to_lock_first_row(const ChunkSource *source, Chunk *chunk)
{
	RowLock attempt = {source, chunk};
	long patience_ms =
		MAX_CHUNK_MS * (source->pace->changes - CHANGES_BEFORE_LOCK + 1L);

	return locks_try_briefly(&patience_ms, lock_first_row, &attempt) &&
		   attempt.found;
}

/*
 * Returns how many rows can be published, with the bookmark stored for that
 * many and, unless it is none, the gate closed.  Storing the bookmark may wait
 * for a lock, so the gate is opened whenever that has to be done again.
 */
static int
close_gate_on_current(const ChunkSource *source, Chunk *chunk)
{
	int count = chunk->count;

	for (;;)
	{
		int current = 0;

		save_progress(source, chunk, count);
		if (count == 0)
			return 0;
		gate_close(source->stream->relid);
		if (check_room(source, chunk, count) == NULL)
			current = count_current(source, chunk, count);
		if (current == count)
			return count;
		gate_open();
		count = current;
	}
}

/* Adds the first rows to the transaction, for which others may be waiting. */
static void
publish_rows(const ChunkSource *source, const Chunk *chunk, int count)
{
	/* A client that does not read could hold up a debugging message. */
	set_config_option("client_min_messages", "warning", PGC_USERSET,
					  PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
	if (count > 0)
		FAULT_POINT("backfill_checked");
	for (int i = 0; i < count; i++)
		pending_capture(source->stream, &chunk->rows[i].event, NULL, 0);
	source->pace->bytes += chunk->rows[count].bytes;
	source->pace->events += count;
	source->pace->changes = 0;
}

/*
 * Publishes what it can of a chunk, and moves the stored bookmark on.  The
 * table must have been locked since the chunk was read.  This transaction must
 * run no user's code, and commit without delay.  Returns NULL, or what the
 * backfill should wait for.
 */
const char *
chunk_publish(const ChunkSource *source, Chunk *chunk)
{
	Pacing *pace = source->pace;
	const char *held_up_by = check_room(source, chunk, chunk->count);
	int count = 1;

	if (chunk->count > 0 && held_up_by != NULL)
		return held_up_by;
	if (chunk->count > 0 && pace->changes >= CHANGES_BEFORE_LOCK &&
		try_to_lock_first_row(source, chunk))
		save_progress(source, chunk, count);
	else
		count = close_gate_on_current(source, chunk);

	/* Where writers cut chunks short, most of a long one is read in vain. */
	pace->next_events = 2 * count + 1;
	if (count > 0 || chunk->count == 0)
	{
		publish_rows(source, chunk, count);
		return NULL;
	}
	if (pace->changes > 0 && pace->changed_by == chunk->rows[0].xmin)
		return STALLED_COMMIT;
	pace->changed_by = chunk->rows[0].xmin;
	return pace->changes++ < CHANGES_BEFORE_LOCK ? NULL
												 : "a row that keeps changing";
}
