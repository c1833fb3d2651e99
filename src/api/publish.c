/*
 * publish.c
 *	  The SQL functions that publish.
 */
#include "postgres.h"

#include "api/args.h"
#include "api/payload.h"
#include "stream/commit.h"
#include "stream/pending.h"

PG_FUNCTION_INFO_V1(sr_publish);
PG_FUNCTION_INFO_V1(sr_publish_batch);
PG_FUNCTION_INFO_V1(sr_last_published_seq);

static void
make_id(const Stream *stream, Value value, HashedId *id)
{
	uint32 bytes;
	const char *text = payload_label(stream->name, value, "dedupe_id", &bytes);

	if (text != NULL)
		dedupe_make_id(text, bytes, id);
	else
		memset(id, 0, sizeof(*id));
}

Datum
sr_publish(PG_FUNCTION_ARGS)
{
	Stream stream;
	Event event = {0};
	HashedId id;

	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	payload_from_value(&stream, payload_argument(fcinfo, 1), &event);
	if (!PG_ARGISNULL(2))
		event.key = payload_label(stream.name, payload_argument(fcinfo, 2),
								  "key", &event.key_bytes);
	if (!PG_ARGISNULL(3))
		make_id(&stream, payload_argument(fcinfo, 3), &id);
	pending_publish(&stream, &event, PG_ARGISNULL(3) ? NULL : &id, 1);
	stream_close(&stream);
	PG_RETURN_VOID();
}

/* An array with one element per payload.  False if it was not given. */
static bool
parallel_array(FunctionCallInfo fcinfo, int arg, const char *name,
			   const Stream *stream, int count, Values *values)
{
	if (PG_ARGISNULL(arg))
		return false;
	if (!payload_json_labels(stream->name, payload_argument(fcinfo, arg), name,
							 values))
		payload_elements(stream->name, payload_argument(fcinfo, arg), name,
						 values);
	if (values->count != count)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("batch for stream \"%s\" has %d payloads but %d %s",
					stream->name, count, values->count, name),
			 errhint(
				 "Give one for each payload; use NULL where there is none.")));
	return true;
}

Datum
sr_publish_batch(PG_FUNCTION_ARGS)
{
	Stream stream;
	Event *events;
	HashedId *ids = NULL;
	Values values;
	int count;

	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	arg_require(fcinfo, 1, "payloads");
	count = payload_batch(&stream, payload_argument(fcinfo, 1), &events);
	if (parallel_array(fcinfo, 2, "keys", &stream, count, &values))
		for (int i = 0; i < count; i++)
			events[i].key = payload_label(stream.name, ValuesAt(&values, i),
										  "key", &events[i].key_bytes);
	if (parallel_array(fcinfo, 3, "dedupe_ids", &stream, count, &values))
	{
		ids = MemoryContextAllocHuge(CurrentMemoryContext,
									 (count + 1) * sizeof(HashedId));
		for (int i = 0; i < count; i++)
			make_id(&stream, ValuesAt(&values, i), &ids[i]);
	}
	if (count > 0)
		count = pending_publish(&stream, events, ids, count);
	stream_close(&stream);
	PG_RETURN_INT32(count);
}

Datum
sr_last_published_seq(PG_FUNCTION_ARGS)
{
	Stream stream;
	int64 seq;

	arg_stream(fcinfo, &stream, STREAM_OBSERVE);
	seq = commit_last_published(&stream);
	stream_close(&stream);
	if (seq == 0)
		PG_RETURN_NULL();
	PG_RETURN_INT64(seq);
}
