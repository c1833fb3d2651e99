/*
 * board.c
 *	  A shared consumer's undone events, arranged by what can be done next.
 *
 * The board is a cache.  It says what the consumer's rows and the stream say,
 * with the changes of open transactions applied.  Each line is in the queue
 * that suits its first event, so a claim touches only the lines that it takes.
 *
 * Nothing here is undone by a rollback; see change.c for that.  No function
 * checks for interrupts, so an error finds the board whole.
 */
#include "postgres.h"

#include "board/board.h"
#include "common/hashfn.h"

#define BUCKETS_PER_PAGE ((int) (ARENA_PAGE_BYTES / sizeof(Indexed *)))
#define MAX_IDLE_LINES 4096

#define EntryBytes(steps_) (offsetof(Entry, steps) + (steps_) * sizeof(uint16))
#define MAX_STEPS \
	((int) ((MAX_ARENA_OBJECT - offsetof(Entry, steps)) / sizeof(uint16)))

/* A pairing heap has its greatest member first. */
static int
compare_ranks(const pairingheap_node *a, const pairingheap_node *b, void *arg)
{
	int64 x = ((const Queued *) a)->rank;
	int64 y = ((const Queued *) b)->rank;

	return (x < y) - (x > y);
}

/* The library is preloaded, so the function has one address in all backends. */
void
queue_init(Queue *queue)
{
	*queue = (Queue){.heap.ph_compare = compare_ranks};
}

/* Move a member to a queue, or with NULL out of any. */
void
queue_put(Queue *queue, Queued *member, int64 rank, int64 events)
{
	Queue *old = member->queue;
	bool moves = queue != old || rank != member->rank;

	if (old != NULL)
	{
		old->members--;
		old->events -= member->events;
		if (moves)
			pairingheap_remove(&old->heap, &member->node);
	}
	member->queue = queue;
	member->rank = rank;
	member->events = events;
	if (queue != NULL)
	{
		queue->members++;
		queue->events += events;
		if (moves)
			pairingheap_add(&queue->heap, &member->node);
	}
}

/* NULL if the queue is empty. */
Queued *
queue_first(Queue *queue)
{
	return (Queued *) queue->heap.ph_root;
}

/* The head of the chain that has an id. */
static Indexed **
bucket_of(Board *board, int64 id)
{
	uint32 hash = murmurhash32((uint32) id ^ (uint32) (id >> 32));

	return &board->index[hash / BUCKETS_PER_PAGE & (board->index_pages - 1)]
						[hash % BUCKETS_PER_PAGE];
}

/* Put something at the head of its chain. */
static void
link_indexed(Board *board, Indexed *indexed)
{
	Indexed **bucket = bucket_of(board, indexed->id);

	indexed->next = *bucket;
	*bucket = indexed;
}

/* Double the index, if its chains have grown long. */
static void
grow_index(Board *board)
{
	int old = board->index_pages;

	if (old == MAX_INDEX_PAGES ||
		board->indexed_count < (int64) old * BUCKETS_PER_PAGE)
		return;
	for (int page = old; page < Max(1, 2 * old); page++)
		board->index[page] =
			memset(arena_alloc_page(&board->arena), 0, ARENA_PAGE_BYTES);
	board->index_pages = Max(1, 2 * old);
	for (int i = 0; i < old * BUCKETS_PER_PAGE; i++)
	{
		Indexed **bucket =
			&board->index[i / BUCKETS_PER_PAGE][i % BUCKETS_PER_PAGE];
		Indexed *next = *bucket;

		*bucket = NULL;
		while (next != NULL)
		{
			Indexed *moving = next;

			next = moving->next;
			link_indexed(board, moving);
		}
	}
}

static void
index_add(Board *board, Indexed *indexed)
{
	board->indexed_count++;
	link_indexed(board, indexed);
}

static void
index_remove(Board *board, Indexed *indexed)
{
	Indexed **link = bucket_of(board, indexed->id);

	while (*link != indexed)
		link = &(*link)->next;
	*link = indexed->next;
	board->indexed_count--;
}

static void *
index_find(Board *board, int kind, int64 id)
{
	Indexed *indexed = *bucket_of(board, id);

	while (indexed != NULL && (indexed->id != id || indexed->kind != kind))
		indexed = indexed->next;
	return indexed;
}

/* Set up a board that is all zeroes, but for its arena. */
void
board_init(Board *board, Rules rules, TimestampTz now)
{
	Queue *queues[] = {&board->ready,	 &board->delayed, &board->gated,
					   &board->barriers, &board->aside,	  &board->chores,
					   &board->leases};

	for (int i = 0; i < lengthof(queues); i++)
		queue_init(queues[i]);
	dlist_init(&board->lines);
	dlist_init(&board->idle_lines);
	dlist_init(&board->writers);
	board->rules = rules;
	board->now = now;
	board->lowest_waiting = PG_INT64_MAX;
	grow_index(board);
}

/* NULL if the line has no event, and has had none lately. */
Line *
board_find_line(Board *board, int64 id)
{
	return index_find(board, INDEXED_LINE, id);
}

/* The entry of a leased event, or NULL. */
Entry *
board_find_leased(Board *board, int64 seq)
{
	return index_find(board, INDEXED_ENTRY, seq);
}

/* NULL if the lease has ended, and has no event left. */
Lease *
board_find_lease(Board *board, int64 id)
{
	return index_find(board, INDEXED_LEASE, id);
}

/* Find or make a line.  The caller is to add to it, pin it or place it. */
Line *
board_line(Board *board, int64 id)
{
	Line *line = board_find_line(board, id);

	if (line == NULL)
	{
		grow_index(board);
		line = arena_alloc(&board->arena, sizeof(Line));
		*line = (Line){{NULL, id, INDEXED_LINE}, .expires_at = DT_NOEND};
		dlist_init(&line->entries);
		index_add(board, &line->indexed);
		dlist_push_tail(&board->lines, &line->in_board);
	}
	else if (line->is_idle)
	{
		line->is_idle = false;
		board->idle_count--;
		dlist_delete(&line->in_board);
		dlist_push_tail(&board->lines, &line->in_board);
	}
	return line;
}

/* Free a line that is in no list. */
static void
free_line(Board *board, Line *line)
{
	index_remove(board, &line->indexed);
	arena_free(&board->arena, line, sizeof(Line));
}

/* Free the idle lines, but for that many of the latest. */
static void
forget_idle_lines(Board *board, int kept)
{
	for (; board->idle_count > kept; board->idle_count--)
	{
		Line *line = dlist_container(Line, in_board,
									 dlist_pop_head_node(&board->idle_lines));

		board->forgotten_xid = Max(board->forgotten_xid, line->last_xid);
		free_line(board, line);
	}
}

/*
 * A line has become empty.  A key's is kept for a while: a REPEATABLE READ
 * transaction that does not see its last event done must not get the next.
 */
static void
retire_line(Board *board, Line *line)
{
	dlist_delete(&line->in_board);
	if (line->indexed.id <= 0)
	{
		free_line(board, line);
		return;
	}
	line->is_idle = true;
	dlist_push_tail(&board->idle_lines, &line->in_board);
	board->idle_count++;
	forget_idle_lines(board, MAX_IDLE_LINES);
}

/* May the board take on more than it must?  Idle lines make way for that. */
bool
board_may_grow(Board *board)
{
	if (arena_may_grow(&board->arena))
		return true;
	forget_idle_lines(board, 0);
	return arena_may_grow(&board->arena);
}

/* When a claim can have something of a line, perhaps after its chore. */
static TimestampTz
turn_time(const Board *board, const Line *line, const Entry *first)
{
	const Retry *retry = &first->state.retry;

	if (line->leased > 0)
		return line_has_lost_lease(line) ? line->lease->retry_at : DT_NOEND;
	if (retry->verdict == VERDICT_NONE)
		return DT_NOBEGIN;
	if (retry->verdict == VERDICT_LOST)
		return board->rules.skip_gaps ? DT_NOBEGIN : DT_NOEND;
	return retry_is_exhausted(retry, board->rules.max_attempts) ? DT_NOEND
																: retry->at;
}

/* When the line needs anything but a claim; see tend.c. */
static TimestampTz
chore_time(const Board *board, const Line *line, const Entry *first)
{
	const EntryState *state = &first->state;

	if (line_has_lost_lease(line))
		return DT_NOBEGIN;
	if (state->retry.verdict == VERDICT_NONE)
		return line->expires_at;
	if (!line->is_stuck &&
		(line->waiting_in_stream > 0 ||
		 (state->lease == NULL && !entry_is_mark(first) &&
		  retry_is_exhausted(&state->retry, board->rules.max_attempts))))
		return DT_NOBEGIN;
	if (entry_is_mark(first))
		return Min(line->expires_at, turn_time(board, line, first));
	return line->expires_at;
}

/* Put a line in the queues that suit it.  This frees one that is not needed. */
void
line_place(Board *board, Line *line)
{
	const Entry *first = line_first(line);
	TimestampTz turn = DT_NOEND;
	TimestampTz chore = DT_NOEND;

	if (first != NULL && (line->pins == 0 || line->writer != NULL))
	{
		turn = turn_time(board, line, first);
		chore = chore_time(board, line, first);
	}
	if (turn == DT_NOEND)
		queue_put(NULL, &line->turn, 0, 0);
	else if (turn > board->now)
		queue_put(&board->delayed, &line->turn, turn, 0);
	else
		queue_put(line->pins > 0 ? &line->writer->ready : &board->ready,
				  &line->turn, EntrySeq(first), line->events);
	if (chore != DT_NOEND || line->chore.queue != NULL)
		queue_put(chore == DT_NOEND ? NULL : &board->chores, &line->chore,
				  chore, 0);

	line->is_calm = first != NULL && first->state.retry.verdict == VERDICT_NONE;
	board->barrier_moved |= line_has_barriers(line);
	if (first == NULL && line->pins == 0)
		line->expires_at = DT_NOEND;
	if (first == NULL && line->pins == 0 && !line->is_idle)
		retire_line(board, line);
}

/* Empty a queue that line_place puts nothing in. */
void
board_place_again(Board *board, Queue *queue)
{
	while (queue->members > 0)
		line_place(board, LineOfTurn(queue_first(queue)));
}

/* Let the stuck lines try their chores again. */
void
board_unstick(Board *board)
{
	dlist_mutable_iter iter;

	board->stuck_hold_bytes = board->stuck_letter_bytes = 0;
	dlist_foreach_modify(iter, &board->lines)
	{
		Line *line = dlist_container(Line, in_board, iter.cur);

		if (!line->is_stuck)
			continue;
		line->is_stuck = false;
		line_place(board, line);
	}
}

/* Bring the queues up to date for a call. */
void
board_advance(Board *board, Rules rules, TimestampTz now)
{
	Queued *delayed;

	board->now = now;
	if (memcmp(&rules, &board->rules, sizeof(Rules)) != 0)
	{
		dlist_mutable_iter iter;

		board->rules = rules;
		dlist_foreach_modify(iter, &board->lines)
		{
			Line *line = dlist_container(Line, in_board, iter.cur);

			line->is_stuck = false;

			/* A rollback can give a pinned line its copies back. */
			if (line->held_bytes > 0 || line->pins > 0)
				line->expires_at = DT_NOBEGIN;
			line_place(board, line);
		}
	}
	while ((delayed = queue_first(&board->delayed)) && delayed->rank <= now)
		line_place(board, LineOfTurn(delayed));
	board_place_again(board, &board->aside);
}

/* Put a lease in the queue of those that can expire, if it belongs there. */
static void
lease_place(Board *board, Lease *lease)
{
	bool busy = lease->closers == 0 && lease->events > 0;
	Queue *queue = lease->writer ? &lease->writer->leases : &board->leases;

	board->busy_leases += (int) busy - (lease->expiry.queue != NULL);
	queue_put(busy ? queue : NULL, &lease->expiry, lease->until, 0);
}

/* A lease that is closed, for the caller to open. */
Lease *
board_create_lease(Board *board, int64 id)
{
	Lease *lease;

	grow_index(board);
	lease = arena_alloc(&board->arena, sizeof(Lease));
	*lease = (Lease){{NULL, id, INDEXED_LEASE}, .closers = 1};
	dlist_init(&lease->entries);
	index_add(board, &lease->indexed);
	return lease;
}

/* Set the fields of a lease that a transaction can change. */
void
lease_apply(Board *board, Lease *lease, int closers, TimestampTz until,
			Writer *writer)
{
	int opened = (closers == 0) - (lease->closers == 0);
	bool changes_hands = closers > 0 && writer != lease->writer;
	dlist_iter iter;

	board->open_leases += opened;
	lease->closers = closers;
	lease->until = until;
	lease->writer = writer;
	lease_place(board, lease);
	if (opened == 0 && !changes_hands)
		return;
	dlist_foreach(iter, &lease->entries)
		line_place(board, dlist_container(Entry, in_lease, iter.cur)->line);
}

/* Free a lease that has ended, if nothing refers to it. */
void
lease_tidy(Board *board, Lease *lease)
{
	if (lease->closers == 0 || lease->events > 0 || lease->changes > 0)
		return;
	index_remove(board, &lease->indexed);
	arena_free(&board->arena, lease, sizeof(Lease));
}

/* An entry for one event, with room for that many more.  It counts as gone. */
static Entry *
allocate_entry(Board *board, Line *line, int64 seq, int64 tables, int max_steps)
{
	Entry *entry = arena_alloc(&board->arena, EntryBytes(max_steps));

	memset(entry, 0, offsetof(Entry, steps));
	entry->indexed = (Indexed){NULL, seq, INDEXED_ENTRY};
	entry->line = line;
	entry->tables = tables;
	entry->last_seq = seq;
	entry->state.gone = true;
	entry->events = 1;
	entry->max_steps = (uint8) max_steps;
	return entry;
}

/* An entry that is gone, for the caller to give a state. */
Entry *
entry_create(Board *board, Line *line, int64 seq, int64 tables)
{
	return allocate_entry(board, line, seq, tables, 0);
}

/* The seq at a place in an entry, given the one at the place before. */
int64
entry_seq_at(const Entry *entry, int place, int64 previous)
{
	if (place == 0)
		return EntrySeq(entry);
	return previous + entry->steps[entry->first_step + place - 1];
}

/* Add an entry's events to a set. */
void
entry_add_members(const Entry *entry, Runs *set)
{
	int64 seq = 0;

	for (int i = 0; i < entry->events; i++)
	{
		seq = entry_seq_at(entry, i, seq);
		runs_add(set, seq, seq);
	}
}

/* An entry that has the first of this one's events, and no other. */
Entry *
entry_split(Board *board, Entry *entry)
{
	Entry *first;

	if (entry->events == 1)
		return entry;
	first = entry_create(board, entry->line, EntrySeq(entry), entry->tables);
	first->state = entry->state;
	dlist_insert_before(&entry->in_line, &first->in_line);
	EntrySeq(entry) += entry->steps[entry->first_step++];
	entry->events--;
	return first;
}

/* The node after which a seq belongs in a line.  Splits an entry around it. */
static dlist_node *
find_place(Board *board, Line *line, int64 seq)
{
	const Entry *first = line_first(line);
	dlist_iter iter;

	if (first == NULL || seq < EntrySeq(first))
		return &line->entries.head;
	dlist_reverse_foreach(iter, &line->entries)
	{
		Entry *entry = dlist_container(Entry, in_line, iter.cur);

		if (entry->last_seq <= seq)
			break;
		while (EntrySeq(entry) <= seq)
			entry_split(board, entry);
	}
	return iter.cur;
}

/* The entry that has the event and no other, or NULL. */
Entry *
line_find(Board *board, Line *line, int64 seq)
{
	dlist_node *node = find_place(board, line, seq);
	Entry *entry;

	if (node == &line->entries.head)
		return NULL;
	entry = dlist_container(Entry, in_line, node);
	if (entry->last_seq != seq)
		return NULL;
	while (entry->events > 1)
		entry_split(board, entry);
	return entry;
}

/*
 * Add an entry to the sums of its line and its lease, or with -1 take it out.
 */
static void
count_entry(Board *board, Entry *entry, int sign)
{
	Line *line = entry->line;
	Lease *lease = entry->state.lease;

	line->events += (int64) sign * entry->events;
	if (entry_waits_in_stream(entry))
	{
		line->waiting_in_stream += (int64) sign * entry->events;
		if (sign > 0)
			board->lowest_waiting = Min(board->lowest_waiting, EntrySeq(entry));
	}
	if (lease == NULL)
		return;

	if (sign > 0)
	{
		index_add(board, &entry->indexed);
		dlist_push_tail(&lease->entries, &entry->in_lease);
		line->lease = lease;
		board->leased_lines += line->leased++ == 0;
	}
	else
	{
		index_remove(board, &entry->indexed);
		dlist_delete(&entry->in_lease);
		board->leased_lines -= --line->leased == 0;
	}
	lease->events += sign;
	if (lease->events <= 1)
		lease_place(board, lease);
}

/* Give an entry a state.  The caller then places its line. */
void
entry_apply(Board *board, Entry *entry, const EntryState *state)
{
	Line *line = entry->line;

	if (entry->state.gone && !state->gone)
		dlist_insert_after(find_place(board, line, EntrySeq(entry)),
						   &entry->in_line);
	if (!entry->state.gone)
		count_entry(board, entry, -1);
	if (!entry->state.gone && state->gone)
		dlist_delete(&entry->in_line);

	if (line->skipped_leased && entry->state.lease != NULL && !state->gone)
		line->expires_at = DT_NOBEGIN;
	entry->state = *state;
	if (!state->gone)
		count_entry(board, entry, 1);
}

/* Does the entry merely wait its turn, so that others can share it? */
static bool
is_plain(const Entry *entry)
{
	const EntryState *state = &entry->state;

	return entry->writer == NULL && state->lease == NULL &&
		   state->retry.verdict == VERDICT_NONE && state->retry.attempts == 0 &&
		   state->missed == 0 && state->has_row == state->copied;
}

/* Add an event that merely waits its turn, after a node of its line. */
static void
add_after(Board *board, Line *line, dlist_node *node, int64 seq, int64 tables,
		  bool copied)
{
	bool is_first = node == &line->entries.head;
	Entry *entry = is_first ? NULL : dlist_container(Entry, in_line, node);
	bool is_alike = !is_first && is_plain(entry) && entry->tables == tables &&
					entry->state.copied == copied &&
					seq - entry->last_seq <= PG_UINT16_MAX;

	if (is_alike && entry->first_step + entry->events <= entry->max_steps)
	{
		entry->steps[entry->first_step + entry->events++ - 1] =
			(uint16) (seq - entry->last_seq);
		entry->last_seq = seq;
		line->events++;
		line->waiting_in_stream += !copied;
		return;
	}
	entry = allocate_entry(board, line, seq, tables, is_alike ? MAX_STEPS : 0);
	entry->state = (EntryState){.has_row = copied, .copied = copied};
	dlist_insert_after(node, &entry->in_line);
	count_entry(board, entry, 1);
}

/* Add an event that merely waits its turn.  The caller then places the line. */
void
line_add(Board *board, Line *line, int64 seq, int64 tables, bool copied)
{
	add_after(board, line, find_place(board, line, seq), seq, tables, copied);
}

/*
 * Add the event that comes next in the stream.  That seldom changes the line's
 * place, and finding out would take its first entry from another CPU's cache.
 */
void
line_append(Board *board, Line *line, int64 seq, int64 tables)
{
	Queued *turn = &line->turn;
	dlist_node *last = line->entries.head.prev;

	if (!line->is_calm || dlist_container(Entry, in_line, last)->last_seq > seq)
	{
		line_add(board, line, seq, tables, false);
		line->is_stuck &= line->lacks_hold;
		line_place(board, line);
		return;
	}
	add_after(board, line, last, seq, tables, false);
	if (turn->events > 0)
		queue_put(turn->queue, turn, turn->rank, line->events);
}

/*
 * No transaction can take the entry's state back any more.  Free it if it is
 * gone, or if its event can share an entry in the hold.
 */
void
entry_tidy(Board *board, Entry *entry)
{
	if (!entry->state.gone)
	{
		if (!is_plain(entry) || !entry->state.copied || entry->events > 1 ||
			entry == line_first(entry->line))
			return;
		add_after(board, entry->line, entry->in_line.prev, EntrySeq(entry),
				  entry->tables, true);
		entry_apply(board, entry, &(EntryState){.gone = true});
	}
	arena_free(&board->arena, entry, EntryBytes(entry->max_steps));
}
