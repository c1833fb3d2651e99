/*
 * capture.c
 *	  The trigger function that publishes a table's changes.
 *
 * Each changed row becomes one event, and so does a TRUNCATE.  A row is never
 * passed over: it is published, or meets the stream's policy, or fails the
 * write.  All of this runs as the writer, whose rights on the stream do not
 * matter; capture_create.c has checked those of the trigger's creator.
 *
 * Whatever a row allocates is freed before the next one.
 */
#include "postgres.h"

#include "commands/trigger.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/json.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "capture/plan.h"
#include "capture/row_json_settings.h"
#include "relation/lifecycle.h"
#include "publish/pending.h"

/* One firing of a trigger. */
typedef struct Capture
{
	CapturePlan *plan;
	Relation rel;
	Stream stream;
} Capture;

/* A private position in a transition table, which other triggers read too. */
typedef struct TransitionScan
{
	Tuplestorestate *rows; /* NULL: no table, so every row is NULL */
	int read_pointer;
	TupleTableSlot *slot;
} TransitionScan;

PG_FUNCTION_INFO_V1(sr_capture);

/* A copy of the row with its virtual columns computed. */
static RowValues
with_virtual_columns(Capture *capture, TupleTableSlot *slot)
{
	int count = slot->tts_tupleDescriptor->natts;
	RowValues row = {palloc(count * sizeof(Datum)),
					 palloc(count * sizeof(bool))};
	ExprContext *econtext = CreateStandaloneExprContext();
	int level = pin_settings(SETTINGS_STYLES);
	ListCell *cell;

	memcpy(row.values, slot->tts_values, count * sizeof(Datum));
	memcpy(row.nulls, slot->tts_isnull, count * sizeof(bool));

	/* The results, and econtext, go with the row's memory context. */
	econtext->ecxt_scantuple = slot;
	slot->tts_tableOid = RelationGetRelid(capture->rel);
	foreach(cell, capture->plan->virtual_columns)
	{
		VirtualColumn *column = lfirst(cell);

		row.values[column->index] = ExecEvalExprSwitchContext(
			column->expression, econtext, &row.nulls[column->index]);
	}
	unpin_settings(level);
	return row;
}

static RowValues
row_values(Capture *capture, TupleTableSlot *slot)
{
	slot_getallattrs(slot);
	if (capture->plan->virtual_columns != NIL)
		return with_virtual_columns(capture, slot);
	return (RowValues){slot->tts_values, slot->tts_isnull};
}

static void
begin_event(Capture *capture, JsonWriter *out, const char *op)
{
	*out = (JsonWriter){.max_bytes = MAX_PAYLOAD_BYTES,
						.strict = capture->plan->strict,
						.depth = 1};
	initStringInfo(&out->buf);
	json_write_text(out, "{\"op\":\"");
	json_write_text(out, op);
	json_write_text(out, "\",");
	json_write_text(out, capture->plan->table);
}

/* Writes the member "new" or "old", and the names of any stringified columns.
 */
static void
write_row_member(Capture *capture, JsonWriter *out, const char *name,
				 RowValues row)
{
	List *stringified = NIL;
	ListCell *cell;

	json_write_text(out, ",\"");
	json_write_text(out, name);
	json_write_text(out, "\":");
	json_write_row(out, capture->plan->row, row, &stringified);

	if (stringified == NIL)
		return;
	appendStringInfo(&out->buf, ",\"%s_stringified\":[", name);
	foreach(cell, stringified)
	{
		if (foreach_current_index(cell) > 0)
			json_write_char(out, ',');
		escape_json(&out->buf, lfirst(cell));
	}
	json_write_char(out, ']');
}

/* Keys are in UTC, so that one row has one key whoever writes it. */
static void
publish_event(Capture *capture, JsonWriter *out, const RowValues *keyed_row)
{
	Event event = {0};

	json_write_char(out, '}');
	event.payload = out->buf.data;
	event.payload_bytes = out->buf.len;

	if (keyed_row != NULL)
	{
		JsonWriter key = {.max_bytes = MAX_KEY_BYTES, .utc = true};

		initStringInfo(&key.buf);
		if (json_write_key(&key, capture->plan->key, *keyed_row))
		{
			event.key = key.buf.data;
			event.key_bytes = key.buf.len;
		}
	}
	pending_capture(&capture->stream, &event, NULL, 0);
}

/* Either row may be NULL.  The key is the new row's, if there is one. */
static void
capture_row(Capture *capture, const char *op, TupleTableSlot *old_slot,
			TupleTableSlot *new_slot)
{
	JsonWriter out;
	RowValues new_row;
	RowValues old_row;

	Assert(old_slot != NULL || new_slot != NULL);
	begin_event(capture, &out, op);
	if (new_slot != NULL)
	{
		new_row = row_values(capture, new_slot);
		write_row_member(capture, &out, "new", new_row);
	}
	if (old_slot != NULL)
	{
		old_row = row_values(capture, old_slot);
		write_row_member(capture, &out, "old", old_row);
	}
	publish_event(capture, &out, new_slot != NULL ? &new_row : &old_row);
}

/* Truncating a partition leaves the rest of its root, so the event names it. */
static void
capture_truncate(Capture *capture)
{
	JsonWriter out;

	begin_event(capture, &out, "TRUNCATE");
	if (capture->plan->partition != NULL)
		appendStringInfo(&out.buf, ",\"partition\":{%s}",
						 capture->plan->partition);
	publish_event(capture, &out, NULL);
}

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
capture_tables(Capture *capture, const char *op, Tuplestorestate *old_rows,
			   Tuplestorestate *new_rows)
{
	MemoryContext row_context =
		AllocSetContextCreate(CurrentMemoryContext, "stream_ring captured row",
							  ALLOCSET_DEFAULT_SIZES);
	TransitionScan old_scan = begin_scan(capture, old_rows);
	TransitionScan new_scan = begin_scan(capture, new_rows);

	for (;;)
	{
		TupleTableSlot *old_slot = next_row(&old_scan);
		TupleTableSlot *new_slot = next_row(&new_scan);
		MemoryContext caller_context;

		if (old_slot == NULL && new_slot == NULL)
			break;
		CHECK_FOR_INTERRUPTS();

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
capture_update_tables(Capture *capture, Tuplestorestate *old_rows,
					  Tuplestorestate *new_rows)
{
	if (old_rows == NULL ||
		tuplestore_tuple_count(old_rows) == tuplestore_tuple_count(new_rows))
		capture_tables(capture, "UPDATE", old_rows, new_rows);
	else
	{
		capture_tables(capture, "DELETE", old_rows, NULL);
		capture_tables(capture, "INSERT", NULL, new_rows);
	}
}

static void
capture_change(Capture *capture, TriggerData *data)
{
	bool one_row = TRIGGER_FIRED_FOR_ROW(data->tg_event);

	switch (data->tg_event & TRIGGER_EVENT_OPMASK)
	{
		case TRIGGER_EVENT_INSERT:
			if (one_row)
				capture_row(capture, "INSERT", NULL, data->tg_trigslot);
			else
				capture_tables(capture, "INSERT", NULL, data->tg_newtable);
			break;
		case TRIGGER_EVENT_UPDATE:
			if (one_row)
				capture_row(capture, "UPDATE", data->tg_trigslot,
							data->tg_newslot);
			else
				capture_update_tables(capture, data->tg_oldtable,
									  data->tg_newtable);
			break;
		case TRIGGER_EVENT_DELETE:
			if (one_row)
				capture_row(capture, "DELETE", data->tg_trigslot, NULL);
			else
				capture_tables(capture, "DELETE", data->tg_oldtable, NULL);
			break;
		case TRIGGER_EVENT_TRUNCATE:
			capture_truncate(capture);
			break;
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
	Capture capture;

	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(
			ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg("stream_ring.capture can only be called as a trigger"),
			 errhint(
				 "Name it in CREATE TRIGGER, or call stream_ring.publish instead.")));

	capture.rel = data->tg_relation;
	capture.plan = capture_plan_acquire(capture.rel, data->tg_trigger);
	PG_TRY();
	{
		open_stream(&capture, fcinfo->flinfo);
		capture_change(&capture, data);
		stream_close(&capture.stream);
	}
	PG_FINALLY();
	{
		capture_plan_release();
	}
	PG_END_TRY();

	return PointerGetDatum(NULL);
}
