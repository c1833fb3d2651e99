/*
 * state.c
 *	  The arithmetic of a stream's numbers.
 *
 * Every number below head.seq is stored, lost or unused.  Lost is the
 * default: a number counts as unused only where a range proves it.  When a
 * list overflows its entries merge, and a count of losses may then come out
 * too high, never too low.  Nothing here allocates or raises an error.
 */
#include "c.h"

#include "format/state.h"

const char *const loss_reason_names[LOSS_REASONS] = {
	"age", "size", "count", "dropped", "trim", "restart", "restore"};

#define RangeSpan(range) ((range)->last - (range)->first + 1)
#define RangeIsExact(range) ((range)->count == RangeSpan(range))

static void
range_merge_next(RangeSet *set, int at)
{
	Range *range = &set->ranges[at];

	range->last = range[1].last;
	range->count += range[1].count;
	set->length--;
	memmove(range + 1, range + 2, (set->length - at - 1) * sizeof(Range));
}

/*
 * Merge the closest of the older ranges: readers are rarely that far back.
 * A jump stays exact, or everyone who crossed it would meet a gap.
 */
static void
range_make_room(RangeSet *set)
{
	const Range *ranges = set->ranges;
	int64 best_distance = PG_INT64_MAX;
	int best = 0;

	for (int i = 0; i < MAX_RANGES / 2 ||
					(best_distance == PG_INT64_MAX && i < MAX_RANGES - 1);
		 i++)
	{
		int64 distance = ranges[i + 1].first - ranges[i].last;

		if (distance < best_distance &&
			ranges[i].count + ranges[i + 1].count < FORK_STRIDE)
		{
			best_distance = distance;
			best = i;
		}
	}
	range_merge_next(set, best);
}

/* Add the numbers that no range spans yet, so that adding twice is harmless. */
void
range_add(RangeSet *set, int64 first, int64 last)
{
	while (first <= last)
	{
		int at = 0;
		Range *range;
		int64 through;

		while (at < set->length && set->ranges[at].last < first)
			at++;
		range = &set->ranges[at];
		if (at < set->length && range->first <= first)
		{
			first = range->last + 1;
			continue;
		}

		through = at < set->length ? Min(last, range->first - 1) : last;
		if (at > 0 && range[-1].last + 1 == first && RangeIsExact(range - 1))
		{
			range[-1].last = through;
			range[-1].count = RangeSpan(range - 1);
			at--;
		}
		else if (set->length == MAX_RANGES)
		{
			range_make_room(set);
			continue;
		}
		else
		{
			memmove(range + 1, range, (set->length++ - at) * sizeof(Range));
			*range = (Range){first, through, through - first + 1};
		}
		if (at + 1 < set->length && set->ranges[at + 1].first == through + 1 &&
			RangeIsExact(&set->ranges[at + 1]))
			range_merge_next(set, at);
		first = through + 1;
	}
}

/* How many of first to last are certainly among the range's count. */
static int64
range_overlap(const Range *range, int64 first, int64 last)
{
	int64 shared = Min(last, range->last) - Max(first, range->first) + 1;

	return shared <= 0 ? 0 : Max(0, range->count - (RangeSpan(range) - shared));
}

int64
range_count(const RangeSet *set, int64 first, int64 last)
{
	int64 count = 0;

	for (int i = 0; i < set->length; i++)
		count += range_overlap(&set->ranges[i], first, last);
	return count;
}

/* The range that certainly has seq, or NULL. */
const Range *
range_holding(const RangeSet *set, int64 seq)
{
	for (int i = 0; i < set->length; i++)
		if (range_overlap(&set->ranges[i], seq, seq) > 0)
			return &set->ranges[i];
	return NULL;
}

static void
loss_absorb(Loss *loss, const Loss *next)
{
	if (next->range.count > loss->range.count)
		loss->reason = next->reason;
	loss->range.first = Min(loss->range.first, next->range.first);
	loss->range.last = Max(loss->range.last, next->range.last);
	loss->range.count += next->range.count;
	loss->first_time = Min(loss->first_time, next->first_time);
	loss->last_time = Max(loss->last_time, next->last_time);
	loss->detected_at = Max(loss->detected_at, next->detected_at);
}

static bool
loss_continues(const Loss *loss, const Loss *next)
{
	return loss->range.last + 1 == next->range.first &&
		   loss->reason == next->reason;
}

/* Append a loss.  A full list merges its two oldest entries. */
void
loss_add(LossList *list, const Loss *loss)
{
	Loss *losses = list->losses;

	if (list->length > 0 && loss_continues(&losses[list->length - 1], loss))
	{
		loss_absorb(&losses[list->length - 1], loss);
		return;
	}
	if (list->length == MAX_LOSSES)
	{
		loss_absorb(&losses[0], &losses[1]);
		memmove(&losses[1], &losses[2], (--list->length - 1) * sizeof(Loss));
	}
	losses[list->length++] = *loss;
}

void
state_init(StreamState *state)
{
	memset(state, 0, sizeof(*state));
	state->hot.head.seq = state->hot.tail.seq = state->hot.settled_seq = 1;
	state->cold.restored_seq = -1;
}

static bool
range_valid(const Range *range)
{
	return range->first > 0 && range->last >= range->first &&
		   range->last < MAX_SEQ && range->count >= 0 &&
		   range->count <= MAX_SEQ;
}

static bool
range_set_valid(const RangeSet *set)
{
	if (set->length < 0 || set->length > MAX_RANGES)
		return false;
	for (int i = 0; i < set->length; i++)
		if (!range_valid(&set->ranges[i]) ||
			set->ranges[i].count > RangeSpan(&set->ranges[i]) ||
			(i > 0 && set->ranges[i].first <= set->ranges[i - 1].last))
			return false;
	return true;
}

static bool
loss_valid(const Loss *loss)
{
	return range_valid(&loss->range) && loss->reason >= 0 &&
		   loss->reason < LOSS_REASONS;
}

bool
loss_list_valid(const LossList *list)
{
	if (list->length < 0 || list->length > MAX_LOSSES)
		return false;
	for (int i = 0; i < list->length; i++)
		if (!loss_valid(&list->losses[i]))
			return false;
	return true;
}

/* Is a window that came from disk or from a dump safe to work with? */
bool
state_valid(const StreamState *state)
{
	const StateHot *hot = &state->hot;
	const StateCold *cold = &state->cold;

	return hot->tail.pos <= hot->settled_pos &&
		   hot->settled_pos <= hot->head.pos && hot->tail.seq > 0 &&
		   hot->tail.seq <= hot->head.seq && hot->head.seq < MAX_SEQ &&
		   hot->tail.ordinal >= 0 && hot->tail.ordinal <= hot->head.ordinal &&
		   cold->restored_seq < MAX_SEQ && hot->ids.oldest >= 0 &&
		   hot->ids.oldest <= hot->ids.settled &&
		   hot->ids.settled <= hot->ids.next &&
		   (hot->evicting.range.first == 0 || loss_valid(&hot->evicting)) &&
		   range_set_valid(&cold->holes) && range_set_valid(&cold->voids) &&
		   range_set_valid(&cold->forks) && loss_list_valid(&cold->evictions) &&
		   loss_list_valid(&cold->drops);
}

/* How many committed events have, or had, the numbers first to last. */
int64
state_used(const StreamState *state, int64 first, int64 last)
{
	return Max(0, last - first + 1 -
					  range_count(&state->cold.voids, first, last) -
					  range_count(&state->cold.holes, first, last));
}

/* How many of the set's numbers could be on either side of a cut after seq. */
static int64
range_doubt(const RangeSet *set, int64 seq)
{
	for (int i = 0; i < set->length; i++)
	{
		const Range *range = &set->ranges[i];

		if (range->first <= seq && seq < range->last)
			return range->count - range_overlap(range, range->first, seq) -
				   range_overlap(range, seq + 1, range->last);
	}
	return 0;
}

/* The most by which state_used overstates for counting to or from seq. */
int64
state_doubt(const StreamState *state, int64 seq)
{
	return range_doubt(&state->cold.voids, seq) +
		   range_doubt(&state->cold.holes, seq);
}

/*
 * How many of the events after after_seq, up to last_seq, are not stored.
 * from is the mark that follows after_seq, and to the one at which reading
 * ends.  Between them ordinals tell stored from lost, whatever became of the
 * list of voids.
 */
int64
state_lost(const StreamState *state, int64 after_seq, const Mark *from,
		   const Mark *to, int64 last_seq)
{
	int64 unstored;

	if (from->seq > last_seq || from->seq >= to->seq)
		return state_used(state, after_seq + 1, last_seq);
	unstored = to->seq - from->seq - (to->ordinal - from->ordinal) -
			   range_count(&state->cold.holes, from->seq, to->seq - 1);

	/* Numbers may be dropped but not yet committed, or restored but not stored.
	 */
	unstored += state_used(state, to->seq, last_seq) -
				state_used(state, last_seq + 1, to->seq - 1);
	return state_used(state, after_seq + 1, from->seq - 1) + Max(0, unstored);
}

/* How many events are stored between two marks, void ones apart. */
int64
state_stored(const StreamState *state, const Mark *from, const Mark *to)
{
	return Max(0, to->ordinal - from->ordinal -
					  range_count(&state->cold.voids, from->seq, to->seq - 1));
}

static const Range *
state_unused_range(const StreamState *state, int64 seq)
{
	const Range *range = range_holding(&state->cold.voids, seq);

	return range != NULL ? range : range_holding(&state->cold.holes, seq);
}

/* The position to hand out for "after seq": never an unused number. */
int64
state_position(const StreamState *state, int64 seq)
{
	const Range *range;

	while ((range = state_unused_range(state, seq)) != NULL)
		seq = range->first - 1;
	return seq;
}

/* The first number from seq on that an event may have. */
int64
state_next_used(const StreamState *state, int64 seq)
{
	const Range *range;

	while ((range = state_unused_range(state, seq)) != NULL)
		seq = range->last + 1;
	return seq;
}

/* Widen the ordinal of a stored batch. */
int64
state_ordinal(const StreamState *state, uint32 ordinal)
{
	return state->hot.head.ordinal -
		   (uint32) ((uint32) state->hot.head.ordinal - ordinal);
}

/* Every recorded eviction, the current run included. */
void
state_evictions(const StreamState *state, LossList *out)
{
	*out = state->cold.evictions;
	if (state->hot.evicting.range.first > 0)
		loss_add(out, &state->hot.evicting);
}

/*
 * Append to out what the window knows of the total events lost among the
 * numbers first to last.  The counts appended add up to total.
 */
void
state_losses(const StreamState *state, int64 first, int64 last, int64 total,
			 LossList *out)
{
	const LossList *drops = &state->cold.drops;
	LossList evictions;
	int e = 0;
	int d = 0;
	int64 listed = 0;

	state_evictions(state, &evictions);
	while (listed < total && (e < evictions.length || d < drops->length))
	{
		bool evicted = d == drops->length || (e < evictions.length &&
											  evictions.losses[e].range.first <
												  drops->losses[d].range.first);
		Loss loss = evicted ? evictions.losses[e++] : drops->losses[d++];
		Range *range = &loss.range;
		int64 used;

		range->first = state_next_used(state, Max(range->first, first));
		range->last = state_position(state, Min(range->last, last));
		used = state_used(state, range->first, range->last);
		for (int i = 0; evicted && i < drops->length; i++)
			used -= range_overlap(&drops->losses[i].range, range->first,
								  range->last);
		range->count = Min(Min(range->count, used), total - listed);
		if (range->count > 0)
		{
			loss_add(out, &loss);
			listed += range->count;
		}
	}

	/* Only a restore loses events unlisted; any other rest is an overstatement.
	 */
	if (listed > 0 && !state->cold.restoring && state->cold.forks.length == 0)
		out->losses[out->length - 1].range.count += total - listed;
	else if (listed < total)
		loss_add(out, &(Loss){{first, last, total - listed},
							  LOSS_RESTORE,
							  PG_INT64_MIN,
							  state->hot.head_time,
							  PG_INT64_MIN});
}

/*
 * Give a batch, whose first_seq is set, its place at the head.  An empty
 * stream starts a new page, so that it depends on no earlier one.
 */
void
state_place(StateHot *hot, Batch *batch)
{
	BatchHeader *header = &batch->header;

	if (hot->tail.pos == hot->head.pos)
	{
		hot->head.pos =
			PageStartPos(PosPage(hot->head.pos + PAGE_DATA_BYTES - 1));
		hot->tail.pos = hot->settled_pos = hot->head.pos;
		hot->tail_time = header->published_at;
	}
	batch->pos = hot->head.pos;
	header->ordinal = (uint32) hot->head.ordinal;
	batch_seal(header);

	hot->head = (Mark){BatchEndPos(batch), BatchEndSeq(header),
					   hot->head.ordinal + header->events};
	hot->head_time = header->published_at;
	hot->counters[COUNT_PUBLISHED] += header->events;
	hot->counters[COUNT_PUBLISHED_BYTES] += header->bytes;
	hot->counters[COUNT_PUBLISHED_BATCHES]++;
}

/* Record that a batch's transaction failed. */
void
state_void(StreamState *state, const BatchHeader *header)
{

	range_add(&state->cold.voids, header->first_seq, BatchEndSeq(header) - 1);
	state->hot.counters[COUNT_PUBLISHED] -= header->events;
	state->hot.counters[COUNT_PUBLISHED_BYTES] -= header->bytes;
	state->hot.counters[COUNT_PUBLISHED_BATCHES]--;
}

/* Pass the first unsettled batch. */
void
state_settle(StreamState *state, const Batch *batch, bool committed)
{
	if (!committed)
		state_void(state, &batch->header);
	state->hot.settled_pos = BatchEndPos(batch);
	state->hot.settled_seq = BatchEndSeq(&batch->header);
}

/*
 * Move the tail.  last_time is that of the last event to go, and next_time
 * that of the first to stay.
 */
void
state_evict(StreamState *state, const Mark *to, LossReason reason,
			int64 last_time, int64 next_time, int64 now)
{
	StateHot *hot = &state->hot;

	Loss loss = {{hot->tail.seq, to->seq - 1, to->seq - hot->tail.seq},
				 reason,
				 hot->tail_time,
				 last_time,
				 now};
	Counter counter = reason == LOSS_AGE	? COUNT_EVICTED_BY_AGE
					  : reason == LOSS_TRIM ? COUNT_TRIMMED
											: COUNT_EVICTED_BY_SIZE;

	hot->counters[counter] += state_stored(state, &hot->tail, to);
	if (loss.range.count > 0)
	{
		if (hot->evicting.range.first > 0 &&
			loss_continues(&hot->evicting, &loss))
			loss_absorb(&hot->evicting, &loss);
		else
		{
			if (hot->evicting.range.first > 0)
				loss_add(&state->cold.evictions, &hot->evicting);
			hot->evicting = loss;
		}
	}

	hot->tail = *to;
	hot->tail_time = next_time;
	if (hot->settled_pos < to->pos)
	{
		hot->settled_pos = to->pos;
		hot->settled_seq = to->seq;
	}
}

/* Give numbers to events that will not be stored, so that readers miss them. */
void
state_drop(StreamState *state, int64 events, LossReason reason, int64 now)
{
	StateHot *hot = &state->hot;

	loss_add(&state->cold.drops,
			 &(Loss){{hot->head.seq, hot->head.seq + events - 1, events},
					 reason,
					 now,
					 now,
					 now});
	hot->head.seq += events;
	hot->head_time = now;
	if (reason == LOSS_DROPPED)
		hot->counters[COUNT_DROPPED] += events;
	else
	{
		hot->counters[COUNT_PUBLISHED] += events;
		hot->counters[COUNT_EVICTED_BY_SIZE] += events;
	}
}

/* This history parted from another after last_seq: skip what that may use. */
void
state_fork(StreamState *state, int64 last_seq, int64 distance)
{
	StateHot *hot = &state->hot;
	int64 first_unused = Max(hot->head.seq, last_seq + 1);

	if (hot->head.pos == 0)
		hot->tail.seq = Max(hot->tail.seq, last_seq + 1);
	hot->head.seq = first_unused + distance;
	range_add(&state->cold.holes, first_unused, hot->head.seq - 1);
	range_add(&state->cold.forks, last_seq + 1, hot->head.seq - 1);
	state->cold.restoring = false;
	state->cold.restored_seq = -1;
}
