/*
 * deliver.c
 *	  Handing out events from a position, within limits, with gaps reported.
 *
 * An event that is evicted after a consumer got it, but before its ack, is
 * not lost.  consume writes no row, and the ack may come through another
 * backend, so a small table in shared memory remembers each consumer's last
 * delivery.  Where it has forgotten, such events count as lost.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/shmem.h"
#include "storage/spin.h"
#include "stream/catalog.h"
#include "stream/deliver.h"
#include "stream/upkeep.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "json_string.h"

#define REMEMBERED_DELIVERIES 16384

typedef struct Delivered
{
	StreamKey stream;
	uint64 consumer; /* a hash of its name */
	int64 after_seq;
	int64 first_seq;
	int64 last_seq;
	int64 missed;
	int64 missed_before_first;
} Delivered;

typedef struct DeliveredSlot
{
	slock_t mutex;
	Delivered delivered;
} DeliveredSlot;

static DeliveredSlot *deliveries;

void
deliver_request_shmem(void)
{
	RequestAddinShmemSpace(REMEMBERED_DELIVERIES * sizeof(DeliveredSlot));
}

void
deliver_init_shmem(void)
{
	bool found;

	deliveries =
		ShmemInitStruct("stream_ring deliveries",
						REMEMBERED_DELIVERIES * sizeof(DeliveredSlot), &found);
	for (int i = 0; !found && i < REMEMBERED_DELIVERIES; i++)
	{
		deliveries[i] = (DeliveredSlot){0};
		SpinLockInit(&deliveries[i].mutex);
	}
}

static DeliveredSlot *
delivered_slot(const Stream *stream, const char *consumer, Delivered *key)
{
	key->stream = (StreamKey){MyDatabaseId, stream->relid};
	key->consumer = hash_bytes_extended((const unsigned char *) consumer,
										(int) strlen(consumer), stream->relid);
	return &deliveries[(key->consumer + MyDatabaseId) % REMEMBERED_DELIVERIES];
}

/* A consumer that is moved by hand has not dealt with its last delivery. */
void
deliver_forget(const Stream *stream, const char *consumer)
{
	Delivered key;
	DeliveredSlot *slot = delivered_slot(stream, consumer, &key);

	SpinLockAcquire(&slot->mutex);
	if (slot->delivered.consumer == key.consumer)
		slot->delivered.last_seq = 0;
	SpinLockRelease(&slot->mutex);
}

/* What was lost between acked_seq and seq, if the last delivery says. */
bool
deliver_known_loss(const View *view, const char *consumer, int64 acked_seq,
				   int64 seq, Range *loss)
{
	Delivered key;
	DeliveredSlot *slot = delivered_slot(view->stream, consumer, &key);
	Delivered last;

	SpinLockAcquire(&slot->mutex);
	last = slot->delivered;
	SpinLockRelease(&slot->mutex);

	if (memcmp(&last.stream, &key.stream, sizeof(StreamKey)) != 0 ||
		last.consumer != key.consumer || acked_seq < last.after_seq ||
		seq < last.first_seq || seq > last.last_seq)
		return false;
	if (last.missed == last.missed_before_first)
		*loss = (Range){
			acked_seq + 1, last.first_seq - 1,
			window_used(&view->window, acked_seq + 1, last.first_seq - 1)};
	else
		*loss = (Range){acked_seq + 1, seq, last.missed};
	return last.missed == last.missed_before_first ||
		   (acked_seq == last.after_seq && seq == last.last_seq);
}

/* Text becomes a string, and bytea one in its hex form. */
void
deliver_payload_as_json(StringInfo json, Oid payload_type, const Event *event)
{
	if (payload_type == JSONOID)
	{
		memcpy(json_reserve(json, (int) event->payload_bytes), event->payload,
			   event->payload_bytes);
		json->len += (int) event->payload_bytes;
	}
	else if (payload_type == TEXTOID)
		json_append_string(json, event->payload, event->payload_bytes,
						   PG_INT32_MAX);
	else
	{
		appendStringInfoString(json, "\"\\\\x");
		enlargeStringInfo(json, 2 * (int) event->payload_bytes);
		json->len += (int) hex_encode(event->payload, event->payload_bytes,
									  json->data + json->len);
		appendStringInfoChar(json, '"');
	}
}

void
deliver_require_events(const Stream *stream)
{
	if (stream->standby && !stream->settings.durable)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot read memory-only stream \"%s\" on a standby",
						stream->name),
				 errhint("Read it on the primary, or use a durable stream.")));
}

static const char *
explain_loss(const StreamSettings *settings, LossReason reason)
{
	switch (reason)
	{
		case LOSS_AGE:
			return psprintf("were evicted by retention_seconds (%g)",
							settings->retention_seconds);
		case LOSS_SIZE:
			return psprintf("were evicted by max_bytes (%s)",
							format_bytes(settings->max_bytes));
		case LOSS_COUNT:
			return psprintf("were evicted by max_events (%lld)",
							(long long) settings->max_events);
		case LOSS_DROPPED:
			return "were dropped because the stream was full";
		case LOSS_TRIM:
			return "were trimmed";
		case LOSS_RESTART:
			return "were lost at a restart, if they were published";
		case LOSS_RESTORE:
		case LOSS_REASONS:
			break;
	}
	return "were not in the dump that the stream was restored from";
}

/* Raise SR001.  consumer is NULL for a reader with a position of its own. */
void
deliver_report_gap(View *view, const Range *gap, const char *consumer,
				   bool shared)
{
	const Stream *stream = view->stream;
	char *name = quote_literal_cstr(stream->name);
	LossList losses = {0};
	StringInfoData detail;

	window_losses(&view->window, gap->first, gap->last, gap->count, &losses);
	initStringInfo(&detail);
	for (int i = 0; i < losses.length; i++)
		appendStringInfo(&detail, "%sEvents %lld to %lld %s.", i > 0 ? " " : "",
						 (long long) losses.losses[i].range.first,
						 (long long) losses.losses[i].range.last,
						 explain_loss(&stream->settings,
									  (LossReason) losses.losses[i].reason));

	ereport(
		ERROR,
		(errcode(ERRCODE_STREAM_GAP),
		 errmsg_plural(
			 "%s lost %lld event of stream \"%s\"",
			 "%s lost %lld events of stream \"%s\"", (unsigned long) gap->count,
			 consumer ? psprintf("consumer \"%s\"", consumer) : "reader",
			 (long long) gap->count, stream->name),
		 errdetail("%s", detail.data),
		 shared
			 ? errhint(
				   "Resume with stream_ring.skip_gap(%s, %s), and see stream_ring.advise(%s).",
				   name, quote_literal_cstr(consumer), name)
		 : consumer
			 ? errhint(
				   "Resume with stream_ring.seek(%s, %s, after_seq => %lld), and see stream_ring.advise(%s).",
				   name, quote_literal_cstr(consumer), (long long) gap->last,
				   name)
			 : errhint(
				   "Resume with after_seq => %lld or on_gap => 'skip', and see stream_ring.advise(%s).",
				   (long long) gap->last, name)));
}

static void
meet_gap(const DeliveryCursor *cursor)
{
	View *view = cursor->reader.view;
	const Range *gap = &cursor->reader.gap;
	StreamShared *shared = view->stream->shared;
	Readers *readers = &shared->stats.readers;

	if (cursor->consumer == NULL)
	{
		atomic_raise(&readers->age, 1);
		LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
		if (range_count(&readers->gaps, gap->first, gap->last) < gap->count)
			readers->last_gap_at = view->now;
		range_add(&readers->gaps, gap->first, gap->last);
		LWLockRelease(&shared->state_lock);
	}
	if (!cursor->skip_gaps)
		deliver_report_gap(view, gap, cursor->consumer, false);
}

static void
begin(DeliveryCursor *cursor, View *view, const char *consumer, bool skip_gaps,
	  Delivery *delivery)
{
	*cursor = (DeliveryCursor){
		.delivery = delivery, .consumer = consumer, .skip_gaps = skip_gaps};
	delivery->events = delivery->missed = 0;
	delivery->last_seq = delivery->after_seq;
	reader_begin(&cursor->reader, view, GetActiveSnapshot(),
				 delivery->after_seq);
}

static bool
finish(DeliveryCursor *cursor)
{
	Reader *reader = &cursor->reader;

	/* With max_events at 0, the reader has not looked for a gap. */
	if (cursor->delivery->events == 0 && cursor->delivery->max_events > 0 &&
		!cursor->skip_gaps && !cursor->from_oldest)
	{
		reader_finish_gap(reader);
		if (reader->gap.count > 0)
			meet_gap(cursor);
	}
	reader_end(reader);
	return false;
}

/*
 * Hand one event to the sink.  Returns false at the end, and must not be
 * called again then.
 *
 * Without skip_gaps, the events before a gap are delivered, and the next call
 * raises the error.  With it, a gap is reported on the event that follows.
 */
bool
deliver_next(DeliveryCursor *cursor)
{
	Delivery *delivery = cursor->delivery;
	Reader *reader = &cursor->reader;
	bool first = delivery->events == 0;

	if (delivery->events == delivery->max_events || !reader_next(reader))
		return finish(cursor);
	if (first && cursor->from_oldest)
		reader->gap.count = 0;
	cursor->bytes += reader->event.key_bytes + reader->event.payload_bytes;
	if (!first && (cursor->bytes > delivery->max_bytes ||
				   (reader->gap.count > 0 && !cursor->skip_gaps)))
		return finish(cursor);
	if (reader->gap.count > 0)
		meet_gap(cursor);
	if (first)
	{
		delivery->first_seq = reader->seq;
		delivery->missed_before_first = reader->gap.count;
		if (cursor->consumer == NULL)
			pg_atomic_write_u64(
				&reader->view->stream->shared->stats.readers.age,
				Max(0, reader->view->now - reader->published_at) + 1);
	}
	delivery->emit(delivery->sink, reader, reader->gap.count);
	delivery->events++;
	delivery->last_seq = reader->seq;
	delivery->missed += reader->gap.count;
	reader->gap.count = 0;
	return true;
}

/* Start for a reader with no consumer.  This fills in the view. */
void
deliver_begin(DeliveryCursor *cursor, View *view, Stream *stream,
			  ReadStart start, bool skip_gaps, Delivery *delivery)
{
	deliver_require_events(stream);
	upkeep_view(view, stream);
	if (start.kind == START_AFTER_SEQ)
		view_check_position(view, delivery->after_seq = start.value);
	else
		delivery->after_seq = start.kind == START_SINCE
								  ? view_position_since(view, start.value)
								  : view_earliest(view);
	begin(cursor, view, NULL, skip_gaps, delivery);
	cursor->from_oldest = start.kind == START_OLDEST;
}

void
deliver_to_consumer(View *view, const char *consumer, int64 after_seq,
					bool skip_gaps, Delivery *delivery)
{
	DeliveryCursor cursor;
	Delivered last;
	DeliveredSlot *slot = delivered_slot(view->stream, consumer, &last);

	delivery->after_seq = after_seq;
	begin(&cursor, view, consumer, skip_gaps, delivery);
	while (deliver_next(&cursor))
		;
	if (delivery->events == 0)
		return;

	last = (Delivered){last.stream,
					   last.consumer,
					   after_seq,
					   delivery->first_seq,
					   delivery->last_seq,
					   delivery->missed,
					   delivery->missed_before_first};
	SpinLockAcquire(&slot->mutex);
	slot->delivered = last;
	SpinLockRelease(&slot->mutex);
}
