/*
 * claim.c
 *	  Leasing the free partition with the oldest work.
 *
 * A claim first attends to the partitions whose hints say that something is
 * due, and leases a retry from the hold if one is.  Otherwise it searches the
 * stream.  It never waits for another worker's partition.
 *
 * A claim that meets a gap starts again with LOCK_SEARCH to itself.  It stores
 * its lease, counts the loss, and only then hands events out, so no event is
 * both delivered and counted lost.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "consumer/claim.h"
#include "consumer/hold.h"
#include "consumer/lease.h"
#include "consumer/progress.h"
#include "consumer/tend.h"
#include "format/clock.h"
#include "miscadmin.h"
#include "stream/measure.h"
#include "stream/upkeep.h"
#include "util/fault.h"
#include "util/seq_set.h"
#include "utils/snapmgr.h"

/* A claim that has an event reads at most this much further, or its share. */
#define MIN_LOOKAHEAD_EVENTS 4096

/* A lease must be exact as a JavaScript number. */
#define MAX_LEASE_ID ((UINT64CONST(1) << 53) / MAX_PARTITIONS - 1)

/* An error or a rollback to a savepoint frees a partition, and wakes nobody. */
#define BUSY_RETRY_USECS (USECS_PER_SEC / 2)

/* Nor does anything say when a dead-letter stream has room again. */
#define PARKED_RETRY_USECS USECS_PER_SEC

typedef struct Claim
{
	Search search; /* first, for its callback */
	Consumer *consumer;
	StateCopy copy;
	bool behind_barrier;  /* one that was evicted is still in hand */
	TimestampTz retry_at; /* when a partition that is not free may be */
	List *unreported;	  /* the partitions that have a loss to tell of */

	const Delivery *limits; /* NULL if no lease is wanted */
	int64 usecs;
	Lease lease;
	List *events; /* of StoredEvent */
	int64 bytes;
	int64 missed; /* what the first of them came with last time */
} Claim;

/* Start a pass over the consumer. */
static void
begin_pass(Claim *claim, bool (*wants)(Search *, const PartitionRow *),
		   Snapshot snapshot)
{
	claim->behind_barrier = false;
	copy_take_for_reading(&claim->copy, claim->consumer->stream);
	search_begin(&claim->search, claim->consumer, &claim->copy, snapshot);
	claim->search.wants = wants;
}

/* Nothing is gained by looking again before that time. */
static void
retry_by(Claim *claim, TimestampTz time)
{
	claim->retry_at = Min(claim->retry_at, time);
}

/* Is another transaction using the partition, as far as this one can tell? */
static bool
is_busy(Claim *claim, const PartitionRow *row)
{
	if (!row->head.contended && !row_is_after_snapshot(&row->head))
		return false;
	retry_by(claim, claim->copy.now + BUSY_RETRY_USECS);
	return true;
}

/* Apart from its lease, could the partition go on in the stream? */
static bool
can_go_on(Claim *claim, const PartitionRow *row)
{
	TimestampTz delayed = tend_delayed_until(&claim->copy, row);

	if (delayed != 0)
		retry_by(claim, delayed);
	return delayed == 0 && !is_busy(claim, row) &&
		   !tend_is_parked_in_place(claim->consumer, &claim->copy, row) &&
		   !tend_is_waiting_for_room(claim->consumer, &claim->copy, row);
}

/*
 * Is a barrier under the partition's lease, or has another transaction leased
 * one?  That may have acknowledged it too, but the work has yet to commit.
 */
static bool
has_barrier_in_hand(Claim *claim, const PartitionRow *row)
{
	PartitionRow pending = *row;

	row_peek(&claim->consumer->tables, &partition_table, &pending);
	return (row->lease.id != 0 && row->lease.barrier) ||
		   pending.barrier_leases != row->barrier_leases;
}

/* A search's callback: could a new lease on the partition be taken? */
static bool
is_free(Search *search, const PartitionRow *row)
{
	Claim *claim = (Claim *) search;

	claim->behind_barrier |= has_barrier_in_hand(claim, row);
	return can_go_on(claim, row) && row->lease.id == 0;
}

/*
 * Lock a partition, and return its row if that is still as the search saw it.
 * The caller then stores it.
 */
static PartitionRow *
take(Claim *claim, int part)
{
	const Definition *def = &claim->consumer->def;
	const PartitionRow *seen = search_row(&claim->search, part);
	PartitionRow *row;

	if (is_busy(claim, seen) ||
		!definition_lock(def, part, ExclusiveLock, false))
		return NULL;
	row = search_row_again(&claim->search, part);
	if (memcmp(&row->head.tid, &seen->head.tid, sizeof(ItemPointerData)) == 0 &&
		(row->head.xmin == seen->head.xmin || row->head.mine))
	{
		search_pin(&claim->search, part);
		return row;
	}
	definition_unlock(def, part, ExclusiveLock);
	return NULL;
}

/* Add an event to the lease, unless that would pass the caller's limits. */
static bool
add_event(Claim *claim, const StoredEvent *stored)
{
	claim->bytes += stored->event.key_bytes + stored->event.headers_bytes +
					stored->event.payload_bytes;
	if (claim->events != NIL && claim->bytes > claim->limits->max_bytes)
		return false;
	claim->events = lappend(claim->events, lease_copy_event(stored));
	return true;
}

/* Choose the id of the partition's next lease. */
static int64
new_lease_id(const PartitionRow *row)
{
	return (int64) pg_prng_uint64_range(&pg_global_prng_state, 1,
										MAX_LEASE_ID) *
			   MAX_PARTITIONS +
		   row->part;
}

/*
 * Lease the claim's events.  The caller has set the lease's through and line.
 */
static void
grant_lease(Claim *claim, PartitionRow *row, int64 id, int32 failures)
{
	SeqSetBuilder seqs;
	ListCell *cell;

	seq_set_begin(&seqs);
	foreach(cell, claim->events)
		seq_set_add(&seqs, ((StoredEvent *) lfirst(cell))->seq);
	claim->lease = (Lease){id, Min(failures, MAX_ATTEMPTS * 2) + 1};
	row->lease.id = id;
	row->lease.attempt = claim->lease.attempt;
	row->lease.pid = MyProcPid;
	row->lease.since = claim->copy.now;
	row->lease.until = claim->copy.now + claim->usecs;
	row->lease.events = list_length(claim->events);
	row->lease.seqs = seq_set_finish(&seqs);
}

/* Add the events behind the first of a line, up to one that has failed. */
static void
gather_line(Claim *claim, const HeldRow *first)
{
	RowScan scan;
	HeldRow held;
	StoredEvent stored = {.seq = first->seq};

	hold_scan_line(&scan, claim->consumer, first->part, first->line);
	while (list_length(claim->events) < claim->limits->max_events &&
		   row_scan_next(&scan, &held))
	{
		if (held.seq <= stored.seq)
			continue;
		hold_event(&held, &stored);
		if (held.retry.attempts > 0 || held.missed > 0 ||
			!add_event(claim, &stored))
			break;
	}
	row_scan_end(&scan);
}

/*
 * Lease the line whose retry is due first.  An event that failed comes alone.
 */
static void
lease_from_hold(Claim *claim, PartitionRow *row)
{
	List *next = hold_list_place(claim->consumer, row->part, HELD_NEXT, 1);
	const HeldRow *first = next ? linitial(next) : NULL;
	StoredEvent stored;

	row->held.due_at = first ? first->retry.at : 0;
	if (first != NULL && first->retry.at <= claim->copy.now)
	{
		hold_event(first, &stored);
		add_event(claim, &stored);
		if (first->retry.attempts == 0)
			gather_line(claim, first);
		row->lease.through = ((StoredEvent *) llast(claim->events))->seq;
		claim->missed = first->missed;
		row->lease.line = first->line;
		row->lease.barrier = false;
		grant_lease(claim, row, new_lease_id(row), first->retry.attempts);
	}
	partition_store(claim->consumer, row);
}

/* Could a retry from the partition's hold be leased, but for its lease? */
static bool
has_retry_due(const Claim *claim, const PartitionRow *row)
{
	return row->held.due_at != 0 && row->held.due_at <= claim->copy.now;
}

/* The time by which a hint says that its partition must be looked at. */
static TimestampTz
due_at(const Claim *claim, const Attention *attention)
{
	const Definition *def = &claim->consumer->def;

	if (clock_is_behind(claim->copy.now, attention->stored_at) ||
		attention->parked_attempts < def->max_attempts ||
		(attention->parked_attempts != PG_INT32_MAX &&
		 OidIsValid(def->dead_letter)))
		return DT_NOBEGIN;
	if (attention->held_since == DT_NOEND)
		return attention->due_at;
	return Min(attention->due_at,
			   hold_expiry(claim->consumer, attention->held_since,
						   attention->held_first_seq));
}

/*
 * The row of the partition that has been due for longest, or NULL.  None is
 * returned twice in a pass.
 */
static const PartitionRow *
next_due(Claim *claim)
{
	Search *search = &claim->search;
	TimestampTz earliest = DT_NOEND;
	const PartitionRow *row;
	Attention attention;
	int found = 0;

	for (int part = 0; part < search->partitions && earliest != DT_NOBEGIN;
		 part++)
	{
		TimestampTz due = due_at(claim, &search->hints[part].attention);

		found = due < earliest ? part : found;
		earliest = Min(earliest, due);
	}
	if (earliest > claim->copy.now)
	{
		retry_by(claim, earliest);
		return NULL;
	}

	row = search_row(search, found);
	attention = partition_attention(row);

	/* Replay writes rows without telling the hints, which outlast promotion. */
	if (!row->head.mine && !row->head.contended &&
		!claim->consumer->stream->standby)
		hints_row_read(rows_hint_key(claim->consumer), found,
					   search->hints[found].stamp, attention);
	if (due_at(claim, &attention) > claim->copy.now)
		retry_by(claim, due_at(claim, &attention));
	search->hints[found].attention = NO_ATTENTION;
	return row;
}

/*
 * Remember a partition that has a loss to tell of.  Another worker that has the
 * partition may be telling it as "missed", but an error is for every worker.
 */
static void
note_unreported(Claim *claim, const PartitionRow *row)
{
	if (row->unreported_events > 0 &&
		!(row->head.contended && claim->consumer->def.skip_gaps))
		claim->unreported =
			list_append_unique_int(claim->unreported, row->part);
}

/* Tend a partition if it needs that and is free.  Returns its row. */
static const PartitionRow *
tend(Claim *claim, const PartitionRow *row)
{
	PartitionRow *taken;

	if (!row->head.contended &&
		tend_is_needed(claim->consumer, &claim->copy, row) &&
		(taken = take(claim, row->part)) != NULL)
	{
		tend_partition(claim->consumer, &claim->copy, taken);
		row = search_row_again(&claim->search, row->part);
	}
	note_unreported(claim, row);
	return row;
}

/* Deal with the partitions that are due, until one of them gives a lease. */
static void
attend(Claim *claim)
{
	const PartitionRow *row;

	while (claim->events == NIL && (row = next_due(claim)) != NULL)
	{
		PartitionRow *taken;

		row = tend(claim, row);
		if (claim->limits != NULL && row->lease.id == 0 &&
			has_retry_due(claim, row) &&
			(taken = take(claim, row->part)) != NULL)
			lease_from_hold(claim, taken);
	}
}

/*
 * The search has stopped at a barrier, so the partitions that it wanted have
 * nothing earlier in the stream.  Is every other earlier event done, too?
 */
static bool
barrier_is_next(Claim *claim)
{
	Search *search = &claim->search;

	if (search->passed_over)
		return false;
	for (int part = 0; part < search->partitions; part++)
	{
		const PartitionRow *row = search_row(search, part);

		if (row->held.events > 0 || row->lease.id != 0 || is_busy(claim, row))
			return false;
	}
	return is_free(search, search_row(search, search->reader.part));
}

/* The partition of the next event that could be leased, or -1. */
static int
next_work(Claim *claim)
{
	int part = search_next(&claim->search);

	if (part < 0 || claim->behind_barrier ||
		(claim->search.at_barrier && !barrier_is_next(claim)))
		return -1;
	return part;
}

/*
 * Move an event to the hold behind its key, or make the partition wait for it.
 */
static bool
divert(Claim *claim, PartitionRow *row, const StoredEvent *stored, int64 lease)
{
	int64 bytes = hold_event_bytes(&stored->event);

	if (!hold_has_room(claim->consumer, row, bytes))
	{
		if (claim->events == NIL)
		{
			row->waiting_seq = stored->seq;
			row->waiting_bytes = bytes;
		}
		return false;
	}
	hold_add(claim->consumer, row, stored,
			 (HeldRow){.place = HELD_BEHIND,
					   .retry.at = claim->copy.now,
					   .diverted_by = lease});
	row->passed_events++;
	if (claim->events == NIL)
		row->acked_seq = stored->seq;
	return true;
}

/* How often an event in the stream has failed. */
static int32
failures_of(const PartitionRow *row, int64 seq)
{
	if (seq == row->retry_seq)
		return row->retry.attempts;
	return seq <= row->retry_through;
}

/* Read on to the partition's next event that may join the lease. */
static bool
read_on(Claim *claim, const PartitionRow *row)
{
	Search *search = &claim->search;
	int64 max_events = Min(claim->limits->max_events, PG_INT32_MAX);
	int64 last_seq = MAX_SEQ;

	if (claim->events != NIL)
	{
		const StoredEvent *first = linitial(claim->events);

		if (list_length(claim->events) >= max_events || search->at_barrier ||
			first->seq <= row->retry_through)
			return false;
		last_seq = first->seq + Max(MIN_LOOKAHEAD_EVENTS,
									2 * max_events * search->partitions);
	}
	return layouts_next_event(&search->layouts, &search->reader, last_seq,
							  true) &&
		   !event_is_barrier(&search->reader.current.event);
}

/*
 * Lease the search's event and its partition's next ones, but for those whose
 * key is held.  If that is all of them, there is no lease.
 */
static void
lease_from_stream(Claim *claim, PartitionRow *row)
{
	Search *search = &claim->search;
	const StoredEvent *current = &search->reader.current;
	int64 id = new_lease_id(row);
	HeldKeys keys;

	Assert(definition_is_locked(&claim->consumer->def, LOCK_SEARCH, ShareLock));
	hold_load_keys(claim->consumer, row, &keys);
	search_narrow(search, row->part);
	row->acked_seq = Max(row->acked_seq, search->position);
	row->floor_seq = search_floor(search);
	row->waiting_seq = 0;
	do
	{
		if (hold_has_key(claim->consumer, row, &keys, &current->event)
				? !divert(claim, row, current, id)
				: !add_event(claim, current))
			break;
		row->lease.through = current->seq;
	} while (read_on(claim, row));

	if (claim->events != NIL)
	{
		claim->missed = row->missed;
		row->lease.line = 0;
		row->lease.barrier = search->at_barrier;
		row->barrier_leases += search->at_barrier;
		grant_lease(
			claim, row, id,
			failures_of(row, ((StoredEvent *) linitial(claim->events))->seq));
	}
	progress_count_taken(search, row);
	FAULT_POINT("lease_store");
	partition_store(claim->consumer, row);
}

/*
 * A partition to record a loss in.  It must be one that the gap lies ahead of
 * if this transaction fails, so that the next claim meets it again.
 */
static PartitionRow *
take_recorder(Claim *claim)
{
	Search *search = &claim->search;
	PartitionRow *row = NULL;

	for (int part = 0; row == NULL && part < search->partitions; part++)
		if (search->hints[part].done_seq < search->gap.last &&
			search_row(search, part)->head.mine)
			row = take(claim, part);
	for (int part = 0; row == NULL && part < search->partitions; part++)
		if (search->hints[part].done_seq < search->gap.last &&
			search_row(search, part)->lease.id == 0)
			row = take(claim, part);
	return row;
}

/* Record what was lost in the gap that the search has met. */
static void
settle_gap(Claim *claim)
{
	Consumer *consumer = claim->consumer;
	LossList losses = {0};
	PartitionRow *row;
	Ledger ledger;
	StateCopy copy;
	Range loss;

	Assert(definition_is_locked(&consumer->def, LOCK_SEARCH, ExclusiveLock));

	/* A claim that opened the stream before a trim must see it from now on. */
	upkeep_stream(consumer->stream, true);
	loss = progress_count_loss(&claim->search, &ledger, &copy, true);
	if (loss.count > 0)
	{
		if ((row = take_recorder(claim)) == NULL)
			return;
		gaps_explain(consumer, &copy, loss, &losses);
		partition_lose(consumer, row, &losses);
		row->passed_events += loss.count;
		row->counted_seq = ledger.counted_seq;
		row->counted_events = ledger.counted_events;
		partition_store(consumer, row);
		note_unreported(claim, row);
	}
	search_clear_gap(&claim->search);
}

/*
 * Take the partition with the oldest work, unless the search must be repeated.
 */
static PartitionRow *
take_work(Claim *claim, bool may_cross_gap)
{
	Search *search = &claim->search;
	int part;

	while ((part = next_work(claim)) >= 0 &&
		   (may_cross_gap || search->gap.count == 0))
	{
		PartitionRow *row = take(claim, part);

		if (row != NULL || search->at_barrier)
			return row;
		search_pass_over(search, part);
	}
	return NULL;
}

/* The losses that no worker has been told of.  With clear, this one is told. */
static Range
collect_unreported(Claim *claim, bool clear)
{
	Range loss = {MAX_SEQ, 0, 0};
	ListCell *cell;

	foreach(cell, claim->unreported)
	{
		PartitionRow *row = search_row_again(&claim->search, lfirst_int(cell));

		if (row->unreported_events == 0 ||
			(clear && (row = take(claim, row->part)) == NULL))
			continue;
		loss.first = Min(loss.first, row->unreported_after + 1);
		loss.last = Max(loss.last, row->lost_through);
		loss.count += row->unreported_events;
		row->unreported_events = 0;
		if (clear)
			partition_store(claim->consumer, row);
	}
	return loss;
}

/*
 * Raise SR001 if the claim has met a loss.  This must come before the search
 * ends: others would take the loss for settled, though its record is about to
 * be rolled back, and go on past it.
 */
static void
refuse_loss(Claim *claim)
{
	Range loss = collect_unreported(claim, false);

	if (loss.count > 0)
		deliver_report_gap(&claim->copy, &loss, claim->consumer->def.name,
						   true);
}

/*
 * Try for a lease, with LOCK_SEARCH in *mode.  Returns whether there is nothing
 * more to try.
 */
static bool
make_pass(Claim *claim, LOCKMODE *mode)
{
	const Definition *def = &claim->consumer->def;
	LOCKMODE held = *mode;
	PartitionRow *row = NULL;
	bool last;

	definition_lock(def, LOCK_SEARCH, held, true);
	begin_pass(claim, is_free, GetActiveSnapshot());
	attend(claim);
	if (claim->events == NIL)
		row = take_work(claim, held == ExclusiveLock);
	if (row != NULL)
		lease_from_stream(claim, row);

	if (claim->search.gap.count > 0 && held == ExclusiveLock)
		settle_gap(claim);
	else if (claim->search.gap.count > 0)
		*mode = ExclusiveLock;
	last = claim->events != NIL || (row == NULL && *mode == held);
	if (!def->skip_gaps && (last || held == ExclusiveLock))
		refuse_loss(claim);
	search_end(&claim->search);
	definition_unlock(def, LOCK_SEARCH, held);
	return last;
}

/* A claim that has found nothing yet. */
static Claim *
new_claim(Consumer *consumer)
{
	Claim *claim = palloc(sizeof(Claim));

	memset(&claim->consumer, 0, sizeof(Claim) - offsetof(Claim, consumer));
	claim->consumer = consumer;
	claim->retry_at = DT_NOEND;
	return claim;
}

/*
 * Put the losses that no worker has been told of on the lease's first event.
 * Returns all that the event then has.
 */
static int64
attach_losses(Claim *claim)
{
	int64 lost = collect_unreported(claim, true).count;
	PartitionRow row;

	if (lost == 0)
		return claim->missed;
	partition_fetch(claim->consumer, (int) (claim->lease.id % MAX_PARTITIONS),
					&row);
	if (row.lease.line == 0)
		row.missed += lost;
	else
	{
		HeldRow *held =
			hold_find(claim->consumer, row.part,
					  ((StoredEvent *) linitial(claim->events))->seq);

		held->missed += lost;
		hold_update(claim->consumer, &row, held);
	}
	partition_store(claim->consumer, &row);
	return claim->missed + lost;
}

/* Hand out the events, with any loss on the first. */
static void
emit_events(Claim *claim, Delivery *delivery)
{
	int64 missed = attach_losses(claim);
	int64 events = list_length(claim->events);
	ListCell *cell;

	delivery->missed = missed;
	foreach(cell, claim->events)
	{
		delivery->emit(delivery->sink, lfirst(cell), missed);
		delivery->last_seq = ((StoredEvent *) lfirst(cell))->seq;
		delivery->events++;
		missed = 0;
	}

	/* For depth_history.  The exact lag would take every partition's row. */
	measure_note_ack(
		claim->consumer->stream, claim->consumer->def.id, events,
		Max(0, state_used(&claim->copy.state, search_floor(&claim->search) + 1,
						  claim->copy.committed_seq) -
				   events));
}

/* Lease events for usecs, and hand them to the delivery's sink. */
void
claim_events(Consumer *consumer, int64 usecs, Lease *lease, Delivery *delivery)
{
	LOCKMODE mode = ShareLock;
	Claim *claim;

	*lease = (Lease){0};
	delivery->events = 0;
	if (consumer->def.paused)
		return;
	claim = new_claim(consumer);
	claim->limits = delivery;
	claim->usecs = usecs;
	while (!make_pass(claim, &mode))
		CHECK_FOR_INTERRUPTS();

	*lease = claim->lease;
	if (claim->events != NIL)
		emit_events(claim, delivery);
	list_free_deep(claim->events);
	pfree(claim);
}

/* Accept the loss that a claim would meet, and move past nothing else. */
int64
claim_skip_gap(Consumer *consumer)
{
	Claim *claim = new_claim(consumer);

	definition_lock(&consumer->def, LOCK_SEARCH, ExclusiveLock, true);
	begin_pass(claim, is_free, NULL);
	for (int part = 0; part < claim->search.partitions; part++)
		tend(claim, search_row(&claim->search, part));
	search_next(&claim->search);
	if (claim->search.gap.count > 0)
		settle_gap(claim);
	search_end(&claim->search);
	definition_unlock(&consumer->def, LOCK_SEARCH, ExclusiveLock);
	return collect_unreported(claim, true).count;
}

/* Has the partition's lease run out, with nobody dealing with it? */
static bool
is_abandoned(const Claim *claim, const PartitionRow *row)
{
	return row->lease.id != 0 && row->lease.until <= claim->copy.now &&
		   !row->head.contended;
}

/*
 * As is_free, once a claim has ended the partition's lease if it has expired.
 */
static bool
would_be_free(Search *search, const PartitionRow *row)
{
	Claim *claim = (Claim *) search;

	if (is_abandoned(claim, row) && !row->lease.barrier)
		return can_go_on(claim, row);
	return is_free(search, row);
}

/* Would a claim do anything for a partition that is due? */
static bool
is_worth_attending(Claim *claim, const PartitionRow *row)
{
	Consumer *consumer = claim->consumer;
	TimestampTz retry_at;

	if (is_busy(claim, row))
		return false;
	if ((row->unreported_events > 0 && !consumer->def.skip_gaps) ||
		clock_is_behind(claim->copy.now, row->stored_at))
		return true;
	if (row->lease.id == 0)
	{
		if (OidIsValid(consumer->def.dead_letter) &&
			(row->held.parked_keys > 0 || row->retry_seq > row->acked_seq))
			retry_by(claim, claim->copy.now + PARKED_RETRY_USECS);
		if (row->held.due_at != 0)
			retry_by(claim, row->held.due_at);
		return has_retry_due(claim, row) ||
			   tend_is_needed(consumer, &claim->copy, row);
	}
	if (!is_abandoned(claim, row))
	{
		retry_by(claim, row->lease.until);
		return false;
	}

	/* Its events would only move to the hold, so the waiter can sleep on. */
	retry_at = lease_retry_after_expiry(consumer, row);
	retry_by(claim, retry_at);
	if (row->lease.line == 0 && !row->lease.barrier)
		search_assume_done(&claim->search, row->part, row->lease.through);
	return retry_at <= claim->copy.now ||
		   (has_retry_due(claim, row) &&
			(row->lease.line == 0 || row->held.keys > 1));
}

/*
 * Would a claim now return events or an error, or move events to the hold or to
 * the dead letters?  If not, lower *retry_at to when that may change.
 */
bool
claim_is_possible(Consumer *consumer, TimestampTz *retry_at)
{
	const PartitionRow *row;
	bool possible = false;
	Claim *claim;

	if (consumer->def.paused)
		return false;
	claim = new_claim(consumer);
	begin_pass(claim, would_be_free, NULL);
	while (!possible && (row = next_due(claim)) != NULL)
		possible = is_worth_attending(claim, row);
	possible = possible || next_work(claim) >= 0;
	if (!possible && claim->search.gap.count > 0)
	{
		Ledger ledger;
		StateCopy copy;

		if (progress_count_loss(&claim->search, &ledger, &copy, false).count ==
			0)
			search_clear_gap(&claim->search);
		else
			possible = !consumer->def.skip_gaps;
	}
	search_end(&claim->search);
	*retry_at = Min(*retry_at, claim->retry_at);
	pfree(claim);
	return possible;
}
