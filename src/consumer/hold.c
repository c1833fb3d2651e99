/*
 * hold.c
 *	  The rows of the events that a shared consumer has set aside.
 *
 * An event that fails or is snoozed is copied into the hold, and so are the
 * later events of its key, so that the stream can evict them.  If a failed
 * event does not fit, its row has only its attempts, and the event stays in the
 * stream.  tend.c decides all that; the board knows which row comes next.
 */
#include "postgres.h"

#include "access/xact.h"
#include "consumer/hold.h"
#include "format/clock.h"
#include "storage/origin_mark.h"
#include "stream/store.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

/* The bytes that a shared consumer may hold. */
int64
hold_limit(const Consumer *consumer)
{
	if (consumer->def.hold_bytes == 0)
		return consumer->stream->settings.max_bytes;
	return consumer->def.hold_bytes;
}

/* What an event takes of the hold.  One that is too large fits no hold. */
int64
hold_event_bytes(const Event *event)
{
	int64 bytes = (int64) EventContentBytes(event);

	if (bytes > MAX_HELD_EVENT_BYTES)
		return MAX_STREAM_BYTES + 1;
	return bytes + HELD_ROW_BYTES;
}

/* A row for an event that stays in the stream.  It is not stored yet. */
HeldRow
hold_describe(const Consumer *consumer, const StoredEvent *stored)
{
	const Event *event = &stored->event;

	return (HeldRow){.head = rows_head(consumer),
					 .order = event_order(event, stored->seq),
					 .seq = stored->seq,
					 .published_at = stored->published_at,
					 .txn = stored->txn,
					 .last_in_txn = stored->last_in_txn,
					 .key = event->key ? pnstrdup(event->key, event->key_bytes)
									   : NULL};
}

/* Give a row a copy of its event's headers, origin and payload. */
void
hold_copy(const Consumer *consumer, HeldRow *held, const Event *event)
{
	Datum *payload = consumer->stream->settings.payload_type == BYTEAOID
						 ? &held->binary
						 : &held->text;
	Event packed = *event;

	/* Those that an erased event shows are made from its origin. */
	if (event->erased)
	{
		packed.headers = NULL;
		packed.headers_bytes = 0;
	}
	held->bytes = hold_event_bytes(&packed);
	origin_pack(&packed);
	held->copied = true;
	held->text = held->binary = (Datum) 0;
	held->headers = row_value(packed.headers, packed.headers_bytes);
	if (!event->erased)
		*payload = row_value(event->payload, event->payload_bytes);
}

/* A held event as the stream had it.  One with no copy looks erased. */
void
hold_event(const HeldRow *held, StoredEvent *stored)
{
	Event *event = &stored->event;

	*stored = (StoredEvent){.seq = held->seq,
							.published_at = held->published_at,
							.txn = held->txn,
							.last_in_txn = held->last_in_txn};
	event->key = held->key;
	event->key_bytes = held->key ? strlen(held->key) : 0;
	event->headers = row_value_bytes(held->headers, &event->headers_bytes);
	event->payload = row_value_bytes(held->text ? held->text : held->binary,
									 &event->payload_bytes);
	event->erased = event->payload == NULL;
	if (event->erased)
		event->payload = "";
	origin_unpack(event);
	origin_show(event);
}

/* A trim does not name an event that came back from the dead letters. */
bool
hold_is_trimmed(const Stream *stream, const HeldRow *held)
{
	return held->trimmed ||
		   (!held->redriven && held->seq <= stream->settings.trimmed_through);
}

/*
 * When a copy is lost.  That is when the stream would let go of its event, even
 * with room to spare; under reject only a trim does that.
 */
TimestampTz
hold_expiry(const Consumer *consumer, const HeldRow *held)
{
	const StreamSettings *settings = &consumer->stream->settings;
	TimestampTz published_at = held->published_at;

	if (!held->copied)
		return DT_NOEND;
	if (hold_is_trimmed(consumer->stream, held))
		return DT_NOBEGIN;
	if (settings->on_full == ON_FULL_REJECT)
		return DT_NOEND;

	/* A time from a clock that was ahead is corrected as the stream's are. */
	if (published_at > GetCurrentStatementStartTimestamp() &&
		clock_is_behind(GetCurrentTimestamp(), published_at))
	{
		StreamState state;

		store_copy_state(consumer->stream, &state);
		published_at = clock_batch_time(&state, 0, published_at);
	}
	return published_at + (int64) (settings->retention_seconds * USECS_PER_SEC);
}

/* The loss of a copy that has expired. */
Loss
hold_loss(const Consumer *consumer, const HeldRow *held, TimestampTz now)
{
	return (Loss){{held->seq, held->seq, 1},
				  hold_expiry(consumer, held) == DT_NOBEGIN ? LOSS_TRIM
															: LOSS_AGE,
				  held->published_at,
				  held->published_at,
				  now};
}

/* The latest version of a row, or NULL. */
HeldRow *
hold_find(Consumer *consumer, int64 line, int64 seq)
{
	HeldRow pattern = {rows_head(consumer), {line}, seq};

	return row_first(&consumer->tables,
					 (RowQuery){&held_table, NULL, &pattern, 4, true});
}

/* Scan one line in order, or with NULL all lines.  See RowQuery's snapshot. */
void
hold_scan(RowScan *scan, Consumer *consumer, const int64 *line,
		  Snapshot snapshot)
{
	HeldRow pattern = {rows_head(consumer), {line ? *line : 0}};

	row_scan_begin(scan, &consumer->tables,
				   (RowQuery){&held_table, NULL, &pattern, line ? 3 : 2,
							  .snapshot = snapshot});
}
