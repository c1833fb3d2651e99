/*
 * publish.c
 *	  The SQL functions that publish.
 */
#include "postgres.h"

#include "consumer/selection.h"
#include "functions/consumer_call.h"
#include "publish/pending.h"
#include "stream/append.h"
#include "value/args.h"
#include "value/event_rows.h"
#include "value/headers.h"
#include "value/label.h"

PG_FUNCTION_INFO_V1(sr_publish);
PG_FUNCTION_INFO_V1(sr_publish_batch);
PG_FUNCTION_INFO_V1(sr_last_published_seq);
PG_FUNCTION_INFO_V1(sr_pending);

static void
set_key(Event *event, Label key)
{
	event->key = key.text;
	event->key_bytes = key.bytes;
}

static void
make_id(Label label, HashedId *id)
{
	if (label.text != NULL)
		id_make(label.text, label.bytes, id);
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
		set_key(&event, label_from_value(stream.name,
										 payload_argument(fcinfo, 2), "key"));
	if (!PG_ARGISNULL(3))
		make_id(label_from_value(stream.name, payload_argument(fcinfo, 3),
								 "dedupe_id"),
				&id);
	headers_from_argument(stream.name, fcinfo, 4, &event, 1, false);
	pending_publish(&stream, &event, PG_ARGISNULL(3) ? NULL : &id, 1);
	stream_close(&stream);
	PG_RETURN_VOID();
}

/* An array with one element per payload, or NULL if it was not given. */
static Label *
parallel_array(FunctionCallInfo fcinfo, int arg, const char *name,
			   const Stream *stream, int count)
{
	Label *labels;
	int given;

	if (PG_ARGISNULL(arg))
		return NULL;
	given =
		label_batch(stream->name, payload_argument(fcinfo, arg), name, &labels);
	if (given != count)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("batch for stream \"%s\" has %d payloads but %d %s",
					stream->name, count, given, name),
			 errhint(
				 "Give one for each payload; use NULL where there is none.")));
	return labels;
}

Datum
sr_publish_batch(PG_FUNCTION_ARGS)
{
	Stream stream;
	Event *events;
	HashedId *ids = NULL;
	Label *labels;
	int count;

	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	arg_require(fcinfo, 1, "payloads");
	count = payload_batch(&stream, payload_argument(fcinfo, 1), &events);
	labels = parallel_array(fcinfo, 2, "keys", &stream, count);
	for (int i = 0; labels != NULL && i < count; i++)
		set_key(&events[i], labels[i]);
	labels = parallel_array(fcinfo, 3, "dedupe_ids", &stream, count);
	if (labels != NULL)
	{
		ids = MemoryContextAllocHuge(CurrentMemoryContext,
									 (count + 1) * sizeof(HashedId));
		for (int i = 0; i < count; i++)
			make_id(labels[i], &ids[i]);
	}
	headers_from_argument(stream.name, fcinfo, 4, events, count, true);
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
	seq = append_last_published(&stream);
	stream_close(&stream);
	if (seq == 0)
		PG_RETURN_NULL();
	PG_RETURN_INT64(seq);
}

typedef struct PendingRows
{
	Delivery delivery;
	Filter *filter; /* may be NULL */
} PendingRows;

/* A pending event has no number and no time yet. */
static void
emit_pending(void *sink, const Event *event, bool last)
{
	const PendingRows *rows = sink;
	StoredEvent pending = {*event, .last_in_txn = last};
	EventView view =
		rows->filter ? filter_judge(rows->filter, event) : VIEW_AS_PUBLISHED;

	if (view == VIEW_NOTHING)
		return;
	if (event_has_facts(event))
		facts_show(&pending.event, view);
	rows->delivery.emit(rows->delivery.sink, &pending, 0);
}

/* Needs SELECT, since captured rows may show what their writer may not read. */
Datum
sr_pending(PG_FUNCTION_ARGS)
{
	Call call;
	EventRows rows;
	PendingRows pending = {0};

	if (PG_NARGS() == 1 || PG_ARGISNULL(1))
		arg_stream(fcinfo, &call.stream, STREAM_READ);
	else
	{
		begin_call(&call, fcinfo, USE_WATCH);
		pending.filter = selection_filter(&call.consumer);
		consumer_close(&call.consumer);
	}
	rows_begin(&rows, fcinfo, &call.stream, 0, &pending.delivery);
	pending_list(&call.stream, emit_pending, &pending);
	stream_close(&call.stream);
	return (Datum) 0;
}
