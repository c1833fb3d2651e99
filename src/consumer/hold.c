/*
 * hold.c
 *	  Events that a shared consumer has set aside, to come back in order.
 *
 * An event that fails is copied into the hold, and so are the later events of
 * its key, so that their partition can go on and the stream can evict them.
 * The held events of a key are a line, of which only the first can be claimed;
 * an event with no key is a line of its own.  Two keys whose 64-bit hashes are
 * equal share a line, which keeps the order of both.
 *
 * Each partition has an equal share of the hold, under its own lock, so a key
 * that fills one share stops no other partition.  The partition's row sums its
 * share up, and one with nothing held costs a claim no look at the table.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "consumer/hold.h"
#include "format/clock.h"
#include "format/erasure.h"
#include "read/partition.h"
#include "storage/origin_mark.h"
#include "stream/store.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/* About what a row and its index entries take, besides the event. */
#define ROW_OVERHEAD_BYTES 300

#define MAX_LISTED_KEYS 256

/* The bytes that a shared consumer may hold. */
int64
hold_limit(const Consumer *consumer)
{
	int64 bytes = consumer->def.hold_bytes;

	if (bytes == 0)
		bytes = consumer->stream->settings.max_bytes;
	return Max(bytes, (int64) MIN_STREAM_BYTES * consumer->row.partitions);
}

/* The bytes that one partition may hold. */
static int64
share_bytes(const Consumer *consumer)
{
	return hold_limit(consumer) / consumer->row.partitions;
}

/* What an event takes of the hold.  One that is too large fits no hold. */
int64
hold_event_bytes(const Event *event)
{
	int64 bytes =
		(int64) event->key_bytes + event->headers_bytes + event->payload_bytes;

	if (bytes > MAX_HELD_EVENT_BYTES)
		return MAX_STREAM_BYTES + 1;
	return bytes + ROW_OVERHEAD_BYTES;
}

/* Would that many more bytes fit the partition's share? */
bool
hold_has_room(const Consumer *consumer, const PartitionRow *row, int64 bytes)
{
	return row->held.bytes + bytes <= share_bytes(consumer);
}

/* The line that an event would stand in. */
int64
hold_line(const Event *event, int64 seq)
{
	if (event->key == NULL)
		return -seq;
	return (int64) (hash_bytes_extended((const unsigned char *) event->key,
										(int) event->key_bytes, 0) >>
					1) |
		   1;
}

/* The bytes of a value, which may be toasted or 0. */
static const char *
value_bytes(Datum value, uint32 *bytes)
{
	struct varlena *whole;

	*bytes = 0;
	if (value == (Datum) 0)
		return NULL;
	whole = PG_DETOAST_DATUM(value);
	*bytes = VARSIZE(whole) - VARHDRSZ;
	return VARDATA(whole);
}

/* A held event as the stream had it. */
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
	event->headers = value_bytes(held->headers, &event->headers_bytes);
	event->payload = value_bytes(held->text ? held->text : held->binary,
								 &event->payload_bytes);
	event->erased = event->payload == NULL;
	if (event->erased)
		event->payload = "";
	origin_unpack(event);
}

/* Set the columns that have an event's headers, origin and payload. */
static void
set_content(const Consumer *consumer, HeldRow *held, const Event *event)
{
	Datum *payload = consumer->stream->settings.payload_type == BYTEAOID
						 ? &held->binary
						 : &held->text;
	Event packed = *event;

	origin_pack(&packed);
	held->bytes = hold_event_bytes(event);
	held->headers = held->text = held->binary = (Datum) 0;
	if (packed.headers != NULL)
		held->headers = PointerGetDatum(cstring_to_text_with_len(
			packed.headers, (int) packed.headers_bytes));
	if (!event->erased)
		*payload = PointerGetDatum(cstring_to_text_with_len(
			event->payload, (int) event->payload_bytes));
}

/*
 * When the stream would let go of an event, even with room to spare.  Under
 * reject only a trim does that.
 */
TimestampTz
hold_expiry(const Consumer *consumer, TimestampTz published_at, int64 seq)
{
	const StreamSettings *settings = &consumer->stream->settings;

	if (seq <= settings->trimmed_through)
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

/* A trim does not name an event that came back from the dead letters. */
static TimestampTz
expiry_of(const Consumer *consumer, const HeldRow *held)
{
	return hold_expiry(consumer, held->published_at,
					   held->redriven ? PG_INT64_MAX : held->seq);
}

/* Is the event never to be served again? */
bool
hold_is_expired(const Consumer *consumer, const HeldRow *held, TimestampTz now)
{
	return expiry_of(consumer, held) <= now;
}

/* The shelf of a partition's held events. */
static int64
shelf_of(const Consumer *consumer, int part)
{
	return consumer->row.run - (consumer->row.run & (MAX_PARTITIONS - 1)) +
		   part;
}

/* A row with the columns set that the indexes of the hold begin with. */
static HeldRow
pattern_for(const Consumer *consumer, int part)
{
	return (HeldRow){.head = rows_head(consumer),
					 .part = part,
					 .shelf = shelf_of(consumer, part)};
}

/*
 * Scan the first events of a partition's lines, parked or not, by retry time.
 */
void
hold_scan_place(RowScan *scan, Consumer *consumer, int part, HeldPlace place)
{
	HeldRow pattern = pattern_for(consumer, part);

	pattern.place = place;
	row_scan_begin(scan, &consumer->tables,
				   (RowQuery){&held_table, "_held_by_retry", &pattern, 2});
}

/* Scan a line in order. */
void
hold_scan_line(RowScan *scan, Consumer *consumer, int part, int64 line)
{
	HeldRow pattern = pattern_for(consumer, part);

	pattern.line = line;
	row_scan_begin(scan, &consumer->tables,
				   (RowQuery){&held_table, NULL, &pattern, 4});
}

/* Scan a partition's redriven events, or its others, by their numbers. */
static void
scan_by_seq(RowScan *scan, Consumer *consumer, int part, bool redriven,
			bool backward)
{
	HeldRow pattern = pattern_for(consumer, part);

	pattern.redriven = redriven;
	row_scan_begin(
		scan, &consumer->tables,
		(RowQuery){&held_table, "_held_by_seq", &pattern, 2, backward});
}

/* End a scan, and return a list of its first rows. */
static List *
first_rows(RowScan *scan, int limit)
{
	List *rows = NIL;
	HeldRow held;

	while (list_length(rows) < limit && row_scan_next(scan, &held))
		rows = lappend(rows, row_copy(&held_table, &held));
	row_scan_end(scan);
	return rows;
}

/* A list of the first HeldRows that hold_scan_place would find. */
List *
hold_list_place(Consumer *consumer, int part, HeldPlace place, int limit)
{
	RowScan scan;

	hold_scan_place(&scan, consumer, part, place);
	return first_rows(&scan, limit);
}

/* NULL if the line is empty. */
HeldRow *
hold_first_of_line(Consumer *consumer, int part, int64 line)
{
	RowScan scan;
	List *rows;

	hold_scan_line(&scan, consumer, part, line);
	rows = first_rows(&scan, 1);
	return rows ? linitial(rows) : NULL;
}

/* NULL if the partition does not hold the event. */
HeldRow *
hold_find(Consumer *consumer, int part, int64 seq)
{
	HeldRow pattern = pattern_for(consumer, part);
	RowQuery query = {&held_table, "_held_by_seq", &pattern, 3};
	HeldRow *found;

	pattern.seq = seq;
	found = row_first(&consumer->tables, query);
	pattern.redriven = true;
	return found ? found : row_first(&consumer->tables, query);
}

/* Prepare for hold_has_key. */
void
hold_load_keys(Consumer *consumer, const PartitionRow *row, HeldKeys *keys)
{
	*keys = (HeldKeys){.listed = row->held.keys <= MAX_LISTED_KEYS};
	if (!keys->listed || row->held.keys == 0)
		return;
	keys->lines = palloc(row->held.keys * sizeof(int64));
	for (HeldPlace place = HELD_NEXT;
		 place <= HELD_PARKED && keys->count < row->held.keys; place++)
	{
		RowScan scan;
		HeldRow held;

		hold_scan_place(&scan, consumer, row->part, place);
		while (keys->count < row->held.keys && row_scan_next(&scan, &held))
			keys->lines[keys->count++] = held.line;
		row_scan_end(&scan);
	}
}

/* Is an earlier event of this one's key held? */
bool
hold_has_key(Consumer *consumer, const PartitionRow *row, const HeldKeys *keys,
			 const Event *event)
{
	int64 line;

	if (row->held.keys == 0 || event->key == NULL)
		return false;
	line = hold_line(event, 0);
	if (!keys->listed)
		return hold_first_of_line(consumer, row->part, line) != NULL;
	for (int i = 0; i < keys->count; i++)
		if (keys->lines[i] == line)
			return true;
	return false;
}

/* Add a row to the partition's sum, or with sign -1 take it out. */
static void
count_row(PartitionRow *row, const HeldRow *held, int sign)
{
	row->held.events += sign;
	row->held.bytes += sign * held->bytes;
	if (held->place != HELD_BEHIND)
		row->held.keys += sign;
	if (held->place == HELD_PARKED)
		row->held.parked_keys += sign;
}

/* Store a row that is not in the partition's sum, first in its line or not. */
static void
put(Consumer *consumer, PartitionRow *row, HeldRow *held, bool first)
{
	held->place = HELD_BEHIND;
	if (first && retry_is_exhausted(consumer, &held->retry))
	{
		held->place = HELD_PARKED;
		if (row->held.parked_keys == 0 ||
			held->retry.attempts < row->held.parked_attempts)
			row->held.parked_attempts = held->retry.attempts;
	}
	else if (first)
	{
		held->place = HELD_NEXT;
		if (row->held.due_at == 0 || held->retry.at < row->held.due_at)
			row->held.due_at = held->retry.at;
	}
	count_row(row, held, 1);
	row_write(&consumer->tables, &held_table, held);
}

/* Find the next retry again, after the one that was next may have gone. */
static void
refresh_due(Consumer *consumer, PartitionRow *row)
{
	List *next = NIL;

	if (row->held.keys > row->held.parked_keys)
		next = hold_list_place(consumer, row->part, HELD_NEXT, 1);
	row->held.due_at = next ? ((HeldRow *) linitial(next))->retry.at : 0;
}

/*
 * Store a row that is new or was another partition's.  Its place says whether
 * it is the first of its line.
 */
void
hold_adopt(Consumer *consumer, PartitionRow *row, HeldRow *held)
{
	if (row->held.events == 0 || held->published_at < row->held.since)
		row->held.since = held->published_at;
	if (row->held.events == 0 || held->seq < row->held.first_seq)
		row->held.first_seq = held->seq;
	held->part = row->part;
	held->shelf = shelf_of(consumer, row->part);
	put(consumer, row, held, held->place != HELD_BEHIND);
}

/* Find a new row's place in its line.  A redriven event may go to the front. */
static void
join_line(Consumer *consumer, PartitionRow *row, HeldRow *held)
{
	HeldRow *first = NULL;

	if (held->place != HELD_BEHIND && row->held.keys > 0)
		first = hold_first_of_line(consumer, row->part, held->line);
	if (first != NULL && first->seq <= held->seq)
		held->place = HELD_BEHIND;
	else if (first != NULL)
	{
		count_row(row, first, -1);
		put(consumer, row, first, false);
		refresh_due(consumer, row);
	}
	hold_adopt(consumer, row, held);
}

/*
 * Copy an event into the hold.  held has the columns that are not the event's;
 * its place is HELD_BEHIND if its key is known to be held already.
 */
void
hold_add(Consumer *consumer, PartitionRow *row, const StoredEvent *stored,
		 HeldRow held)
{
	const Event *event = &stored->event;
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring hold", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);

	held.head = rows_head(consumer);
	held.line = hold_line(event, stored->seq);
	held.seq = stored->seq;
	held.published_at = stored->published_at;
	held.txn = stored->txn;
	held.last_in_txn = stored->last_in_txn;
	held.key = event->key ? pnstrdup(event->key, event->key_bytes) : NULL;
	set_content(consumer, &held, event);

	join_line(consumer, row, &held);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}

/* Store a held event whose retry has changed, or whose max_attempts has. */
void
hold_update(Consumer *consumer, PartitionRow *row, HeldRow *held)
{
	bool was_next = held->place == HELD_NEXT;

	count_row(row, held, -1);
	put(consumer, row, held, held->place != HELD_BEHIND);
	if (was_next &&
		(held->place != HELD_NEXT || held->retry.at > row->held.due_at))
		refresh_due(consumer, row);
}

/* Bring the retries of all the partition's held events that much nearer. */
void
hold_shift_retries(Consumer *consumer, PartitionRow *row, int64 usecs)
{
	HeldRow held = pattern_for(consumer, row->part);
	RowScan scan;

	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&held_table, NULL, &held, 3});
	while (row_scan_next(&scan, &held))
	{
		held.retry.at -= usecs;
		row_write(&consumer->tables, &held_table, &held);
	}
	row_scan_end(&scan);
	refresh_due(consumer, row);
}

/* Take payload, headers and error from a held event.  Its origin stays. */
static void
erase_row(Consumer *consumer, PartitionRow *row, HeldRow *held)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring hold", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	StoredEvent stored;

	hold_event(held, &stored);
	stored.event = erase_event(&stored.event);
	count_row(row, held, -1);
	set_content(consumer, held, &stored.event);
	held->retry.error = NULL;
	held->retry.letter_bytes = Min(held->retry.letter_bytes, 1);
	put(consumer, row, held, held->place != HELD_BEHIND);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}

/* Erase a line's events.  Returns how many were not erased already. */
int64
hold_erase_line(Consumer *consumer, PartitionRow *row, int64 line)
{
	int64 events = 0;
	RowScan scan;
	HeldRow held;

	hold_scan_line(&scan, consumer, row->part, line);
	while (row_scan_next(&scan, &held))
	{
		events += held.text != (Datum) 0 || held.binary != (Datum) 0;
		erase_row(consumer, row, &held);
	}
	row_scan_end(&scan);
	return events;
}

/*
 * Delete a row, and leave its missed for another event.  Adds its line to the
 * list if that has now no first event.
 */
static List *
delete_row(Consumer *consumer, PartitionRow *row, HeldRow *held, List *lines)
{
	int64 *line;

	row->unreported_events += held->missed;
	count_row(row, held, -1);
	row_delete(&consumer->tables, &held_table, &held->head.tid);
	if (held->place == HELD_BEHIND)
		return lines;
	line = palloc(sizeof(int64));
	*line = held->line;
	return lappend(lines, line);
}

/*
 * Bring the next event of each of delete_row's lines forward, to be claimed
 * now.
 */
static void
close_ranks(Consumer *consumer, PartitionRow *row, List *lines)
{
	TimestampTz now = GetCurrentTimestamp();
	ListCell *cell;

	foreach(cell, lines)
	{
		HeldRow *next =
			hold_first_of_line(consumer, row->part, *(int64 *) lfirst(cell));

		/* The event that waits for room may be of this key, and need none. */
		if (next == NULL)
		{
			row->waiting_seq = 0;
			continue;
		}
		next->retry.at = Min(next->retry.at, now);
		count_row(row, next, -1);
		put(consumer, row, next, true);
	}
	if (lines != NIL)
		refresh_due(consumer, row);
}

/* Delete a list of HeldRow. */
void
hold_remove(Consumer *consumer, PartitionRow *row, List *events)
{
	List *lines = NIL;
	ListCell *cell;

	foreach(cell, events)
		lines = delete_row(consumer, row, lfirst(cell), lines);
	close_ranks(consumer, row, lines);
}

/*
 * The partition's lease ends early, at after_seq.  It will meet the events that
 * the lease passed over beyond that again, so they must leave the hold.
 * Returns their number.
 */
int64
hold_take_back(Consumer *consumer, PartitionRow *row, int64 after_seq)
{
	int64 before = row->held.events;
	List *lines = NIL;
	RowScan scan;
	HeldRow held;

	if (before == 0)
		return 0;
	scan_by_seq(&scan, consumer, row->part, false, true);
	while (row_scan_next(&scan, &held) && held.seq > after_seq)
		if (held.diverted_by == row->lease.id)
			lines = delete_row(consumer, row, &held, lines);
	row_scan_end(&scan);
	close_ranks(consumer, row, lines);
	return before - row->held.events;
}

/* Is the event under the partition's lease, even if that is past its time? */
static bool
is_leased(const PartitionRow *row, const HeldRow *held)
{
	return row->lease.id != 0 && row->lease.line == held->line &&
		   held->seq <= row->lease.through;
}

/* Count an expired event. */
static void
note_expired(const Consumer *consumer, const HeldRow *held, TimestampTz now,
			 HoldOutlook *outlook, LossList *losses)
{
	Loss loss = {{held->seq, held->seq, 1},
				 expiry_of(consumer, held) == DT_NOBEGIN ? LOSS_TRIM : LOSS_AGE,
				 held->published_at,
				 held->published_at,
				 now};

	loss_add(losses, &loss);
	outlook->expired_events++;
	outlook->expired_bytes += held->bytes;
	outlook->expired_keys += held->place != HELD_BEHIND;
	outlook->expired_parked_keys += held->place == HELD_PARKED;
}

/*
 * Go through the expired events, which are the first by number, up to the first
 * that is not.  One that a worker has in time is not lost.  With lines, delete
 * them too, and end a lease under which a late worker could acknowledge them.
 */
static void
walk_expired(Consumer *consumer, PartitionRow *row, TimestampTz now,
			 HoldOutlook *outlook, LossList *losses, List **lines)
{
	*outlook = (HoldOutlook){.first_time = DT_NOEND};
	for (int redriven = false; redriven <= true; redriven++)
	{
		RowScan scan;
		HeldRow held;
		bool expired = true;

		scan_by_seq(&scan, consumer, row->part, redriven, false);
		while (expired && row_scan_next(&scan, &held))
		{
			expired = hold_is_expired(consumer, &held, now);
			if (!expired || (is_leased(row, &held) && row->lease.until > now))
			{
				if (!redriven && outlook->first_seq == 0)
					outlook->first_seq = held.seq;
				outlook->first_time =
					Min(outlook->first_time, held.published_at);
				continue;
			}
			note_expired(consumer, &held, now, outlook, losses);
			if (lines == NULL)
				continue;
			if (is_leased(row, &held))
				row->lease.id = 0;
			*lines = delete_row(consumer, row, &held, *lines);
		}
		row_scan_end(&scan);
	}
}

/* For the views.  Appends the expired events to losses. */
void
hold_look(Consumer *consumer, const PartitionRow *row, TimestampTz now,
		  HoldOutlook *outlook, LossList *losses)
{
	walk_expired(consumer, unconstify(PartitionRow *, row), now, outlook,
				 losses, NULL);
}

/* Would hold_expire have anything to look at? */
bool
hold_may_have_expired(const Consumer *consumer, const PartitionRow *row,
					  TimestampTz now)
{
	return row->held.events > 0 &&
		   hold_expiry(consumer, row->held.since, row->held.first_seq) <= now;
}

/* Delete the events that have expired, and record their loss. */
void
hold_expire(Consumer *consumer, PartitionRow *row, TimestampTz now)
{
	HoldOutlook outlook;
	LossList losses = {0};
	List *lines = NIL;

	walk_expired(consumer, row, now, &outlook, &losses, &lines);
	close_ranks(consumer, row, lines);
	partition_lose(consumer, row, &losses);
	row->held.since = Min(outlook.first_time, now);
	row->held.first_seq = outlook.first_seq ? outlook.first_seq : MAX_SEQ - 1;
}
