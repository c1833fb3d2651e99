/*
 * consumer_keys.c
 *	  What a consumer's undone events are waiting for.
 *
 * The later events of a held key stay in the stream until a claim copies them,
 * and for good if the hold is full.  So while a consumer has held keys, telling
 * their delay from that of the others takes reading some of the stream.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/selection.h"
#include "monitor/consumer_keys.h"
#include "read/reader.h"

/* How much of the stream one look reads. */
#define LOOK_EVENTS 10000
#define LOOK_BYTES (16 * 1024 * 1024)

/* A look ends after so many numbers in a row that the filter leaves out. */
#define LOOK_UNWANTED 100000

/* Reading on is cheaper than seeking, over so many events that are done. */
#define MAX_READ_PAST 256

/* An event about a whole table that holds others back because of a held key. */
typedef struct Obstacle
{
	int64 seq;
	int64 tables;
	const HeldKey *key;
} Obstacle;

typedef struct Look
{
	StateCopy *copy;
	const Consumer *consumer;
	const Progress *progress;
	Waits *waits;
	List *obstacles;
	int64 events;		  /* undone ones that it has seen in the stream */
	int64 snoozed_events; /* of those */
} Look;

/* Does the key have held events, or wait although it has none? */
bool
key_is_held(const HeldKey *key, TimestampTz now)
{
	return key->events > 0 || key->waits_for_skip_gap ||
		   key->snoozed_until > now;
}

/* Is the key's first event out of attempts? */
bool
key_is_parked(const Consumer *consumer, const HeldKey *key)
{
	return !key->leased &&
		   retry_is_exhausted(&key->retry, consumer->def.max_attempts);
}

/* Compares a line with an element of Progress.keys. */
static int
compare_line(const void *line, const void *cell)
{
	int64 left = *(const int64 *) line;
	int64 right = ((HeldKey *) lfirst((const ListCell *) cell))->order.line;

	return (left > right) - (left < right);
}

/* What the hold has of a line, or NULL. */
static const HeldKey *
find_key(const Progress *progress, int64 line)
{
	const ListCell *cell;

	if (progress->keys == NIL)
		return NULL;
	cell = bsearch(&line, list_head(progress->keys),
				   list_length(progress->keys), sizeof(ListCell), compare_line);
	return cell ? lfirst(cell) : NULL;
}

/* An event's key as a string, or NULL. */
static const char *
copy_key(const Event *event)
{
	return event->key ? pnstrdup(event->key, event->key_bytes) : NULL;
}

/* NULL if the event has no key, or if only its worker still has the event. */
const char *
key_of_event(StateCopy *copy, const Progress *progress, const StepEvent *event)
{
	const HeldKey *held = find_key(progress, event->order.line);
	const char *key = NULL;
	Reader reader;

	if (held != NULL)
		return held->key;
	reader_begin(&reader, copy, NULL, event->seq - 1);
	reader.end_seq = event->seq;
	if (reader_next(&reader) && reader.current.seq == event->seq)
		key = copy_key(&reader.current.event);
	reader_end(&reader);
	return key;
}

/* Keep the earliest time.  Returns whether this is it. */
static bool
note_time(TimestampTz *earliest, TimestampTz time)
{
	if (*earliest != 0 && *earliest <= time)
		return false;
	*earliest = time;
	return true;
}

/* Remember an event that waits for a key, if it holds later ones back. */
static void
add_obstacle(Look *look, int64 seq, int64 tables, const HeldKey *key)
{
	Barrier barrier = tables_barrier(tables);

	if (barrier != BARRIER_FULL && barrier != BARRIER_LENIENT)
		return;
	look->obstacles = lappend(look->obstacles, palloc(sizeof(Obstacle)));
	*(Obstacle *) llast(look->obstacles) = (Obstacle){seq, tables, key};
}

/* The held key that an event waits for by way of an obstacle, or NULL. */
static const HeldKey *
behind_obstacle(const Look *look, int64 seq, int64 tables)
{
	ListCell *cell;

	if (tables == 0)
		return NULL;
	foreach(cell, look->obstacles)
	{
		const Obstacle *obstacle = lfirst(cell);

		if (obstacle->seq < seq && tables_overlap(obstacle->tables, tables))
			return obstacle->key;
	}
	return NULL;
}

/* The held key that an event waits for because of its table, or NULL. */
static const HeldKey *
held_by_table(Look *look, int64 seq, int64 tables)
{
	const HeldKey *key = behind_obstacle(look, seq, tables);
	Barrier barrier = tables_barrier(tables);
	ListCell *cell;

	if (key != NULL || barrier == BARRIER_NONE || barrier == BARRIER_LENIENT)
		return key;
	foreach(cell, look->progress->keys)
	{
		key = lfirst(cell);
		if (key->tables != 0 && key->seq < seq &&
			tables_overlap(key->tables, tables))
		{
			add_obstacle(look, seq, tables, key);
			return key;
		}
	}
	return NULL;
}

/* Note an event that waits for no held key.  Returns note_time's answer. */
static bool
note_ready(Waits *waits, TimestampTz published_at, TimestampTz awake_at)
{
	note_time(&waits->ready_since, published_at);
	note_time(&waits->due_since, awake_at);
	return note_time(&waits->awake_since, awake_at);
}

/* Note an event of a held key, or one that waits for such a key. */
static void
note_held(Look *look, const HeldKey *key, TimestampTz published_at)
{
	Waits *waits = look->waits;

	note_time(&waits->held_since, published_at);
	if (key->snoozed_until <= look->copy->now &&
		note_time(&waits->awake_since, Max(published_at, key->snoozed_until)))
		waits->awake_key = key->key;
}

/* Note an undone event that is in the stream. */
static void
note_event(Look *look, const StoredEvent *stored)
{
	TimestampTz now = look->copy->now;
	TimestampTz at = Min(stored->published_at, now);
	EventOrder order = event_order(&stored->event, stored->seq);
	const HeldKey *own = find_key(look->progress, order.line);
	const HeldKey *key = own;
	Waits *waits = look->waits;

	look->events++;
	if (own == NULL || !key_is_held(own, now))
		key = held_by_table(look, stored->seq, order.tables);
	if (key == NULL)
	{
		if (note_ready(waits, at, Max(at, own ? own->snoozed_until : 0)))
			waits->awake_key = copy_key(&stored->event);
		return;
	}
	note_held(look, key, at);
	look->snoozed_events += key->snoozed_until > now;
	if (key == own && retry_is_failing(&key->retry) &&
		look->progress->held_bytes + hold_event_bytes(&stored->event) >
			hold_limit(look->consumer) &&
		note_time(&waits->overflow_since, at))
		waits->overflow_key = key->key;
}

/*
 * Note the undone events after a position.  If there are too many, returns
 * false, with the first that it left out in *next.
 */
static bool
look_from(Look *look, int64 after_seq, int64 max_events, StoredEvent *next)
{
	const Progress *progress = look->progress;
	int64 events = 0;
	int64 bytes = 0;
	Reader reader;
	Run hole;

	next->seq = 0;
	reader_begin(&reader, look->copy, NULL, after_seq);
	reader.filter = selection_filter(&look->consumer->def);
	while (next->seq == 0 && runs_next_hole(&progress->ledger.passed, after_seq,
											progress->last_seq, &hole))
	{
		if (hole.first - after_seq > MAX_READ_PAST)
			reader_move(&reader, hole.first - 1);
		if (reader.filter != NULL)
			reader.end_seq = hole.first + LOOK_UNWANTED;
		if (!reader_next(&reader) || reader.current.seq > progress->last_seq)
			break;
		after_seq = reader.current.seq;
		bytes += (int64) EventContentBytes(&reader.current.event);
		if (runs_contain(&progress->ledger.passed, after_seq))
			continue;
		if (++events > max_events || (events > 1 && bytes > LOOK_BYTES))
			*next = reader.current;
		else
			note_event(look, &reader.current);
	}
	reader_end(&reader);
	return next->seq == 0;
}

/*
 * Note the events in the stream.  If the oldest are too many, the rest of those
 * that workers have gone by are taken to be like them, and the look goes on
 * where the workers are.  Whatever is beyond that counts as ready.
 */
static void
look_at_stream(Look *look)
{
	const Progress *progress = look->progress;
	const Runs *passed = &progress->ledger.passed;
	int64 furthest = passed->count ? passed->runs[passed->count - 1].last : 0;
	StoredEvent next;

	if (look_from(look, progress->stream_seq, LOOK_EVENTS, &next))
		return;
	if (!look_from(look, Max(furthest, next.seq - 1), LOOK_EVENTS, &next))
		note_ready(look->waits, next.published_at, next.published_at);
	look->snoozed_events =
		(int64) ((double) progress->in_stream.events *
				 (double) look->snoozed_events / (double) look->events);
}

/* Workers may have events that the look has not seen, such as evicted ones. */
static void
look_at_leases(Look *look)
{
	TimestampTz now = look->copy->now;
	ListCell *cell;

	foreach(cell, look->progress->ledger.events)
	{
		const LedgerEvent *leased = lfirst(cell);
		TimestampTz at = Min(leased->grant->at, now);

		if (progress_lease_is_live(leased->lease, now) &&
			find_key(look->progress, leased->event.order.line) == NULL &&
			note_ready(look->waits, at, at))
			look->waits->awake_key = NULL;
	}
}

/* Count a key as having a trouble. */
static void
add_trouble(Trouble *trouble, const HeldKey *key)
{
	trouble->keys++;
	if (key->events > 0)
		note_time(&trouble->since, key->published_at);
	if (trouble->worst == NULL || key->bytes > trouble->worst->bytes)
		trouble->worst = key;
}

/* Note what the hold has of a key. */
static void
look_at_key(Look *look, const HeldKey *key)
{
	TimestampTz now = look->copy->now;
	TimestampTz due_at = Max(key->retry.at, key->snoozed_until);
	const HeldKey *ahead = behind_obstacle(look, key->seq, key->order.tables);
	bool parked = key_is_parked(look->consumer, key);
	Waits *waits = look->waits;

	if (key->waits_for_skip_gap)
		add_trouble(&waits->lost, key);
	else if (parked)
		add_trouble(&waits->parked, key);
	else if (retry_is_failing(&key->retry) && key->snoozed_until <= now)
		add_trouble(&waits->failing, key);
	if (key->events == 0)
		return;

	note_held(look, ahead && key->snoozed_until <= now ? ahead : key,
			  key->published_at);
	if (!key->waits_for_skip_gap && !parked && ahead == NULL && due_at <= now)
		note_time(&waits->due_since, Max(due_at, key->published_at));
}

/* With no key held, the lag says it all, but for the key of a late event. */
static void
look_at_lag(Look *look)
{
	const Lag *lag = &look->progress->lag;
	double limit = look->copy->stream->settings.max_delivery_seconds;
	StoredEvent next;

	if (lag->events == 0)
		return;
	if (look->consumer->def.partitions > 0 && limit > 0 &&
		(double) (look->copy->now - lag->first_time) > limit * USECS_PER_SEC)
		look_from(look, look->progress->stream_seq, 1, &next);
	if (note_ready(look->waits, lag->first_time, lag->first_time))
		look->waits->awake_key = NULL;
}

/* progress is the consumer's, measured against the copy. */
void
keys_find_waits(StateCopy *copy, const Consumer *consumer,
				const Progress *progress, Waits *waits)
{
	Look look = {copy, consumer, progress, waits};
	ListCell *cell;

	*waits = (Waits){.awake_events = progress->lag.events};
	if (progress->keys == NIL)
	{
		look_at_lag(&look);
		return;
	}
	foreach(cell, progress->keys)
	{
		const HeldKey *key = lfirst(cell);

		add_obstacle(&look, key->seq, key->order.tables, key);
	}
	if (progress->in_stream.events > 0)
		look_at_stream(&look);
	look_at_leases(&look);
	foreach(cell, progress->keys)
		look_at_key(&look, lfirst(cell));
	waits->awake_events = Max(0, progress->lag.events - look.snoozed_events -
									 progress->snoozed_events);
}
