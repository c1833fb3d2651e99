/*
 * claim.c
 *	  Leasing the oldest events that wait for no other.
 *
 * A claim reads the stream until the board has enough to choose from.  It then
 * takes the oldest events of its share of the ready lines.  It never waits for
 * another worker's transaction, but passes over the lines that one has pinned.
 *
 * Chores pin lines too, and the transaction may stay open for long.  So a claim
 * does only those that stand between it and an event; see chores.c.
 */
#include "postgres.h"

#include "board/barrier.h"
#include "common/pg_prng.h"
#include "consumer/claim.h"
#include "consumer/work.h"
#include "miscadmin.h"
#include "stream/measure.h"
#include "utils/snapmgr.h"

/* A lease must be exact as a JavaScript number. */
#define MAX_LEASE_ID ((UINT64CONST(1) << 53) - 1)

/* A claim looks for no more keys than this to work out its share. */
#define MAX_SHARED_KEYS 32768

/* A rollback to a savepoint frees lines, and wakes nobody. */
#define BUSY_RETRY_USECS (USECS_PER_SEC / 2)

/* Nor does anything say when a dead-letter stream has room again. */
#define PARKED_RETRY_USECS USECS_PER_SEC

/* An event for the worker, in one allocation. */
typedef struct Claimed
{
	StoredEvent stored;
	int32 attempt;
	int64 missed;
} Claimed;

/* A line that the claim has taken, and that has more events. */
typedef struct Taken
{
	Queued queued; /* by the seq of next */
	Entry *next;
	int64 events;
} Taken;

typedef struct Claim
{
	const ClaimRequest *request;
	int64 max_events;
	int64 max_bytes;
	Lease *lease; /* NULL until it has an event, unless it adds to one */
	Fetcher fetcher;
	Queue taken;
	List *events; /* of Claimed */
	int64 bytes;
	bool has_trial; /* its lease is known to have an event that is on trial */
	bool is_over;	/* it is to take nothing more */
	Work work;
} Claim;

/* Could one more lease have events?  own is the caller's, or NULL. */
static bool
has_free_place(Work *work, const Lease *own)
{
	Board *board = work->board;
	const Writer *self = change_own_writer(board);
	int64 workers = board->busy_leases - work->expired_leases;
	dlist_iter iter;

	if (!change_is_seen(board->forgotten_xid, true))
		return false;
	if (own != NULL && own->expiry.queue != NULL)
		return true;

	/* A worker whose acknowledgement has yet to commit is still at work. */
	dlist_foreach(iter, &board->writers)
	{
		const Writer *writer = dlist_container(Writer, in_board, iter.cur);
		const Lease *lease;

		if (writer == self || writer->last_lease == 0)
			continue;
		lease = board_find_lease(board, writer->last_lease);
		workers +=
			lease == NULL || (lease != own && lease->expiry.queue == NULL);
	}
	return workers < work->consumer->def.partitions &&
		   (work->consumer->def.partitions > 1 ||
			change_is_seen(board->last_xid, false));
}

/* The lines that are ready for this transaction, and their events, as a sum. */
static Queue
count_ready(Board *board)
{
	const Writer *own = change_own_writer(board);
	Queue sum = board->ready;

	sum.members += own ? own->ready.members : 0;
	sum.events += own ? own->ready.events : 0;
	return sum;
}

/* The ready line with the oldest event, or NULL. */
static Line *
first_ready(Board *board)
{
	Writer *own = change_own_writer(board);
	Queued *first = queue_first(&board->ready);
	Queued *own_first = own ? queue_first(&own->ready) : NULL;

	if (own_first != NULL && (first == NULL || own_first->rank < first->rank))
		first = own_first;
	return first ? LineOfTurn(first) : NULL;
}

/* Among how many workers the claim is to share the keys. */
static int64
count_sharers(const Claim *claim)
{
	int64 partitions = claim->work.consumer->def.partitions;

	if (claim->request->lease == NULL)
		return partitions;
	return Min(partitions, Max(1, claim->work.board->open_leases));
}

/* Read the stream until each worker could fill a claim like this one. */
static void
look_ahead(Claim *claim)
{
	Board *board = claim->work.board;
	int64 wanted =
		Max(claim->max_events,
			Min(claim->max_events * count_sharers(claim), MAX_SHARED_KEYS));

	for (;;)
	{
		Queue ready = count_ready(board);

		if ((ready.members >= claim->max_events &&
			 ready.members + board->leased_lines >= wanted) ||
			(claim->request->max_per_key == 0 && ready.events >= 2 * wanted) ||
			!intake_read(&claim->work))
			return;
	}
}

/* How many lines the claim may take. */
static int64
count_share(const Claim *claim)
{
	Board *board = claim->work.board;
	int64 ready = count_ready(board).members;
	int64 sharers = count_sharers(claim);
	int64 free = Max(1, sharers - board->busy_leases);
	int64 share = (ready + board->leased_lines + sharers - 1) / sharers;

	if (claim->request->lease == NULL)
		share = Min(share, (ready + free - 1) / free);
	return Max(1, share);
}

/* Copy some bytes to *space, and move that on.  NULL stays NULL. */
static const char *
copy_bytes(char **space, const char *bytes, uint32 length)
{
	char *copy = *space;

	if (bytes == NULL)
		return NULL;
	*space += length;
	return memcpy(copy, bytes, length);
}

/* Keep a copy of an event, until the board has been let go. */
static void
keep_event(Claim *claim, const StoredEvent *stored, const EntryState *state)
{
	const Event *event = &stored->event;
	Claimed *claimed = palloc(sizeof(Claimed) + EventContentBytes(event));
	Event *copy = &claimed->stored.event;
	char *space = (char *) (claimed + 1);

	*claimed = (Claimed){*stored, state->retry.attempts + 1, state->missed};
	copy->headers = copy_bytes(&space, event->headers, event->headers_bytes);
	copy->key = copy_bytes(&space, event->key, event->key_bytes);
	copy->payload = copy_bytes(&space, event->payload, event->payload_bytes);
	claim->events = lappend(claim->events, claimed);
}

/* The claim has found its first event.  It gets any loss that is untold. */
static int64
begin_granting(Claim *claim)
{
	Work *work = &claim->work;
	int64 missed = change_tellable(work->board);

	while (claim->lease == NULL)
	{
		int64 id = (int64) pg_prng_uint64_range(&pg_global_prng_state, 1,
												MAX_LEASE_ID);

		if (board_find_lease(work->board, id) == NULL)
			claim->lease = board_create_lease(work->board, id);
	}
	steps_grant(work, claim->lease, STEP_GRANT, claim->request->usecs,
				claim->request->worker);
	steps_add_untold(work, -missed);
	return work->draft.missed = missed;
}

/*
 * Does the claim's snapshot see the transaction that published a held event? It
 * does if it sees another's copy.  Otherwise only the stream can tell.
 */
static bool
sees_held_event(Claim *claim, const HeldRow *row)
{
	Fetched fetched;

	if (!row->head.mine &&
		!XidInMVCCSnapshot(row->head.xmin, claim->fetcher.snapshot))
		return true;
	fetched = intake_fetch(&claim->work, &claim->fetcher, row->seq);
	return fetched == FETCH_EVICTED ? row->head.mine
									: fetched != FETCH_INVISIBLE;
}

/* Lease the first event of an entry.  Returns its own entry, or NULL. */
static Entry *
take_event(Claim *claim, Entry *entry)
{
	Work *work = &claim->work;
	const StoredEvent *stored = &claim->fetcher.reader.current;
	EntryState state = entry->state;
	Fetched fetched;
	Loaded loaded;

	if (state.copied)
	{
		fetched = tend_load(work, &claim->fetcher, entry, &loaded);
		stored = &loaded.stored;
		if (!sees_held_event(claim, &loaded.row))
			fetched = FETCH_INVISIBLE;
	}
	else
		fetched = intake_fetch(work, &claim->fetcher, EntrySeq(entry));
	if (fetched == FETCH_UNWANTED)
	{
		tend_finish(work, entry_split(work->board, entry), false);
		return NULL;
	}
	if (fetched == FETCH_FOUND)
		claim->bytes += (int64) EventContentBytes(&stored->event);
	if (fetched != FETCH_FOUND ||
		(claim->events != NIL && claim->bytes > claim->max_bytes))
	{
		claim->is_over = fetched != FETCH_EVICTED || claim->events != NIL;
		if (entry->line->turn.queue != NULL)
			queue_put(&work->board->aside, &entry->line->turn, 0, 0);
		return NULL;
	}

	if (claim->events == NIL)
		state.missed += begin_granting(claim);
	keep_event(claim, stored, &state);
	state.lease = claim->lease;
	entry = entry_split(work->board, entry);
	steps_set_entry(work, entry, state);
	return entry;
}

/* Must the event have a new lease to itself? */
static bool
comes_alone(const Entry *entry)
{
	return entry->state.retry.attempts > 0 ||
		   retry_is_failing(&entry->state.retry) ||
		   tables_barrier(entry->tables) != BARRIER_NONE;
}

/* An event has been taken, as the last of that many of its line. */
static void
note_taken(Claim *claim, Entry *entry, Taken *taken)
{
	Entry *next = entry_next(entry);
	int64 events = taken ? taken->events + 1 : 1;

	if (comes_alone(entry))
	{
		claim->is_over = claim->request->lease == NULL;
		return;
	}
	if (next == NULL || events == claim->request->max_per_key ||
		next->state.retry.verdict != VERDICT_NONE || comes_alone(next))
		return;
	if (taken == NULL)
		taken = palloc0(sizeof(Taken));
	taken->next = next;
	taken->events = events;
	queue_put(&claim->taken, &taken->queued, EntrySeq(next), 0);
}

/* Is a ready line's first event only for a claim that has done its chore? */
static bool
needs_chore(const Board *board, Line *line)
{
	return line->leased > 0 || entry_is_mark(line_first(line)) ||
		   line->expires_at <= board->now;
}

/*
 * Can a ready line's first event be taken?  If not, the line leaves its queue.
 * has_taken is whether the call has events already, which rules chores out.
 */
static bool
is_available(Work *work, Line *line, bool has_taken)
{
	Board *board = work->board;

	if (needs_chore(board, line))
	{
		work->chores_left = FEW_CHORES;
		tend_line(work, line);
		if (line->turn.queue != NULL && line->turn.queue != &board->delayed &&
			needs_chore(board, line))
			queue_put(&board->aside, &line->turn, 0, 0);
		return false;
	}
	if (!change_is_seen(line->last_xid, line->has_rivals))
		queue_put(&board->aside, &line->turn, 0, 0);
	else if (barrier_stops(board, line_first(line)))
	{
		barrier_put_off(board, line);
		if (!has_taken)
			tend_waiting_barrier(work, line);
	}
	else
		return true;
	return false;
}

/*
 * Put a ready line aside if its first event is on trial, while a lease has one
 * that is.  The lease may be NULL.  *has_trial remembers that of the lease.
 */
static bool
awaits_its_trial(Work *work, Line *line, Lease *lease, bool *has_trial)
{
	int64 max_attempts = work->consumer->def.max_attempts;
	dlist_iter iter;

	if (lease == NULL || line->leased > 0 ||
		!retry_is_on_trial(&line_first(line)->state.retry, max_attempts))
		return false;
	dlist_reverse_foreach(iter, &lease->entries)
	{
		if (*has_trial)
			break;
		*has_trial = retry_is_on_trial(
			&dlist_container(Entry, in_lease, iter.cur)->state.retry,
			max_attempts);
	}
	if (*has_trial)
		queue_put(&work->board->aside, &line->turn, 0, 0);
	return *has_trial;
}

/* Try to take the first event of a ready line.  Returns whether it did. */
static bool
take_line(Claim *claim, Line *line)
{
	Work *work = &claim->work;
	Entry *entry;

	/* Its copies may only need another look, which writes nothing. */
	if (claim->events != NIL)
	{
		work->chores_left = 0;
		tend_expire_copies(work, line);
	}
	entry = line_first(line);

	/* It is left for the next claim, of which it will be the first. */
	if (claim->events != NIL && claim->request->lease == NULL &&
		(comes_alone(entry) || line->leased > 0))
		claim->is_over = true;

	else if (awaits_its_trial(work, line, claim->lease, &claim->has_trial))
		return false;

	/* A chore can give up the events of another line, which may be taken. */
	else if (claim->events != NIL && needs_chore(work->board, line))
	{
		queue_put(&work->board->aside, &line->turn, 0, 0);
		claim->is_over = work->consumer->def.partitions == 1;
	}
	else if (is_available(work, line, claim->events != NIL) &&
			 (entry = take_event(claim, entry)))
	{
		note_taken(claim, entry, NULL);
		return true;
	}
	return false;
}

/* Take the oldest events of the claim's share of the ready lines. */
static void
take_events(Claim *claim)
{
	Board *board = claim->work.board;
	int64 lines_left = count_share(claim);

	while (!claim->is_over && list_length(claim->events) < claim->max_events)
	{
		Line *line = lines_left > 0 ? first_ready(board) : NULL;
		Taken *taken = (Taken *) queue_first(&claim->taken);
		Entry *entry;

		CHECK_FOR_INTERRUPTS();
		if (taken != NULL &&
			(line == NULL || taken->queued.rank < line->turn.rank))
		{
			queue_put(NULL, &taken->queued, 0, 0);
			if (!barrier_stops(board, taken->next) &&
				(entry = take_event(claim, taken->next)) != NULL)
				note_taken(claim, entry, taken);
		}
		else if (line != NULL)
			lines_left -= take_line(claim, line);
		else
			break;

		/* Each leased event takes far more of the board than one that waits. */
		if (list_length(claim->events) % 1024 == 1023 && !board_may_grow(board))
			break;
	}
}

/* Record the loss that the claim has met, or raise SR001. */
static void
settle_loss(Work *work, bool with_gap)
{
	const Definition *def = &work->consumer->def;
	Range loss = tend_find_loss(work, with_gap, def->skip_gaps);

	if (loss.count > 0 && !def->skip_gaps)
		deliver_report_gap(&work->copy, &loss, def->name, true);
}

/* Read more of the stream, and settle a gap.  False if there is no more. */
bool
claim_read_on(Work *work)
{
	if (intake_read(work))
		return true;
	if (work->board->gap_through <= work->board->read_through)
		return false;
	settle_loss(work, true);
	return true;
}

/* Say once that a consumer cannot look for work beyond its backlog. */
static void
warn_if_full(Work *work)
{
	if (work->is_full && !work->board->was_full)
		ereport(
			WARNING,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg(
				 "consumer \"%s\" of stream \"%s\" cannot look further ahead",
				 work->consumer->def.name, work->consumer->stream->name),
			 errdetail("Later events wait until some of its backlog is done."),
			 errhint(
				 "Mend its failing keys, or raise stream_ring.consumer_memory.")));
	work->board->was_full = work->is_full;
}

/* Take what there is to take, with whatever must be done before that. */
static void
find_events(Claim *claim)
{
	Work *work = &claim->work;
	Board *board = work->board;
	bool has_tended = false;

	tend_expire_leases(work);
	for (;;)
	{
		bool has_place = has_free_place(work, claim->lease);
		int64 tail;

		CHECK_FOR_INTERRUPTS();
		if (has_place)
			look_ahead(claim);
		settle_loss(work, false);
		tail = work->copy.state.hot.tail.seq;
		barrier_review(board);
		if (has_place)
			take_events(claim);
		if (claim->events != NIL || claim->is_over)
			return;

		if (tail != work->copy.state.hot.tail.seq)
			board_place_again(board, &board->aside);
		else if (has_place && intake_read(work))
			continue;
		else if (!has_tended)
		{
			has_tended = true;
			board_place_again(board, &board->aside);
			if (!tend_chores(work, MANY_CHORES) &&
				board->gap_through <= board->read_through &&
				board->lowest_waiting >= tail)
				break;
		}
		else if (board->gap_through > board->read_through)
		{
			settle_loss(work, true);
			has_tended = false;
		}
		else
			break;
	}
	warn_if_full(work);
}

/* Lease events, and hand them to the delivery's sink. */
void
claim_events(Consumer *consumer, const ClaimRequest *request, Grant *grant,
			 Delivery *delivery)
{
	Claim *claim;
	Work *work;
	int64 backlog;
	ListCell *cell;

	*grant = (Grant){0};
	delivery->events = 0;
	if (consumer->def.paused && request->lease == NULL)
		return;
	claim = palloc(sizeof(Claim));
	work = &claim->work;
	memset(claim, 0, offsetof(Claim, work));
	claim->request = request;
	claim->max_events = Min(delivery->max_events, PG_INT32_MAX);
	claim->max_bytes = delivery->max_bytes;
	claim->fetcher.snapshot = GetActiveSnapshot();
	queue_init(&claim->taken);

	work_begin(work, consumer, WORK_WRITE);
	if (request->lease != NULL)
	{
		claim->lease = lease_open(work, *request->lease, true);
		steps_grant(work, claim->lease, STEP_GRANT, request->usecs,
					request->worker);
	}
	if (!consumer->def.paused && change_monopolist(work->board) == NULL)
		find_events(claim);
	intake_end_fetching(&claim->fetcher);
	grant->lease = claim->lease ? claim->lease->indexed.id : 0;
	backlog = work->board->ready.events +
			  state_used(&work->copy.state, work->board->read_through + 1,
						 work->copy.committed_seq);
	work_end(work);

	foreach(cell, claim->events)
	{
		const Claimed *claimed = lfirst(cell);

		grant->attempt = claimed->attempt;
		delivery->emit(delivery->sink, &claimed->stored, claimed->missed);
		delivery->events++;
	}

	/* For depth_history.  The exact lag would take the ledger. */
	if (claim->events != NIL)
		measure_note_ack(consumer->stream, consumer->def.id, delivery->events,
						 backlog);
	list_free_deep(claim->events);
	pfree(claim);
}

/* Read the stream until a line is ready.  Returns false if none is. */
bool
claim_find_ready(Work *work)
{
	barrier_review(work->board);
	for (;;)
	{
		Line *line = first_ready(work->board);

		if (line == NULL ? !intake_read(work) : is_available(work, line, false))
			return line != NULL;
	}
}

/* Do unwanted events that no step has passed take much of the stream? */
static bool
has_much_to_skip(Work *work)
{
	const StreamSettings *settings = &work->consumer->stream->settings;
	const Skipped *run = work->board->skipped;
	Lag lag;

	if (work->filter == NULL || run == NULL)
		return false;
	copy_measure(&work->copy, run->first - 1, &lag);
	return work->is_full || lag.bytes >= settings->max_bytes / 4 ||
		   (settings->max_events > 0 && lag.events >= settings->max_events / 4);
}

/* Would a claim return events or an error, or have a chore to do? */
static bool
has_work(Work *work, int64 lease)
{
	Board *board = work->board;
	bool skip_gaps = work->consumer->def.skip_gaps;
	bool has_trial = false;

	tend_expire_leases(work);
	if (tend_find_loss(work, false, false).count > 0 && !skip_gaps)
		return true;
	while (!work->wants_to_write &&
		   has_free_place(work, board_find_lease(board, lease)))
	{
		Lag lag;

		while (claim_find_ready(work))
			if (!awaits_its_trial(work, first_ready(board),
								  board_find_lease(board, lease), &has_trial))
				return true;
		if (board->gap_through <= board->read_through)
			break;
		if (tend_find_loss(work, true, false).count == 0)
			continue;
		copy_measure(&work->copy, board->gap_through, &lag);
		if (!skip_gaps || lag.events > 0)
			return true;
		break;
	}
	tend_chores(work, FEW_CHORES);
	return work->wants_to_write || has_much_to_skip(work);
}

/* Lower a time to that of a queue's first member. */
static void
retry_by_first(TimestampTz *retry_at, Queue *queue, TimestampTz now)
{
	const Queued *first = queue_first(queue);

	if (first != NULL && first->rank > now)
		*retry_at = Min(*retry_at, first->rank);
}

/*
 * Is a claim worth making, which adds to that lease unless it is 0?  If not,
 * lower *retry_at to when that may change.
 */
bool
claim_is_possible(Consumer *consumer, int64 lease, TimestampTz *retry_at)
{
	Work work;
	Board *board;
	Writer *own;
	bool possible;

	if (consumer->def.paused)
		return false;
	work_begin(&work, consumer, WORK_LOOK);
	board = work.board;
	possible = change_monopolist(board) == NULL && has_work(&work, lease);
	retry_by_first(retry_at, &board->delayed, board->now);
	retry_by_first(retry_at, &board->chores, board->now);
	retry_by_first(retry_at, &board->leases, board->now);
	if ((own = change_own_writer(board)) != NULL)
		retry_by_first(retry_at, &own->leases, board->now);
	if (work.expired_leases > 0)
		*retry_at = Min(*retry_at, work.expired_retry_at);
	if (!dlist_is_empty(&board->writers))
		*retry_at = Min(*retry_at, board->now + BUSY_RETRY_USECS);
	if (board->stuck_letter_bytes > 0)
		*retry_at = Min(*retry_at, board->now + PARKED_RETRY_USECS);
	work_end(&work);
	return possible;
}
