/*
 * event.c
 *	  A row, or a change to one, as an event.
 *
 * Everything is allocated in the current memory context, which the caller
 * resets after each row.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "capture/event.h"
#include "executor/executor.h"
#include "format/origin.h"
#include "port/pg_bitutils.h"
#include "publish/session_headers.h"
#include "row_json/row_json_settings.h"
#include "storage/facts.h"
#include "util/compat.h"
#include "util/subtransaction.h"
#include "utils/datum.h"
#include "utils/json.h"

#define HASH_FACTOR UINT64CONST(0x9E3779B97F4A7C15)

/* The computing of one virtual column. */
typedef struct Computation
{
	const VirtualColumn *column;
	ExprContext *econtext;
	RowValues row;
} Computation;

/* For subtransaction_attempt. */
static void
compute(void *arg)
{
	Computation *work = arg;
	int index = work->column->index;

	work->row.values[index] = ExecEvalExprSwitchContext(
		work->column->expression, work->econtext, &work->row.nulls[index]);
}

/*
 * Copies the row from its slot, with its virtual columns computed.  The server
 * does not compute them for a write, so an error makes the column null.
 */
static void
load_with_virtual_columns(CapturedRow *row, const CapturePlan *plan,
						  Relation rel, TupleTableSlot *slot)
{
	int count = slot->tts_tupleDescriptor->natts;
	Computation work = {
		.econtext = CreateStandaloneExprContext(),
		.row = {palloc(count * sizeof(Datum)), palloc(count * sizeof(bool))}};
	int level = pin_settings(SETTINGS_STYLES);
	ListCell *cell;

	memcpy(work.row.values, slot->tts_values, count * sizeof(Datum));
	memcpy(work.row.nulls, slot->tts_isnull, count * sizeof(bool));

	/* The results, and econtext, go with the row's memory context. */
	work.econtext->ecxt_scantuple = slot;
	slot->tts_tableOid = RelationGetRelid(rel);
	foreach(cell, plan->virtual_columns)
	{
		work.column = lfirst(cell);
		if (work.column->expression != NULL &&
			subtransaction_attempt(compute, &work))
			continue;
		work.row.nulls[work.column->index] = true;
		row->failed = lappend(
			row->failed,
			NameStr(TupleDescAttr(RelationGetDescr(rel), work.column->index)
						->attname));
	}
	unpin_settings(level);
	row->values = work.row;
}

static inline uint64
hash_word(uint64 hash, uint64 word)
{
	hash = (hash ^ word) * HASH_FACTOR;
	return hash ^ (hash >> 29);
}

/* Every row pays for this, so it is a good deal lighter than hash_bytes. */
static inline uint64
hash_data(uint64 hash, const char *data, size_t bytes)
{
	uint64 word;

	hash = hash_word(hash, bytes);
	for (; bytes >= sizeof(word); data += sizeof(word), bytes -= sizeof(word))
	{
		memcpy(&word, data, sizeof(word));
		hash = hash_word(hash, word);
	}
	for (word = 0; bytes > 0; bytes--)
		word = word << 8 | (uint8) *data++;
	return hash_word(hash, word);
}

/*
 * Fetches a TOASTed column once, for all that is done with the row.  Returns
 * false, and leaves it, if the row is too large for any event.
 */
static bool
expand_column(CapturedRow *row, TupleTableSlot *slot, int index,
			  size_t *expanded_bytes)
{
	size_t values_bytes = slot->tts_tupleDescriptor->natts * sizeof(Datum);

	*expanded_bytes += toast_raw_datum_size(row->values.values[index]);
	if (*expanded_bytes > MAX_PAYLOAD_BYTES)
		return false;
	if (row->values.values == slot->tts_values)
		row->values.values =
			memcpy(palloc(values_bytes), slot->tts_values, values_bytes);
	row->values.values[index] =
		PointerGetDatum(PG_DETOAST_DATUM(row->values.values[index]));
	return true;
}

/*
 * Hashes a value as the heap has it.  Only capture_table's trigger can go by
 * that, since it alone reports its table's rows, and gets each from the heap.
 */
static uint64
hash_stored(uint64 hash, Pointer value)
{
	struct varatt_external pointer;

	if (!VARATT_IS_EXTERNAL_ONDISK(value))
		return hash_data(hash, VARDATA_ANY(value), VARSIZE_ANY_EXHDR(value));
	VARATT_EXTERNAL_GET_POINTER(pointer, value);
	return hash_word(hash,
					 (uint64) pointer.va_rawsize << 32 | pointer.va_valueid);
}

/* The same for one row version, whether it comes from the heap or not. */
static uint64
image_of(CapturedRow *row, const CapturePlan *plan, TupleTableSlot *slot)
{
	size_t expanded_bytes = 0;
	uint64 hash = 1;
	ListCell *cell;

	for (int i = 0; i < plan->column_count; i++)
	{
		const PlanColumn *column = &plan->columns[i];
		Datum value = row->values.values[column->index];

		if (row->values.nulls[column->index])
			hash = hash_word(hash, HASH_FACTOR);
		else if (column->by_value)
			hash = hash_word(hash, value);
		else if (column->length > 0)
			hash = hash_data(hash, DatumGetPointer(value), column->length);
		else if (plan->fetches_late)
			hash = hash_stored(hash, DatumGetPointer(value));
		else if (!(VARATT_IS_EXTERNAL(DatumGetPointer(value)) ||
				   VARATT_IS_COMPRESSED(DatumGetPointer(value))) ||
				 expand_column(row, slot, column->index, &expanded_bytes))
		{
			Pointer data = DatumGetPointer(row->values.values[column->index]);

			hash = hash_data(hash, VARDATA_ANY(data), VARSIZE_ANY_EXHDR(data));
		}
	}

	/* A reader that filters can tell rows apart by these, captured or not. */
	foreach(cell, plan->uncaptured_headers)
	{
		int index = lfirst_int(cell) - 1;
		Form_pg_attribute column =
			TupleDescAttr(slot->tts_tupleDescriptor, index);

		hash = hash_word(hash, row->values.nulls[index]
								   ? HASH_FACTOR
								   : datum_image_hash(row->values.values[index],
													  column->attbyval,
													  column->attlen));
	}
	return hash | 1;
}

/* Takes a row from a slot.  It has no key until captured_row_find_key. */
void
captured_row_read(CapturedRow *row, const CapturePlan *plan, Relation rel,
				  TupleTableSlot *slot)
{
	slot_getallattrs(slot);
	row->failed = NIL;
	if (plan->virtual_columns != NIL)
		load_with_virtual_columns(row, plan, rel, slot);
	else
		row->values = (RowValues){slot->tts_values, slot->tts_isnull};
	row->image = 0;
	row->key = NULL;
	row->key_bytes = 0;
}

/* The same for a row that changes, whose image puts the change in order. */
void
captured_row_load(CapturedRow *row, const CapturePlan *plan, Relation rel,
				  TupleTableSlot *slot)
{
	captured_row_read(row, plan, rel, slot);
	row->image = image_of(row, plan, slot);
}

/* Keys are in UTC, so that one row has one key whoever writes it. */
void
captured_row_find_key(CapturedRow *row, const CapturePlan *plan)
{
	JsonWriter key = {.max_bytes = MAX_KEY_BYTES, .utc = true};

	initStringInfo(&key.buf);
	if (json_write_key(&key, plan->key, row->values))
	{
		row->key = key.buf.data;
		row->key_bytes = key.buf.len;
	}
}

/* An UPDATE leaves a TOASTed value that it does not set exactly as it was. */
static inline bool
is_stored_alike(Pointer a, Pointer b)
{
	return (VARATT_IS_EXTERNAL(a) || VARATT_IS_COMPRESSED(a)) &&
		   VARSIZE_ANY(a) == VARSIZE_ANY(b) &&
		   memcmp(a, b, VARSIZE_ANY(a)) == 0;
}

/* Compares bytes, so 1.0 differs from 1.00, as it does in an event. */
static inline bool
column_differs(const CapturedRow *a, const CapturedRow *b, int index,
			   bool by_value, int length)
{
	if (a->values.nulls[index] || b->values.nulls[index])
		return a->values.nulls[index] != b->values.nulls[index];
	if (length == -1 &&
		is_stored_alike(DatumGetPointer(a->values.values[index]),
						DatumGetPointer(b->values.values[index])))
		return false;
	return !datum_image_eq(a->values.values[index], b->values.values[index],
						   by_value, length);
}

/* Whether two rows of the table differ in any of these columns. */
bool
captured_rows_differ(Relation rel, List *attnums, const CapturedRow *a,
					 const CapturedRow *b)
{
	ListCell *cell;

	foreach(cell, attnums)
	{
		Form_pg_attribute column =
			TupleDescAttr(RelationGetDescr(rel), lfirst_int(cell) - 1);

		if (column_differs(a, b, column->attnum - 1, column->attbyval,
						   column->attlen))
			return true;
	}
	return false;
}

/* Writes a payload's head, and returns an event with that origin. */
static inline Event
begin_event(JsonWriter *out, EventOp op, const char *table, bool strict)
{
	*out = (JsonWriter){
		.max_bytes = MAX_PAYLOAD_BYTES, .strict = strict, .depth = 1};
	initStringInfo(&out->buf);
	json_write_text(out, origin_opening(op));
	json_write_text(out, table);
	Assert(out->buf.len <= MAX_HEAD_BYTES);
	return (Event){.op = op, .head_bytes = (uint16) out->buf.len};
}

/* Writes a member such as "new_stringified", if it has any names to list. */
static inline void
write_names(JsonWriter *out, const char *row, const char *what, List *names)
{
	ListCell *cell;

	if (names == NIL)
		return;
	appendStringInfo(&out->buf, ",\"%s_%s\":[", row, what);
	foreach(cell, names)
	{
		if (foreach_current_index(cell) > 0)
			json_write_char(out, ',');
		escape_json(&out->buf, lfirst(cell));
	}
	json_write_char(out, ']');
}

/*
 * Writes a member such as "new" or "old", and names the columns that are not as
 * usual.
 */
static void
write_row_member(JsonWriter *out, const CapturePlan *plan, const char *name,
				 const CapturedRow *row, const bool *wanted)
{
	List *stringified = NIL;

	json_write_text(out, ",\"");
	json_write_text(out, name);
	json_write_text(out, "\":");
	json_write_row(out, plan->row, row->values, wanted, &stringified);
	write_names(out, name, "stringified", stringified);
	write_names(out, name, "failed", row->failed);
}

/* Ends the payload, and gives the event the key and the headers of a row. */
static void
finish_event(Event *event, JsonWriter *out, const CapturePlan *plan,
			 const CapturedRow *row)
{
	if (unlikely(plan->shard[0] != '\0'))
		json_write_text(out, plan->shard);
	json_write_char(out, '}');
	event->key = row->key;
	event->key_bytes = row->key_bytes;
	event->payload = out->buf.data;
	event->payload_bytes = out->buf.len;
	if (plan->header_attnums != NIL)
	{
		struct varlena *headers =
			row_to_flat_jsonb(plan->headers, row->values, MAX_HEADERS_BYTES);

		event->headers = VARDATA(headers);
		event->headers_bytes = VARSIZE(headers) - VARHDRSZ;
	}
}

/*
 * The columns that an old row is to have, of those that are wanted (NULL: all).
 * Where there is no key, only the whole row says which row is meant.
 */
static const bool *
columns_of_old(const CapturePlan *plan, const bool *wanted, bool has_key)
{
	bool *both;
	int count = 0;

	if (plan->old_columns == NULL || !has_key)
		return wanted;
	if (wanted == NULL)
		return plan->old_columns;
	for (int i = 0; i < plan->column_count; i++)
		count = Max(count, plan->columns[i].index + 1);
	both = palloc(count * sizeof(bool));
	for (int i = 0; i < count; i++)
		both[i] = wanted[i] && plan->old_columns[i];
	return both;
}

/* A backfill's row.  table is plan->table, and then any addressee. */
Event
event_of_read(const CapturePlan *plan, const char *table,
			  const CapturedRow *row)
{
	JsonWriter out;
	Event event = begin_event(&out, OP_READ, table, plan->strict);

	write_row_member(&out, plan, "new", row, NULL);
	finish_event(&event, &out, plan, row);
	return event;
}

/* An INSERT or a DELETE. */
Event
event_of_row(const CapturePlan *plan, EventOp op, const CapturedRow *row,
			 bool key_changed)
{
	JsonWriter out;
	Event event = begin_event(&out, op, plan->table, plan->strict);

	if (op == OP_DELETE)
		write_row_member(&out, plan, "old", row,
						 columns_of_old(plan, NULL, row->key != NULL));
	else
		write_row_member(&out, plan, "new", row, NULL);
	if (key_changed)
		json_write_text(&out, ",\"key_changed\":true");
	finish_event(&event, &out, plan, row);
	return event;
}

/* Marks the captured columns that differ, and returns whether any does. */
static bool
find_changed(bool *changed, const CapturePlan *plan, const CapturedRow *old_row,
			 const CapturedRow *new_row)
{
	bool any = false;

	for (int i = 0; i < plan->column_count; i++)
	{
		const PlanColumn *column = &plan->columns[i];

		changed[column->index] = column_differs(
			old_row, new_row, column->index, column->by_value, column->length);
		any |= changed[column->index];
	}
	return any;
}

/* Writes the member that names the columns which differ. */
static void
write_changed(JsonWriter *out, const CapturePlan *plan, const bool *changed)
{
	json_write_text(out, ",\"changed\":[");
	for (int i = 0; i < plan->column_count; i++)
	{
		if (!changed[plan->columns[i].index])
			continue;
		if (out->buf.data[out->buf.len - 1] != '[')
			json_write_char(out, ',');
		json_write_text(out, plan->columns[i].name);
	}
	json_write_char(out, ']');
}

/*
 * The columns that only_changed sends: those, and the key's.  Where there is no
 * key, only the whole row says which row is meant, and the result is NULL.
 */
static bool *
changed_and_key(const CapturePlan *plan, const bool *changed, int count,
				const CapturedRow *row)
{
	bool *wanted;
	ListCell *cell;

	if (row->key == NULL)
		return NULL;
	wanted =
		memcpy(palloc(count * sizeof(bool)), changed, count * sizeof(bool));
	foreach(cell, plan->key_attnums)
		wanted[lfirst_int(cell) - 1] = true;
	return wanted;
}

/*
 * The members of the old row's headers that an UPDATE has changed, or NULL if
 * there are none.  *had_events is false if they were too large for any event.
 */
static Jsonb *
changed_headers(const CapturePlan *plan, const CapturedRow *old_row,
				const CapturedRow *new_row, bool *had_events)
{
	Jsonb *old = (Jsonb *) row_to_flat_jsonb(plan->headers, old_row->values,
											 MAX_HEADERS_BYTES);
	Jsonb *new = (Jsonb *) row_to_flat_jsonb(plan->headers, new_row->values,
											 MAX_HEADERS_BYTES);
	Jsonb *changed = json_differing(&old->root, &new->root);

	*had_events = VARSIZE(old) - VARHDRSZ <= MAX_HEADERS_BYTES;
	return JB_ROOT_COUNT(changed) > 0 ? changed : NULL;
}

/* Facts go around all of an event's headers, so the session's come first. */
static void
add_session_headers(Event *event)
{
	if (session_headers_are_set())
		session_headers_add(event, 1);
}

/*
 * An UPDATE that keeps its key.  old_row is NULL for a statement trigger
 * without OLD TABLE.  Returns false if skip_unchanged wants no event.
 *
 * If it changes the row's headers, it is an INSERT or a DELETE to some readers.
 * Those have whole rows, so under only_changed it carries these as well.
 */
bool
event_of_update(Event *event, const CapturePlan *plan, Relation rel,
				const CapturedRow *old_row, const CapturedRow *new_row)
{
	int count = RelationGetNumberOfAttributes(rel);
	bool headers_differ =
		old_row != NULL && plan->header_attnums != NIL &&
		captured_rows_differ(rel, plan->header_attnums, old_row, new_row);
	bool had_events = true;
	Jsonb *moved_from =
		headers_differ ? changed_headers(plan, old_row, new_row, &had_events)
					   : NULL;
	bool *changed = NULL;
	bool *wanted = NULL;
	JsonWriter out;

	if (old_row != NULL &&
		(plan->managed || plan->skip_unchanged || plan->only_changed))
	{
		changed = palloc0(count * sizeof(bool));
		if (!find_changed(changed, plan, old_row, new_row) &&
			plan->skip_unchanged && !headers_differ)
			return false;
		if (plan->only_changed)
			wanted = changed_and_key(plan, changed, count, new_row);
	}

	*event = begin_event(&out, OP_UPDATE, plan->table, plan->strict);
	write_row_member(&out, plan, "new", new_row, wanted);
	if (old_row != NULL)
		write_row_member(&out, plan, "old", old_row,
						 columns_of_old(plan, wanted, new_row->key != NULL));
	if (changed != NULL)
		write_changed(&out, plan, changed);
	if (moved_from != NULL && wanted != NULL)
	{
		write_row_member(&out, plan, "whole_new", new_row, NULL);
		write_row_member(&out, plan, "whole_old", old_row, plan->old_columns);
	}
	finish_event(event, &out, plan, new_row);
	if (moved_from == NULL)
		return true;
	add_session_headers(event);
	if (event->headers_bytes <= MAX_HEADERS_BYTES)
		facts_add_move(event, had_events ? moved_from : NULL, wanted != NULL);
	return true;
}

/*
 * An event about a whole table, or the rows that meet a condition.  Each of the
 * further members follows a comma.  scope is what scope_of_condition has made
 * of the condition, or NULL.
 */
Event
event_of_some_rows(EventOp op, const char *table, const char *members,
				   Jsonb *scope)
{
	JsonWriter out;
	Event event = begin_event(&out, op, table, false);
	Event plain;

	json_write_text(&out, members);
	json_write_char(&out, '}');
	event.payload = out.buf.data;
	event.payload_bytes = out.buf.len;
	add_session_headers(&event);
	plain = event;
	facts_add_table(&event, scope);
	if (event.headers_bytes <= MAX_HEADERS_BYTES)
		return event;

	/* If the scope does not fit in the headers, every reader gets the event. */
	facts_add_table(&plain, NULL);
	return plain;
}
