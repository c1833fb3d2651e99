/*
 * rows.c
 *	  Events as rows.
 */
#include "postgres.h"

#include "api/payload.h"
#include "api/rows.h"
#include "utils/timestamp.h"

#include "compat.h"

void
rows_init_space(RowSpace *space)
{
	initStringInfo(&space->key);
	initStringInfo(&space->payload);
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

/* The columns of a stream's relation, good until the next call. */
void
rows_fill(RowSpace *space, const Reader *reader, Datum *values, bool *nulls)
{
	const Event *event = &reader->event;

	memset(nulls, false, Natts_stream);
	values[Anum_stream_seq - 1] = Int64GetDatum(reader->seq);
	values[Anum_stream_published_at - 1] =
		TimestampTzGetDatum(reader->published_at);
	nulls[Anum_stream_key - 1] = event->key == NULL;
	values[Anum_stream_key - 1] =
		event->key ? make_varlena(&space->key, event->key, event->key_bytes)
				   : (Datum) 0;
	values[Anum_stream_payload - 1] =
		make_varlena(&space->payload, event->payload, event->payload_bytes);
}

static void
emit_row(void *sink, const Reader *reader, int64 missed)
{
	EventRows *rows = sink;
	Output *result = &rows->result;

	if (rows->lease != NULL)
	{
		result_int64(result, rows->lease->id);
		result_add(result, Int32GetDatum(rows->lease->attempt), true);
	}
	rows_fill(&rows->space, reader, result->values + result->columns,
			  result->nulls + result->columns);
	result->columns += Natts_stream;
	result_int64(result, missed);
	result_end_row(result);
}

/* A function's declared payload type must suit the stream. */
void
rows_check_type(const Stream *stream, TupleDesc desc)
{
	Oid stored = stream->settings.payload_type;
	Oid declared = TupleDescAttr(desc, desc->natts - 2)->atttypid;

	if (declared != stored && !(declared == TEXTOID && stored == JSONOID))
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 errmsg("stream \"%s\" has %s payloads, not %s", stream->name,
						payload_type_name(stored), payload_type_name(declared)),
				 stored == JSONOID
					 ? errhint("Use read, consume or claim.")
					 : errhint("Use read_%1$s, consume_%1$s or claim_%1$s.",
							   payload_type_name(stored))));
}

void
rows_begin(EventRows *rows, FunctionCallInfo fcinfo, const Stream *stream,
		   const Lease *lease, Delivery *delivery)
{
	result_begin_set(&rows->result, fcinfo);
	rows_check_type(stream, rows->result.desc);
	rows_init_space(&rows->space);
	rows->lease = lease;
	delivery->emit = emit_row;
	delivery->sink = rows;
}
