/*
 * event_rows.c
 *	  Events as rows.
 */
#include "postgres.h"

#include "util/compat.h"
#include "utils/timestamp.h"
#include "value/event_rows.h"
#include "value/payload.h"

void
rows_init_space(RowSpace *space)
{
	initStringInfo(&space->key);
	initStringInfo(&space->payload);
	initStringInfo(&space->headers);
}

static inline Datum
make_varlena(StringInfo space, const char *data, uint32 bytes)
{
	if ((Size) space->maxlen <= (Size) bytes + VARHDRSZ)
		enlargeStringInfo(space, (int) bytes + VARHDRSZ);
	SET_VARSIZE(space->data, bytes + VARHDRSZ);
	memcpy(VARDATA(space->data), data, bytes);
	return PointerGetDatum(space->data);
}

/* The columns from seq to payload, good until the next call. */
void
rows_fill(RowSpace *space, const StoredEvent *stored, Datum *values,
		  bool *nulls)
{
	const Event *event = &stored->event;

	memset(nulls, false, LEADING_COLUMNS);
	nulls[Anum_stream_seq - 1] = nulls[Anum_stream_published_at - 1] =
		stored->seq == 0;
	nulls[Anum_stream_payload - 1] = event->erased;
	values[Anum_stream_seq - 1] = Int64GetDatum(stored->seq);
	values[Anum_stream_published_at - 1] =
		TimestampTzGetDatum(stored->published_at);
	nulls[Anum_stream_key - 1] = event->key == NULL;
	values[Anum_stream_key - 1] =
		event->key ? make_varlena(&space->key, event->key, event->key_bytes)
				   : (Datum) 0;
	values[Anum_stream_payload - 1] =
		make_varlena(&space->payload, event->payload, event->payload_bytes);
}

/* The columns headers, txn and last_in_txn, good until the next call. */
void
rows_fill_trailing(RowSpace *space, const StoredEvent *stored, Datum *values,
				   bool *nulls)
{
	const Event *event = &stored->event;

	values[0] = event->headers ? make_varlena(&space->headers, event->headers,
											  event->headers_bytes)
							   : (Datum) 0;
	nulls[0] = event->headers == NULL;
	values[1] = Int64GetDatum(stored->txn);
	values[2] = BoolGetDatum(stored->last_in_txn);
	nulls[1] = stored->seq == 0;
	nulls[2] = false;
}

static void
emit_row(void *sink, const StoredEvent *stored, int64 missed)
{
	EventRows *rows = sink;
	Output *result = &rows->result;

	result->columns = rows->leading;
	rows_fill(&rows->space, stored, result->values + result->columns,
			  result->nulls + result->columns);
	result->columns += LEADING_COLUMNS;
	result_int64(result, missed);
	if (result->columns < result->desc->natts)
	{
		rows_fill_trailing(&rows->space, stored,
						   result->values + result->columns,
						   result->nulls + result->columns);
		result->columns += TRAILING_COLUMNS;
	}
	result_end_row(result);
}

/* A function's declared payload type must suit the stream. */
void
rows_check_type(const Stream *stream, TupleDesc desc, int leading)
{
	Oid stored = stream->settings.payload_type;
	Oid declared =
		TupleDescAttr(desc, leading + Anum_stream_payload - 1)->atttypid;

	if (declared != stored && !(declared == TEXTOID && stored == JSONOID))
		ereport(
			ERROR,
			(errcode(ERRCODE_DATATYPE_MISMATCH),
			 errmsg("stream \"%s\" has %s payloads, not %s", stream->name,
					payload_type_name(stored), payload_type_name(declared)),
			 stored == JSONOID
				 ? errhint("Use the function with no suffix, such as read.")
				 : errhint(
					   "Use the function that ends in _%1$s, such as read_%1$s.",
					   payload_type_name(stored))));
}

/* The caller sets the leading columns of rows->result before each event. */
void
rows_begin(EventRows *rows, FunctionCallInfo fcinfo, const Stream *stream,
		   int leading, Delivery *delivery)
{
	result_begin_set(&rows->result, fcinfo);
	rows_check_type(stream, rows->result.desc, leading);
	rows_init_space(&rows->space);
	rows->leading = leading;
	delivery->emit = emit_row;
	delivery->sink = rows;
}
