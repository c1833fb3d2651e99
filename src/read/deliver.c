/*
 * deliver.c
 *	  Handing out events from a position, within limits, with gaps reported.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "read/deliver.h"
#include "read/quiet.h"
#include "stream/measure.h"
#include "stream/upkeep.h"
#include "util/json_string.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

/* Text becomes a string, and bytea one in its hex form. */
void
deliver_payload_as_json(StringInfo json, Oid payload_type, const Event *event)
{
	if (event->erased)
		appendStringInfoString(json, "null");
	else if (payload_type == JSONOID)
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
	delivery->last_seq = delivery->position = delivery->after_seq;
	reader_begin(&cursor->reader, copy, GetActiveSnapshot(),
				 delivery->after_seq);
	cursor->reader.filter = delivery->filter;
	cursor->reader.name = consumer != NULL ? consumer : PLAIN_READER;
}

/*
 * The position before the reader's gap, if it has one; or else before its
 * current event, or with at_end after all that it has looked at.
 */
static int64
position_before(Reader *reader, bool at_end)
{
	if (reader->gap.count == 0 && at_end)
		return reader_position(reader);
	return state_position(
		&reader->copy->state,
		(reader->gap.count > 0 ? reader->gap.first : reader->current.seq) - 1);
}

/* Move the position past the events that the filter has skipped. */
static void
pass_unwanted(DeliveryCursor *cursor, bool at_end)
{
	Delivery *delivery = cursor->delivery;

	if (delivery->filter != NULL)
		delivery->position =
			Max(delivery->position, position_before(&cursor->reader, at_end));
	if (delivery->events == 0 && cursor->consumer == NULL)
		quiet_note(cursor->reader.copy, delivery->filter, delivery->after_seq,
				   delivery->position);
}

static bool
finish(DeliveryCursor *cursor)
{
	reader_end(&cursor->reader);
	return false;
}

/*
 * A read from the oldest event starts wherever eviction has got to by the time
 * that it finds one.  But a filter may pass over retained events first, and
 * what was dropped among those is a gap like any other.
 */
static void
forgive_early_gap(DeliveryCursor *cursor)
{
	Reader *reader = &cursor->reader;

	if (!cursor->from_oldest || reader->gap.count == 0 ||
		(reader->filter != NULL &&
		 reader->gap.last >= reader->copy->state.hot.tail.seq))
		return;
	cursor->delivery->after_seq = cursor->delivery->position = reader->gap.last;
	reader->gap.count = 0;
}

/* The reader has found no further event. */
static bool
finish_at_end(DeliveryCursor *cursor)
{
	Delivery *delivery = cursor->delivery;
	Reader *reader = &cursor->reader;
	bool meets_gap =
		delivery->events == 0 && !cursor->skip_gaps && !cursor->from_oldest;

	if (meets_gap)
		reader_finish_gap(reader);
	pass_unwanted(cursor, true);
	if (meets_gap && reader->gap.count > 0)
		meet_gap(cursor);
	else if (cursor->skip_gaps && delivery->filter != NULL &&
			 reader->gap.count > 0)
		quiet_note_skipped_gap(reader->copy, delivery->filter,
							   delivery->position);
	return finish(cursor);
}

/*
 * For a caller that can report a gap without an event to put it on.  Call after
 * deliver_next has returned false.  A filter may never find that event.
 */
void
deliver_skip_last_gap(DeliveryCursor *cursor)
{
	Delivery *delivery = cursor->delivery;
	Reader *reader = &cursor->reader;

	if (!cursor->reached_end || !cursor->skip_gaps ||
		delivery->filter == NULL || reader->gap.count == 0)
		return;
	meet_gap(cursor);
	delivery->missed += reader->gap.count;
	delivery->position = Max(delivery->position, reader_position(reader));
}

static void
report_txn_too_large(const DeliveryCursor *cursor)
{
	const Reader *reader = &cursor->reader;

	ereport(
		ERROR,
		(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
		 errmsg("transaction %lld of stream \"%s\" is larger than max_bytes",
				(long long) reader->current.txn, reader->copy->stream->name),
		 errdetail(
			 "whole_transactions returns all of its events or none, and max_bytes is %lld.",
			 (long long) cursor->delivery->max_bytes),
		 errhint(
			 "Raise this call's max_bytes argument, or read this transaction without whole_transactions.")));
}

/* Is the event within the limits?  The first is, bar whole_transactions. */
static bool
is_within_limits(DeliveryCursor *cursor)
{
	const Delivery *delivery = cursor->delivery;
	Reader *reader = &cursor->reader;
	Space left = {delivery->max_bytes - cursor->bytes,
				  delivery->max_events - delivery->events};

	cursor->bytes += (int64) EventContentBytes(&reader->current.event);
	if (!delivery->whole_transactions)
		return delivery->events == 0 || cursor->bytes <= delivery->max_bytes;
	if (delivery->events > 0 && reader->current.txn != cursor->txn)
		return space_fits(reader_rest_of_txn(reader), left);
	if (cursor->bytes > delivery->max_bytes)
		report_txn_too_large(cursor);
	return true;
}

/* Has the call returned as many events as it may? */
static bool
is_full(const DeliveryCursor *cursor)
{
	const Delivery *delivery = cursor->delivery;

	return delivery->events >= delivery->max_events &&
		   (!delivery->whole_transactions || delivery->events == 0 ||
			cursor->reader.current.last_in_txn);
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

	if (is_full(cursor))
		return finish(cursor);
	if ((cursor->reached_end = !reader_next(reader)))
		return finish_at_end(cursor);
	if (first)
		forgive_early_gap(cursor);
	if (first || delivery->filter != NULL)
		pass_unwanted(cursor, false);
	if ((!first && reader->gap.count > 0 && !cursor->skip_gaps) ||
		!is_within_limits(cursor))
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
	delivery->last_seq = delivery->position = reader->current.seq;
	delivery->missed += reader->gap.count;
	cursor->txn = reader->current.txn;
	reader->gap.count = 0;
	return true;
}

/*
 * The position that a reader with no consumer looks from.  It gets a filter if
 * it has addressed events to pass.
 */
static int64
resolve_start(StateCopy *copy, ReadStart start, Filter **filter)
{
	int64 position = start.value;

	if (start.kind == START_OLDEST)
		position = copy_earliest(copy);
	else if (start.kind == START_SINCE)
		position = copy_position_since(copy, start.value);
	else
	{
		copy_check_position(copy, position);
		if (position == 0)
			position = copy->stream->settings.reset_through;
	}
	if (position < copy->state.hot.addressed_seq && !facts_are_wanted)
		*filter = filter_ensure(*filter);
	return start.kind == START_AFTER_SEQ ? quiet_skip(copy, *filter, position)
										 : position;
}

/* Start for a reader with no consumer.  This fills in the copy. */
void
deliver_begin(DeliveryCursor *cursor, StateCopy *copy, Stream *stream,
			  ReadStart start, bool skip_gaps, Delivery *delivery)
{
	deliver_require_events(stream);
	visibility_note_read(stream, GetActiveSnapshot());
	copy_take_for_reading(copy, stream);
	delivery->after_seq = resolve_start(copy, start, &delivery->filter);
	deliver_begin_at(cursor, copy, NULL, skip_gaps, delivery);
	cursor->from_oldest = start.kind == START_OLDEST;
	cursor->reader.with_facts = facts_are_wanted;
}

/*
 * Look for a wanted event, and note the quiet stretch before it.  *held_back is
 * set if one has committed, but lies behind a commit in flight.
 */
static bool
has_wanted_event(StateCopy *copy, int64 after_seq, Filter *filter,
				 bool gap_is_news, bool *held_back)
{
	Reader reader;
	bool found;

	reader_begin(&reader, copy, NULL, after_seq);
	reader.filter = filter;
	reader.name = PLAIN_READER;
	if (!(found = reader_next(&reader)))
		reader_finish_gap(&reader);
	quiet_note(copy, filter, after_seq,
			   Max(after_seq, position_before(&reader, !found)));
	found |= gap_is_news && reader.gap.count > 0 &&
			 !quiet_gap_is_skipped(copy, filter, after_seq);

	reader.skip_invisible = true;
	*held_back |= !found && reader.stop_seq != 0 && reader_next(&reader);
	reader_end(&reader);
	return found;
}

/*
 * For a waiter: would a read from start now return an event?  A gap with no
 * event after it counts only if the read would raise an error for it.
 */
bool
deliver_has_news(Stream *stream, ReadStart start, Filter *filter,
				 bool gap_is_news, bool last_look, bool *held_back)
{
	StateCopy copy;
	Lag lag;
	int64 after_seq;

	deliver_require_events(stream);
	copy_take_for_reading(&copy, stream);

	/* A standby may only be lagging, so it has until the timeout. */
	if (stream->standby && !last_look && start.kind == START_AFTER_SEQ &&
		start.value > copy.committed_seq &&
		!range_holding(&copy.state.cold.forks, start.value))
		return false;
	after_seq = resolve_start(&copy, start, &filter);
	if (filter != NULL)
		return has_wanted_event(&copy, after_seq, filter, gap_is_news,
								held_back);
	copy_measure(&copy, after_seq, &lag);
	return lag.events > 0 || (gap_is_news && lag.lost > 0);
}
