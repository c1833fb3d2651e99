/*
 * consumer_keys.c
 *	  What a consumer's undone events are waiting for.
 *
 * The later events of a held key stay in the stream until a claim copies them,
 * and for good if the hold is full.  So while a consumer has held keys, telling
 * their delay from that of the others takes reading some of the stream.
 *
 * A key is stopped while it fails, is snoozed or waits for skip_gap.  An event
 * is stuck if its key is stopped, or if it must follow an event that is stuck.
 * So the look takes held keys and the stream's events together, oldest first.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/selection.h"
#include "monitor/consumer_keys.h"
#include "read/reader.h"
#include "utils/hsearch.h"

/* How much of the stream one look reads. */
#define LOOK_EVENTS 10000
#define LOOK_BYTES (16 * 1024 * 1024)

/* A look ends after so many numbers in a row that the filter leaves out. */
#define LOOK_UNWANTED 100000

/* Reading on is cheaper than seeking, over so many events that are done. */
#define MAX_READ_PAST 256

/* Why an event is stuck. */
typedef struct Cause
{
	const HeldKey *key; /* the stopped key; NULL if the event is not stuck */
	bool blocked;		/* by way of a barrier that waits for that key */
} Cause;

/* A line that has a stuck event. */
typedef struct StuckLine
{
	int64 line;
	Cause cause;
} StuckLine;

/* The first stuck event of its kind in a table. */
typedef struct Obstacle
{
	int64 tables;
	bool held; /* its own key is held */
	Cause cause;
} Obstacle;

typedef struct Look
{
	StateCopy *copy;
	const Consumer *consumer;
	const Progress *progress;
	Waits *waits;
	List *keys_by_seq;
	int keys_seen; /* of those */
	HTAB *stuck_lines;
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

/* Does the key wait for a reason of its own? */
static bool
key_is_stopped(const HeldKey *key, TimestampTz now)
{
	return retry_is_failing(&key->retry) || key->waits_for_skip_gap ||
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

/* Do the later events of its table wait for such an event? */
static bool
holds_table_back(int64 tables)
{
	return tables_barrier(tables) == BARRIER_FULL ||
		   tables_barrier(tables) == BARRIER_LENIENT;
}

/* Remember a stuck event, for those that must follow it. */
static void
add_stuck(Look *look, EventOrder order, bool held, Cause cause)
{
	bool found;
	StuckLine *stuck =
		hash_search(look->stuck_lines, &order.line, HASH_ENTER, &found);
	ListCell *cell;

	if (!found)
		stuck->cause = cause;
	if (order.tables == 0)
		return;
	foreach(cell, look->obstacles)
	{
		const Obstacle *obstacle = lfirst(cell);

		if (obstacle->tables == order.tables && obstacle->held == held)
			return;
	}
	look->obstacles = lappend(look->obstacles, palloc(sizeof(Obstacle)));
	*(Obstacle *) llast(look->obstacles) =
		(Obstacle){order.tables, held, cause};
}

/* Must an event follow an earlier one because of their tables? */
static bool
must_follow(int64 tables, const Obstacle *obstacle)
{
	Barrier barrier = tables_barrier(tables);

	if (!tables_overlap(obstacle->tables, tables))
		return false;
	if (holds_table_back(obstacle->tables))
		return true;
	if (barrier == BARRIER_LENIENT)
		return !obstacle->held;
	return barrier != BARRIER_NONE;
}

/* What an event is stuck behind, of all that the look has seen. */
static Cause
find_cause(const Look *look, EventOrder order)
{
	const StuckLine *stuck = NULL;
	Cause cause = {0};
	ListCell *cell;

	if (look->stuck_lines != NULL)
		stuck = hash_search(look->stuck_lines, &order.line, HASH_FIND, NULL);
	if (stuck != NULL)
		return stuck->cause;
	foreach(cell, look->obstacles)
	{
		const Obstacle *obstacle = lfirst(cell);

		if (must_follow(order.tables, obstacle) &&
			(cause.key == NULL || (obstacle->cause.blocked && !cause.blocked)))
			cause = obstacle->cause;
	}
	return cause;
}

/* Note a stuck barrier, which is not its stopped key's own event. */
static void
note_blockage(Waits *waits, Cause *cause, Blockage blockage)
{
	cause->blocked = true;
	if (waits->blocked.seq == 0)
		waits->blocked = blockage;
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

/* Note a stuck event.  A blocked one is late even if the cause is a snooze. */
static void
note_stuck(Look *look, Cause cause, TimestampTz published_at)
{
	Waits *waits = look->waits;

	note_held(look, cause.key, published_at);
	if (!cause.blocked)
		return;
	note_time(&waits->ready_since, published_at);
	if (note_time(&waits->awake_since, published_at))
		waits->awake_key = cause.key->key;
}

/* Count a key as having a trouble. */
static void
add_trouble(Trouble *trouble, const HeldKey *key)
{
	trouble->keys++;
	trouble->events += key->events;
	if (key->events > 0)
		note_time(&trouble->since, key->published_at);
	if (trouble->worst == NULL || key->bytes > trouble->worst->bytes)
		trouble->worst = key;
}

/* Note the events that the hold has of a key. */
static void
note_held_events(Look *look, const HeldKey *key)
{
	TimestampTz now = look->copy->now;
	TimestampTz due_at = Max(key->retry.at, key->snoozed_until);
	Cause cause = find_cause(look, key->order);
	EventOrder order = key->order;

	if (cause.key == NULL && due_at <= now && !key->waits_for_skip_gap &&
		!key_is_parked(look->consumer, key))
		note_time(&look->waits->due_since, Max(due_at, key->published_at));
	if (key_is_stopped(key, now))
		cause = (Cause){key};
	else if (cause.key == NULL)
	{
		note_held(look, key, key->published_at);
		return;
	}
	else if (holds_table_back(order.tables))
		note_blockage(
			look->waits, &cause,
			(Blockage){key->seq, OP_UNKNOWN, key->published_at, cause.key});
	note_stuck(look, cause, key->published_at);
	if (!holds_table_back(order.tables))
		order.tables = key->tables;
	add_stuck(look, order, true, cause);
}

/* Note what the hold has of a key. */
static void
look_at_key(Look *look, const HeldKey *key)
{
	TimestampTz now = look->copy->now;
	Waits *waits = look->waits;

	if (key->waits_for_skip_gap)
		add_trouble(&waits->lost, key);
	else if (key_is_parked(look->consumer, key))
		add_trouble(&waits->parked, key);
	else if (retry_is_failing(&key->retry) && key->snoozed_until <= now)
		add_trouble(&waits->failing, key);
	if (key->events > 0)
		note_held_events(look, key);
	else if (key_is_stopped(key, now))
		add_stuck(look, key->order, true, (Cause){key});
}

/* Go on through the held keys, as far as those whose first event is seq. */
static void
look_at_keys(Look *look, int64 seq)
{
	for (; look->keys_seen < list_length(look->keys_by_seq); look->keys_seen++)
	{
		const HeldKey *key = list_nth(look->keys_by_seq, look->keys_seen);

		if (key->seq > seq)
			break;
		look_at_key(look, key);
	}
}

/* Note a stuck event in the stream.  own is its key, if that is held. */
static void
note_stuck_event(Look *look, const StoredEvent *stored, EventOrder order,
				 const HeldKey *own, Cause cause)
{
	TimestampTz at = Min(stored->published_at, look->copy->now);
	const HeldKey *key = cause.key;
	bool snoozed = key->snoozed_until > look->copy->now;
	Waits *waits = look->waits;

	if (key != own && holds_table_back(order.tables))
		note_blockage(waits, &cause,
					  (Blockage){stored->seq, stored->event.op, at, key});
	note_stuck(look, cause, at);
	add_stuck(look, order, own != NULL, cause);
	look->snoozed_events += snoozed && !cause.blocked;
	if (snoozed && look->events == 1)
		waits->snoozed_key = key->key;
	if (key == own && retry_is_failing(&key->retry) &&
		look->progress->held_bytes + hold_event_bytes(&stored->event) >
			hold_limit(look->consumer) &&
		note_time(&waits->overflow_since, at))
		waits->overflow_key = key->key;
}

/* Note an undone event that is in the stream. */
static void
note_event(Look *look, const StoredEvent *stored)
{
	TimestampTz now = look->copy->now;
	TimestampTz at = Min(stored->published_at, now);
	EventOrder order = event_order(&stored->event, stored->seq);
	const HeldKey *own = find_key(look->progress, order.line);
	bool held = own != NULL && key_is_held(own, now);
	Cause cause;

	look->events++;
	look_at_keys(look, stored->seq);
	cause = find_cause(look, order);
	if (cause.key != NULL)
		note_stuck_event(look, stored, order, held ? own : NULL, cause);
	else if (held)
		note_held(look, own, at);
	else if (note_ready(look->waits, at, Max(at, own ? own->snoozed_until : 0)))
		look->waits->awake_key = copy_key(&stored->event);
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
	reader.filter = selection_filter(look->consumer);
	reader.name = look->consumer->def.name;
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
 * where the workers are.  Whatever is beyond that counts as ready, unless a
 * table is blocked.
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
	if (!look_from(look, Max(furthest, next.seq - 1), LOOK_EVENTS, &next) &&
		look->waits->blocked.seq == 0)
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

/* Orders held keys by their first events. */
static int
compare_seqs(const ListCell *a, const ListCell *b)
{
	int64 left = ((const HeldKey *) lfirst(a))->seq;
	int64 right = ((const HeldKey *) lfirst(b))->seq;

	return (left > right) - (left < right);
}

/* progress is the consumer's, measured against the copy. */
void
keys_find_waits(StateCopy *copy, const Consumer *consumer,
				const Progress *progress, Waits *waits)
{
	Look look = {copy, consumer, progress, waits};
	HASHCTL control = {.keysize = sizeof(int64),
					   .entrysize = sizeof(StuckLine),
					   .hcxt = CurrentMemoryContext};

	*waits = (Waits){.awake_events = progress->lag.events};
	if (progress->keys == NIL)
	{
		look_at_lag(&look);
		return;
	}
	look.stuck_lines = hash_create("stream_ring stuck lines", 16, &control,
								   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	look.keys_by_seq = list_copy(progress->keys);
	list_sort(look.keys_by_seq, compare_seqs);
	if (progress->in_stream.events > 0)
		look_at_stream(&look);
	look_at_leases(&look);
	look_at_keys(&look, MAX_SEQ);
	waits->awake_events = Max(0, progress->lag.events - look.snoozed_events -
									 progress->snoozed_events);
}
