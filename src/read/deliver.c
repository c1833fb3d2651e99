/*
 * deliver.c
 *	  Handing out events from a position, within limits, with gaps reported.
 */
#include "postgres.h"

#include "log/measure.h"
#include "miscadmin.h"
#include "read/deliver.h"
#include "log/upkeep.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "util/json_string.h"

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
deliver_report_gap(StateCopy *copy, const Range *gap, const char *consumer,
				   bool shared)
{
	const Stream *stream = copy->stream;
	char *name = quote_literal_cstr(stream->name);
	LossList losses = {0};
	StringInfoData detail;

	state_losses(&copy->state, gap->first, gap->last, gap->count, &losses);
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
	StateCopy *copy = cursor->reader.copy;
	const Range *gap = &cursor->reader.gap;

	if (cursor->consumer == NULL)
		measure_note_gap(copy->stream, gap, copy->now);
	if (!cursor->skip_gaps)
		deliver_report_gap(copy, gap, cursor->consumer, false);
}

/* Start after delivery->after_seq.  consumer is NULL for a plain reader. */
void
deliver_begin_at(DeliveryCursor *cursor, StateCopy *copy, const char *consumer,
				 bool skip_gaps, Delivery *delivery)
{
	*cursor = (DeliveryCursor){
		.delivery = delivery, .consumer = consumer, .skip_gaps = skip_gaps};
	delivery->events = delivery->missed = 0;
	delivery->last_seq = delivery->after_seq;
	reader_begin(&cursor->reader, copy, GetActiveSnapshot(),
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
	cursor->bytes +=
		reader->current.event.key_bytes + reader->current.event.payload_bytes;
	if (!first && (cursor->bytes > delivery->max_bytes ||
				   (reader->gap.count > 0 && !cursor->skip_gaps)))
		return finish(cursor);
	if (reader->gap.count > 0)
		meet_gap(cursor);
	if (first)
	{
		delivery->first_seq = reader->current.seq;
		delivery->missed_before_first = reader->gap.count;
		if (cursor->consumer == NULL)
			measure_note_read(reader->copy->stream,
							  reader->copy->now - reader->current.published_at);
	}
	delivery->emit(delivery->sink, &reader->current, reader->gap.count);
	delivery->events++;
	delivery->last_seq = reader->current.seq;
	delivery->missed += reader->gap.count;
	reader->gap.count = 0;
	return true;
}

/* Start for a reader with no consumer.  This fills in the view. */
void
deliver_begin(DeliveryCursor *cursor, StateCopy *copy, Stream *stream,
			  ReadStart start, bool skip_gaps, Delivery *delivery)
{
	deliver_require_events(stream);
	copy_take_for_reading(copy, stream);
	if (start.kind == START_AFTER_SEQ)
		copy_check_position(copy, delivery->after_seq = start.value);
	else
		delivery->after_seq = start.kind == START_SINCE
								  ? copy_position_since(copy, start.value)
								  : copy_earliest(copy);
	deliver_begin_at(cursor, copy, NULL, skip_gaps, delivery);
	cursor->from_oldest = start.kind == START_OLDEST;
}
