/*
 * progress.c
 *	  How far a consumer has come: its lag and its loss.
 *
 * Eviction tells no consumer anything, so loss is worked out from the numbers
 * until the consumer moves past it and records it.  A shared consumer's lag is
 * the numbers that its ledger has not passed, and the copies in its hold.
 *
 * This reads only rows and the stream, so it works on a standby.
 */
#include "postgres.h"

#include "consumer/consumer.h"
#include "consumer/hold.h"
#include "consumer/progress.h"
#include "consumer/selection.h"
#include "util/pause.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#define MAX_LOCK_TRIES 50
#define LOCK_RETRY_USECS 200

/* Past these, events count as lag whether or not they match the filter. */
#define FILTER_EVENTS 100000
#define FILTER_HOLES 1000

/*
 * One who only looks must not hang on a claim that has stalled.  Without the
 * lock, that claim's events may count as lost until it stores its lease.
 */
static bool
lock_out_claims(const Definition *def)
{
	for (int tries = 0; tries < MAX_LOCK_TRIES; tries++)
	{
		if (definition_lock(def, LOCK_BOARD, ShareLock, false))
			return true;
		pause_usecs(LOCK_RETRY_USECS);
	}
	return false;
}

/*
 * Load the ledger, and find what the stream has evicted that it lacks.  The
 * copy is the older, so whatever was done before its eviction is seen as done.
 * Returns the ledger's snapshot, which is registered.
 */
static Snapshot
load_ledger(StateCopy *copy, Consumer *consumer, Progress *progress,
			Shortfall *loss)
{
	Snapshot snapshot;

	copy_refresh(copy);
	progress->last_seq = copy_last_seq(copy);
	snapshot = RegisterSnapshot(GetLatestSnapshot());
	ledger_load(consumer, snapshot, &progress->ledger);
	ledger_find_loss(consumer, &progress->ledger, copy, progress->last_seq,
					 (Excuses){0}, loss);
	return snapshot;
}

/* The position before the first event that is not passed, even if lost. */
static int64
position_of(const Runs *passed, const StateCopy *copy, int64 last_seq)
{
	Run hole = {0};

	while (runs_next_hole(passed, hole.last, last_seq, &hole))
		if (copy_used(copy, hole.first, hole.last) > 0)
			return state_position(&copy->state, hole.first - 1);
	return last_seq;
}

/* Make a lag one of so many events, of the size that its own have. */
static void
set_events(Lag *lag, int64 events)
{
	lag->bytes =
		(int64) ((double) lag->bytes * (double) Min(events, lag->events) /
				 (double) Max(1, lag->events));
	lag->events = events;
}

/* Measure from the first retained event that is not passed. */
static void
find_first(StateCopy *copy, const Runs *passed, Lag *lag)
{
	Run hole = {0};

	lag->first_seq = 0;
	while (runs_next_hole(passed, lag->first_seq, MAX_SEQ, &hole))
	{
		copy_measure(copy, hole.first - 1, lag);
		if (lag->events == 0 || !runs_contain(passed, lag->first_seq))
			return;
	}
}

/*
 * How many retained events are not passed, but do not match the filter.  The
 * lag gets the time of the first that does.
 */
static int64
count_unwanted(StateCopy *copy, const Consumer *consumer, const Runs *passed,
			   int64 last_seq, Lag *lag)
{
	Filter *filter = selection_filter(consumer);
	Run hole = {.last = lag->first_seq - 1};
	int64 budget = FILTER_EVENTS;
	TimestampTz first_time = 0;
	int64 unwanted = 0;
	int holes = 0;

	if (filter == NULL || lag->events == 0)
		return 0;
	while (budget > 0 && runs_next_hole(passed, hole.last, last_seq, &hole))
		if (++holes <= FILTER_HOLES || hole.last == last_seq)
			unwanted += copy_used(copy, hole.first, hole.last) -
						copy_missing(copy, hole.first - 1, hole.last) -
						selection_count(copy, consumer, filter, hole.first,
										hole.last, &budget, &first_time);
	if (first_time != 0)
		lag->first_time = first_time;
	else if (budget > 0 && holes <= FILTER_HOLES)
		lag->first_time = copy->now;
	return Max(0, unwanted);
}

/* Measure the events that a shared consumer has neither passed nor lost. */
static void
measure_in_stream(StateCopy *copy, const Consumer *consumer, Progress *progress,
				  const Shortfall *loss)
{
	const Runs *passed = &progress->ledger.passed;
	int64 tail_seq = copy->state.hot.tail.seq;
	Lag *lag = &progress->in_stream;
	int64 events = -loss->range.count;
	Run hole = {0};
	ListCell *cell;

	while (runs_next_hole(passed, hole.last, progress->last_seq, &hole))
		events += copy_used(copy, hole.first, hole.last);
	find_first(copy, passed, lag);
	if (lag->events == 0)
		lag->first_time = copy->now;
	events -= count_unwanted(copy, consumer, passed, progress->last_seq, lag);

	/* Both counts may be too high, but only stored or leased events lag. */
	if (progress->ledger.in_flight == NIL)
		events =
			Min(events, lag->events + list_length(progress->ledger.events));
	set_events(lag, Max(0, events));

	/* Of an evicted event that a worker has, only the lease has a time. */
	foreach(cell, progress->ledger.events)
	{
		const LedgerEvent *leased = lfirst(cell);

		if (leased->event.seq >= tail_seq)
			break;
		if (progress_lease_is_live(leased->lease, copy->now))
			lag->first_time = Min(lag->first_time, leased->grant->at);
	}
}

/* The entry for a row's line.  Rows come in the order of their lines. */
static HeldKey *
key_of_row(Progress *progress, const HeldRow *held)
{
	HeldKey *key = progress->keys != NIL ? llast(progress->keys) : NULL;

	if (key == NULL || key->order.line != held->order.line)
	{
		key = palloc0(sizeof(HeldKey));
		key->order.line = held->order.line;
		key->key = held->key ? pstrdup(held->key) : NULL;
		progress->keys = lappend(progress->keys, key);
	}
	return key;
}

/* Add an event that is still to be done to its key. */
static void
add_held_event(HeldKey *key, const HeldRow *held, bool leased, TimestampTz now)
{
	if (key->events++ == 0)
	{
		key->order = held->order;
		key->seq = held->seq;
		key->published_at = Min(held->published_at, now);
		key->retry = held->retry;
		key->retry.at = rows_deadline(held->stored_at, held->retry.at, now);
		key->leased = leased;
		if (held->retry.verdict == VERDICT_SNOOZED)
			key->snoozed_until = Max(key->snoozed_until, key->retry.at);
	}
	key->copied_events += held->copied;
	key->bytes += held->bytes;
	if (key->tables == 0)
		key->tables = held->order.tables;
	else if (held->order.tables != 0)
		key->tables = tables_join(key->tables, held->order.tables);
}

/* Add a row of the hold.  Returns false for a copy that has expired. */
static bool
add_held_row(const StateCopy *copy, const Consumer *consumer,
			 Progress *progress, const HeldRow *held)
{
	HeldKey *key = key_of_row(progress, held);
	LedgerEvent *event = ledger_find_event(&progress->ledger, held->seq);
	bool leased = event && progress_lease_is_live(event->lease, copy->now);
	bool expired = hold_is_event(held) && !leased &&
				   hold_expiry(consumer, held) <= copy->now;

	if (held->seq == 0)
		key->snoozed_until =
			rows_deadline(held->stored_at, held->retry.at, copy->now);
	else if (expired || held->retry.verdict == VERDICT_LOST)
	{
		/* An event with no key has no later ones to stop. */
		key->waits_for_skip_gap =
			!consumer->def.skip_gaps && held->order.line >= 0;
		if (expired || key->waits_for_skip_gap)
			progress->gap_seq = Min(progress->gap_seq, held->seq - 1);
	}
	else if (held->copied || leased || held->seq >= copy->state.hot.tail.seq)
		add_held_event(key, held, leased, copy->now);
	return !expired;
}

/* Orders losses by their numbers. */
static int
compare_losses(const ListCell *a, const ListCell *b)
{
	int64 left = ((const Loss *) lfirst(a))->range.first;
	int64 right = ((const Loss *) lfirst(b))->range.first;

	return (left > right) - (left < right);
}

/* Make the list of keys, and count the copies that have expired as lost. */
static void
read_hold(const StateCopy *copy, Consumer *consumer, Snapshot snapshot,
		  Progress *progress)
{
	List *losses = NIL;
	ListCell *cell;
	RowScan scan;
	HeldRow held;

	hold_scan(&scan, consumer, NULL, snapshot);
	while (row_scan_next(&scan, &held))
		if (!add_held_row(copy, consumer, progress, &held))
		{
			losses = lappend(losses, palloc(sizeof(Loss)));
			*(Loss *) llast(losses) = hold_loss(consumer, &held, copy->now);
		}
	row_scan_end(&scan);

	list_sort(losses, compare_losses);
	foreach(cell, losses)
		loss_add(&progress->unrecorded, lfirst(cell));
	progress->lag.lost += list_length(losses);
	list_free_deep(losses);
}

/* Add a key's copies to the lag. */
static void
add_key(Progress *progress, const HeldKey *key, TimestampTz now)
{
	Lag *lag = &progress->lag;

	if (key->copied_events == 0)
		return;
	if (lag->events == 0 || key->published_at < lag->first_time)
		lag->first_time = key->published_at;
	lag->events += key->copied_events;
	lag->bytes += key->bytes;
	progress->acked_seq = Min(progress->acked_seq, key->seq - 1);
	progress->held_events += key->copied_events;
	progress->held_bytes += key->bytes;
	if (key->snoozed_until > now)
		progress->snoozed_events += key->copied_events;
}

/* Measure a shared consumer. */
static void
measure_shared(StateCopy *copy, Consumer *consumer, Progress *progress)
{
	Shortfall loss;
	Snapshot snapshot = load_ledger(copy, consumer, progress, &loss);
	ListCell *cell;

	/* A claim may have read those events, and be about to store its lease. */
	if (loss.range.count > 0)
	{
		bool locked = lock_out_claims(&consumer->def);

		UnregisterSnapshot(snapshot);
		snapshot = load_ledger(copy, consumer, progress, &loss);
		if (locked)
			definition_unlock(&consumer->def, LOCK_BOARD, ShareLock);
	}
	progress->stream_seq =
		position_of(&progress->ledger.passed, copy, progress->last_seq);
	measure_in_stream(copy, consumer, progress, &loss);
	progress->lag = progress->in_stream;
	progress->lag.lost = loss.range.count;
	progress->gap_seq = loss.range.count > 0 ? loss.range.first - 1 : MAX_SEQ;

	read_hold(copy, consumer, snapshot, progress);
	UnregisterSnapshot(snapshot);
	for (int i = 0; i < loss.parts.length; i++)
		loss_add(&progress->unrecorded, &loss.parts.losses[i]);
	progress->acked_seq = Min(progress->stream_seq, progress->gap_seq);
	foreach(cell, progress->keys)
		add_key(progress, lfirst(cell), copy->now);
}

/* Measure a consumer that is not shared. */
static void
measure_plain(StateCopy *copy, const Consumer *consumer, Progress *progress)
{
	const ConsumerRow *row = &consumer->row;
	int64 counted_through = Max(row->acked_seq, row->counted_through);
	Lag *lag = &progress->lag;
	int64 unwanted;
	Lag uncounted;

	copy_refresh(copy);
	progress->acked_seq = progress->stream_seq = row->acked_seq;
	progress->gap_seq = row->acked_seq;
	copy_measure(copy, row->acked_seq, lag);
	progress->last_seq = copy->last_seq;
	uncounted = *lag;
	if (counted_through > row->acked_seq)
		copy_measure(copy, counted_through, &uncounted);
	lag->lost = uncounted.lost;
	gaps_explain(consumer, copy,
				 (Range){counted_through + 1, copy->last_seq, uncounted.lost},
				 &progress->unrecorded);
	unwanted =
		count_unwanted(copy, consumer, &(Runs){0}, progress->last_seq, lag);
	set_events(lag, Max(0, lag->events - unwanted));
}

/* Add some acknowledgements. */
static void
add_pace(Progress *progress, const Pace *pace, TimestampTz now)
{
	progress->last_ack_at = Max(progress->last_ack_at, pace->last_ack_at);
	progress->drain_rate +=
		pace->drain_rate * pace_decay(pace->last_ack_at, now);
}

/* Refreshes the copy.  Changes nothing, and waits for no transaction. */
void
progress_measure(StateCopy *copy, Consumer *consumer, Progress *progress)
{
	const ConsumerRow *row = &consumer->row;
	const Tally *tally = &progress->ledger.tally;

	*progress = (Progress){0};
	if (consumer->def.partitions > 0)
		measure_shared(copy, consumer, progress);
	else
		measure_plain(copy, consumer, progress);
	progress->buried_events = row->buried_events + tally->buried_events;
	progress->lost_events = Min(MAX_SEQ, row->lost_events + tally->lost_events +
											 progress->lag.lost);
	add_pace(progress, &row->pace, copy->now);
	add_pace(progress, &tally->pace, copy->now);

	/* A young consumer's average has not had time to rise. */
	progress->drain_rate /=
		1 - pace_decay(row->created_at,
					   Max(copy->now, row->created_at + USECS_PER_SEC));
}

/*
 * Measure every consumer of the copy's stream.  What the visitor allocates is
 * freed after each.
 */
void
progress_of_each(StateCopy *copy, ProgressVisitor visitor, void *arg)
{
	List *definitions = definition_list(copy->stream->relid, NULL);
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring progress", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	ListCell *cell;

	foreach(cell, definitions)
	{
		Consumer consumer;
		Progress progress;

		consumer_attach(&consumer, copy->stream, lfirst(cell));
		progress_measure(copy, &consumer, &progress);
		visitor(copy, &consumer, &progress, arg);
		consumer_close(&consumer);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	list_free_deep(definitions);
}
