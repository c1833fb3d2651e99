/*
 * capture.c
 *	  The trigger function that publishes a table's changes.
 *
 * Each changed row becomes one event, or two if its key has changed, and a
 * TRUNCATE becomes one.  A row is never passed over: it is published, or meets
 * the stream's policy, or fails the write.  All of this runs as the writer,
 * whose rights on the stream do not matter; create.c has checked those of the
 * trigger's creator.
 *
 * Whatever a row allocates is freed before the next one.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "capture/capture.h"
#include "capture/catalog.h"
#include "capture/event.h"
#include "capture/order.h"
#include "capture/truncate.h"
#include "catalog/lifecycle.h"
#include "catalog/open.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "replication/logicalworker.h"
#include "storage/facts.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

/* One firing of a trigger. */
typedef struct Capture
{
	TriggerData *data;
	CapturePlan *plan;
	Relation rel;
	Stream stream;
	StreamOrder *order;

	/* Of the row in hand. */
	Moment moment;
	Birth old_birth;
} Capture;

/* A private position in a transition table, which other triggers read too. */
typedef struct TransitionScan
{
	Tuplestorestate *rows; /* NULL: no table, so every row is NULL */
	int read_pointer;
	TupleTableSlot *slot;
} TransitionScan;

PG_FUNCTION_INFO_V1(sr_capture);

/*
 * The note for a change from one image of a row to another.  Rows with no key
 * have only their moments to keep them in order, so they stay at those.
 */
static Change
note_change(Capture *capture, const CapturedRow *row, uint64 from, uint64 to)
{
	return (Change){
		.from = from,
		.to = to,
		.moment = capture->moment,
		.place = row->key ? moment_for_readers(capture->rel, capture->moment)
						  : capture->moment,
		.table = llast_oid(capture->plan->lineage),
		.from_birth = capture->old_birth,
		.held_since = BIRTH_UNKNOWN,
		.flags =
			capture->plan->key_guard == KEY_DEFERRABLE ? CHANGE_DEFERRABLE : 0};
}

/* Notes whether another row has, or had, this row's key. */
static void
ask_index(Capture *capture, const CapturedRow *row, Change *change)
{
	if (row->key == NULL)
		return;
	if (capture->plan->key_guard == KEY_UNGUARDED)
		change->flags |= CHANGE_MAYBE_HELD;
	else
		change->held_since = key_index_held_since(
			capture->rel, capture->plan->key_attnums, row->values,
			order_latest_barrier(capture->order, change->table));
}

/*
 * A row enters a key.  A statement inside this one may have deleted a row with
 * that key, and the events may not say whether that was this row or one before
 * it.
 */
static void
capture_insert(Capture *capture, const CapturedRow *row, bool key_changed)
{
	Event event = event_of_row(capture->plan, OP_INSERT, row, key_changed);
	Change change = note_change(capture, row, 0, row->image);

	if (capture->moment < capture->order->latest_removal)
		ask_index(capture, row, &change);
	order_publish(&capture->stream, &event, &change, capture->data->tg_trigger,
				  false);
}

/*
 * A row leaves a key, which another row's INSERT may have reported already.
 * That happens if no immediate constraint keeps the two apart.  It also happens
 * if this trigger is deferred: the row may have left in the middle of a
 * statement that went on to take its key, and whose trigger has fired since.
 */
static void
capture_delete(Capture *capture, const CapturedRow *row, bool key_changed)
{
	Event event = event_of_row(capture->plan, OP_DELETE, row, key_changed);
	Change change = note_change(capture, row, row->image, 0);
	KeyGuard guard = capture->plan->key_guard;
	bool overtaken =
		capture->data->tg_trigger->tgdeferrable && capture->order->any_inserted;
	bool may_pass_key = overtaken || guard == KEY_DEFERRABLE ||
						(guard == KEY_UNGUARDED &&
						 (key_changed || capture->plan->partition != NULL));

	if (may_pass_key && guard != KEY_UNGUARDED &&
		capture->old_birth != BIRTH_EARLIER)
		ask_index(capture, row, &change);
	order_publish(&capture->stream, &event, &change, capture->data->tg_trigger,
				  may_pass_key && row->key != NULL);
}

/*
 * Whether an update has moved a row to another key.  If so, finds the old one.
 */
static bool
key_has_changed(Capture *capture, CapturedRow *old_row,
				const CapturedRow *new_row)
{
	if (!captured_rows_differ(capture->rel, capture->plan->key_attnums, old_row,
							  new_row))
		return false;
	captured_row_find_key(old_row, capture->plan);
	if (old_row->key == NULL || new_row->key == NULL)
		return old_row->key != new_row->key;
	return old_row->key_bytes != new_row->key_bytes ||
		   memcmp(old_row->key, new_row->key, new_row->key_bytes) != 0;
}

/* old_slot is NULL for a statement trigger without OLD TABLE. */
static void
capture_update(Capture *capture, TupleTableSlot *old_slot,
			   const CapturedRow *new_row)
{
	CapturedRow old_row = {.image = IMAGE_UNKNOWN};
	Change change;
	Event event;

	if (old_slot != NULL)
		captured_row_load(&old_row, capture->plan, capture->rel, old_slot);
	if (old_slot != NULL && key_has_changed(capture, &old_row, new_row))
	{
		capture_delete(capture, &old_row, true);
		capture_insert(capture, new_row, true);
		return;
	}
	if (!event_of_update(&event, capture->plan, capture->rel,
						 old_slot ? &old_row : NULL, new_row))
		return;

	/* The old headers and the new may each fit in an event, but not both. */
	if (event.headers_bytes > MAX_HEADERS_BYTES && event_has_facts(&event))
	{
		captured_row_find_key(&old_row, capture->plan);
		capture_delete(capture, &old_row, false);
		capture_insert(capture, new_row, false);
		return;
	}
	change = note_change(capture, new_row, old_row.image, new_row->image);
	order_publish(&capture->stream, &event, &change, capture->data->tg_trigger,
				  false);
}

/*
 * To row triggers, a move between partitions is a DELETE and then an INSERT.
 * It changes the key, if a constraint guards that, since it has the partition
 * key in it.  Returns whether this event is either half of one.
 */
static bool
moves_between_partitions(Capture *capture, int op)
{
	if (capture->plan->partition == NULL ||
		capture->plan->key_guard == KEY_UNGUARDED)
		return false;
	if (op == TRIGGER_EVENT_DELETE && capture->old_birth != BIRTH_UNKNOWN &&
		HeapTupleHeaderIndicatesMovedPartitions(
			capture->data->tg_trigtuple->t_data))
		capture->order->moving = capture->moment;
	else if (op == TRIGGER_EVENT_INSERT &&
			 capture->order->moving == capture->moment)
		capture->order->moving = 0;
	else
		return false;
	return true;
}

/* op is a TRIGGER_EVENT_ code, and says which of the rows there are. */
static void
capture_row(Capture *capture, int op, TupleTableSlot *old_slot,
			TupleTableSlot *new_slot)
{
	CapturedRow row;

	captured_row_load(&row, capture->plan, capture->rel,
					  op == TRIGGER_EVENT_DELETE ? old_slot : new_slot);
	captured_row_find_key(&row, capture->plan);
	if (op == TRIGGER_EVENT_INSERT)
		capture_insert(capture, &row, moves_between_partitions(capture, op));
	else if (op == TRIGGER_EVENT_DELETE)
		capture_delete(capture, &row, moves_between_partitions(capture, op));
	else
		capture_update(capture, old_slot, &row);
}

/* rows may be NULL, for a transition table that the trigger lacks. */
static TransitionScan
begin_scan(Capture *capture, Tuplestorestate *rows)
{
	TransitionScan scan = {.rows = rows};

	if (rows != NULL)
	{
		scan.slot = MakeSingleTupleTableSlot(RelationGetDescr(capture->rel),
											 &TTSOpsMinimalTuple);
		scan.read_pointer =
			tuplestore_alloc_read_pointer(rows, EXEC_FLAG_REWIND);
		tuplestore_select_read_pointer(rows, scan.read_pointer);
		tuplestore_rescan(rows);
	}
	return scan;
}

/* NULL at the end of the table. */
static TupleTableSlot *
next_row(TransitionScan *scan)
{
	if (scan->rows == NULL)
		return NULL;
	tuplestore_select_read_pointer(scan->rows, scan->read_pointer);
	return tuplestore_gettupleslot(scan->rows, true, false, scan->slot)
			   ? scan->slot
			   : NULL;
}

static void
end_scan(TransitionScan *scan)
{
	if (scan->rows != NULL)
		ExecDropSingleTupleTableSlot(scan->slot);
}

/* Either table may be NULL; two are equally long, and pair up by position. */
static void
capture_tables(Capture *capture, int op, Tuplestorestate *old_rows,
			   Tuplestorestate *new_rows)
{
	MemoryContext row_context =
		AllocSetContextCreate(CurrentMemoryContext, "stream_ring captured row",
							  ALLOCSET_DEFAULT_SIZES);
	TransitionScan old_scan = begin_scan(capture, old_rows);
	TransitionScan new_scan = begin_scan(capture, new_rows);
	RowCommands commands;

	row_commands_begin(&commands, capture->data,
					   new_rows ? new_rows : old_rows);
	for (;;)
	{
		TupleTableSlot *old_slot = next_row(&old_scan);
		TupleTableSlot *new_slot = next_row(&new_scan);
		MemoryContext caller_context;

		if (old_slot == NULL && new_slot == NULL)
			break;
		CHECK_FOR_INTERRUPTS();
		capture->moment = row_commands_next(&commands);

		caller_context = MemoryContextSwitchTo(row_context);
		capture_row(capture, op, old_slot, new_slot);
		MemoryContextSwitchTo(caller_context);
		MemoryContextReset(row_context);
	}

	end_scan(&old_scan);
	end_scan(&new_scan);
	MemoryContextDelete(row_context);
}

/*
 * The executor appends each updated row to both tables, so the nth old row
 * became the nth new one.  The exception is a row that leaves its partition and
 * that a BEFORE INSERT trigger then turns away: it is only among the old rows,
 * and nothing says which it is.  Deleting all the old rows and inserting all
 * the new ones describes that statement without a guess.
 */
static void
capture_statement(Capture *capture, int op)
{
	Tuplestorestate *old_rows =
		op == TRIGGER_EVENT_INSERT ? NULL : capture->data->tg_oldtable;
	Tuplestorestate *new_rows =
		op == TRIGGER_EVENT_DELETE ? NULL : capture->data->tg_newtable;

	if (old_rows == NULL || new_rows == NULL ||
		tuplestore_tuple_count(old_rows) == tuplestore_tuple_count(new_rows))
		capture_tables(capture, op, old_rows, new_rows);
	else
	{
		capture_tables(capture, TRIGGER_EVENT_DELETE, old_rows, NULL);
		capture_tables(capture, TRIGGER_EVENT_INSERT, NULL, new_rows);
	}
}

/* Publishes whatever this firing is about. */
static void
capture_change(Capture *capture)
{
	TriggerData *data = capture->data;
	int op = (int) (data->tg_event & TRIGGER_EVENT_OPMASK);

	capture->old_birth = BIRTH_UNKNOWN;
	capture->order = order_of(capture->stream.relid);
	if (op == TRIGGER_EVENT_TRUNCATE)
		capture_truncate(&capture->stream, capture->plan, capture->rel);
	else if (!TRIGGER_FIRED_FOR_ROW(data->tg_event))
		capture_statement(capture, op);
	else
	{
		capture->moment = moment_of_row(data);
		if (op != TRIGGER_EVENT_INSERT && TTS_IS_BUFFERTUPLE(data->tg_trigslot))
			capture->old_birth = birth_of(data->tg_trigtuple->t_data);
		capture_row(capture, op, data->tg_trigslot,
					op == TRIGGER_EVENT_INSERT ? data->tg_trigslot
											   : data->tg_newslot);
	}
}

/* The trigger's FmgrInfo lasts one statement, and the stream's lock longer. */
static void
open_stream(Capture *capture, FmgrInfo *function)
{
	Oid *relid = function->fn_extra;

	if (relid != NULL && !lifecycle_is_dropped(*relid))
	{
		stream_open_locked(&capture->stream, *relid);
		return;
	}
	stream_open(&capture->stream, capture->plan->stream, STREAM_CAPTURE);
	function->fn_extra = relid =
		MemoryContextAlloc(function->fn_mcxt, sizeof(Oid));
	*relid = capture->stream.relid;
}

/* The executor resets the current memory context between firings. */
Datum
sr_capture(PG_FUNCTION_ARGS)
{
	TriggerData *data = (TriggerData *) fcinfo->context;
	const Trigger *trigger;
	Capture capture;

	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(
			ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg("stream_ring.capture can only be called as a trigger"),
			 errhint(
				 "Name it in CREATE TRIGGER, or call stream_ring.publish instead.")));

	trigger = data->tg_trigger->tgisinternal ? truncate_row_trigger(data)
											 : data->tg_trigger;
	if (trigger == NULL || capture_trigger_is_distributed(trigger))
		return PointerGetDatum(NULL);

	capture.data = data;
	capture.rel = data->tg_relation;
	capture.plan = capture_plan_acquire(capture.rel, trigger);
	PG_TRY();
	{
		/* Only a copy that is being filled gets a shard's rows that way. */
		if (capture.plan->shard[0] == '\0' || !IsLogicalWorker())
		{
			open_stream(&capture, fcinfo->flinfo);
			capture_change(&capture);
			stream_close(&capture.stream);
		}
	}
	PG_FINALLY();
	{
		capture_plan_release();
	}
	PG_END_TRY();

	return PointerGetDatum(NULL);
}
