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

void
state_init(StreamState *state)
{
	memset(state, 0, sizeof(*state));
	state->hot.head.seq = state->hot.tail.seq = state->hot.settled_seq = 1;
	state->cold.restored_seq = -1;
}

static bool
doubts_valid(const StateCold *cold)
{
	if (cold->doubt_count < 0 || cold->doubt_count > MAX_DOUBTS)
		return false;
	for (int i = 0; i < cold->doubt_count; i++)
		if (cold->doubts[i].first <= 0 ||
			cold->doubts[i].last < cold->doubts[i].first ||
			cold->doubts[i].last >= MAX_SEQ)
			return false;
	return true;
}

/* Is a state that came from disk or from a dump safe to work with? */
bool
state_valid(const StreamState *state)
{
	const StateHot *hot = &state->hot;
	const StateCold *cold = &state->cold;

	return hot->tail.pos <= hot->settled_pos &&
		   hot->settled_pos <= hot->head.pos && hot->tail.seq > 0 &&
		   hot->tail.seq <= hot->head.seq && hot->head.seq < MAX_SEQ &&
		   hot->tail.ordinal >= 0 && hot->tail.ordinal <= hot->head.ordinal &&
		   cold->restored_seq < MAX_SEQ && layout_valid(&cold->layout) &&
		   cold->clock_steps >= 0 && cold->clock_steps <= MAX_CLOCK_STEPS &&
		   hot->ids.oldest >= 0 && hot->ids.oldest <= hot->ids.settled &&
		   hot->ids.settled <= hot->ids.next &&
		   (hot->evicting.range.first == 0 || loss_valid(&hot->evicting)) &&
		   range_set_valid(&cold->holes) && range_set_valid(&cold->voids) &&
		   range_set_valid(&cold->forks) && loss_list_valid(&cold->evictions) &&
		   loss_list_valid(&cold->drops) && doubts_valid(cold);
}

/* How many committed events have, or had, the numbers first to last. */
int64
state_used(const StreamState *state, int64 first, int64 last)
{
	return Max(0, last - first + 1 -
					  range_count(&state->cold.voids, first, last) -
					  range_count(&state->cold.holes, first, last));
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

	/* Correct for the numbers between last_seq and "to", either way. */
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

/*
 * Add a run of evictions, but for what the list has.  A follower's list comes
 * from its source, which may have evicted those numbers first.
 */
static void
add_evictions(LossList *list, Loss run)
{
	Range *range = &run.range;

	if (range->first == 0)
		return;
	if (list->length > 0)
		range->first =
			Max(range->first, list->losses[list->length - 1].range.last + 1);
	range->count = Min(range->count, range->last - range->first + 1);
	if (range->count > 0)
		loss_add(list, &run);
}

/* Every recorded eviction, the current run included. */
void
state_evictions(const StreamState *state, LossList *out)
{
	*out = state->cold.evictions;
	add_evictions(out, state->hot.evicting);
}

/*
 * Append to out the recorded reasons for the total events lost among the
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

	/* Only a restore loses events unlisted; otherwise total was too high. */
	if (listed > 0 && !state->cold.restoring && state->cold.forks.length == 0)
		out->losses[out->length - 1].range.count += total - listed;
	else if (listed < total)
		loss_add(out, &(Loss){{first, last, total - listed},
							  LOSS_RESTORE,
							  PG_INT64_MIN,
							  state->hot.head_time,
							  PG_INT64_MIN});
}

/* Has the stream never given a number to an event? */
bool
state_is_new(const StreamState *state)
{
	return state->hot.head.pos == 0 && !state->cold.restoring &&
		   state_position(state, state->hot.head.seq - 1) == 0;
}

/* Where the next batch goes.  An empty stream starts on a fresh page. */
uint64
state_next_pos(const StateHot *hot)
{
	return hot->tail.pos == hot->head.pos
			   ? PageStartPos(PosEndPage(hot->head.pos))
			   : hot->head.pos;
}

/* Add a batch to the counters, or with sign -1 take it off. */
static void
state_count_batch(StateHot *hot, const BatchHeader *header, int sign)
{
	hot->counters[COUNT_PUBLISHED] += sign * (int64) header->events;
	hot->counters[COUNT_PUBLISHED_BYTES] += sign * (int64) header->raw_bytes;
	hot->counters[COUNT_PUBLISHED_BATCHES] += sign;
	hot->stored_bytes += sign * (int64) header->stored_bytes;
}

/* Move the head past the batch that lies there. */
static void
pass_batch(StateHot *hot, const BatchHeader *header)
{
	hot->head = (Mark){hot->head.pos + BatchBytes(header), BatchEndSeq(header),
					   hot->head.ordinal + header->events};
	hot->head_time = header->published_at;
	state_count_batch(hot, header, 1);
}

/* Put a batch at hot->head.pos, and encode its header. */
static void
place_at_head(StateHot *hot, BatchImage *image)
{
	Batch *batch = &image->batch;
	BatchHeader *header = &batch->header;

	batch->pos = hot->head.pos;
	header->ordinal = (uint32) hot->head.ordinal;
	header->unsettled_log2 =
		batch_unsettled_log2(batch->pos - hot->settled_pos);
	batch_header_encode(header, image->header);
	pass_batch(hot, header);
}

/* Give a batch, whose first_seq is set, its place after all others. */
void
state_place(StateHot *hot, BatchImage *image)
{
	if (hot->tail.pos == hot->head.pos)
	{
		hot->head.pos = hot->tail.pos = hot->settled_pos = state_next_pos(hot);
		hot->tail_time = image->batch.header.published_at;
	}
	place_at_head(hot, image);
}

/* Give a batch the place of the last one, whose events it starts with. */
void
state_replace_last(StateHot *hot, const Batch *last, BatchImage *image)
{
	state_count_batch(hot, &last->header, -1);
	hot->head.pos = hot->settled_pos = last->pos;
	hot->head.ordinal -= last->header.events;
	hot->settled_seq = last->header.first_seq;
	place_at_head(hot, image);
}

/* Pass the batches that are whole on the head's page.  False if damaged. */
static bool
pass_whole_batches(StateHot *hot, const char *page)
{
	int offset = PosOffset(hot->head.pos);
	int end = page_end(page);

	if (!page_has_number(page, PosPage(hot->head.pos)) || end > BLCKSZ)
		return false;
	while (end - offset >= SHORT_HEADER_BYTES &&
		   end - offset >= batch_header_length(page + offset))
	{
		BatchHeader header;

		if (!batch_header_decode(page + offset, &header))
			return false;
		if (BatchBytes(&header) > (uint64) (end - offset))
			break;
		if (header.first_seq != hot->head.seq)
			return false;
		pass_batch(hot, &header);
		offset += (int) BatchBytes(&header);
	}

	/* A crash may have left the start of a batch that goes on to other pages.
	 */
	return offset == end || end == BLCKSZ;
}

/*
 * Add the small batches that an open-ended meta page has not been told of.  If
 * the page is damaged, the head passes all the numbers that it could hold.  So
 * none is given out twice, and whoever comes to them meets the damage.
 */
void
state_roll_forward(StateHot *hot, const char *page)
{
	uint64 end = PageStartPos(PosPage(hot->head.pos) + 1);

	if (!pass_whole_batches(hot, page))
	{
		int64 most = (int64) (end - hot->head.pos);

		hot->head = (Mark){end, hot->head.seq + most, hot->head.ordinal + most};
		hot->counters[COUNT_PUBLISHED] += most;
	}
}

/* Was the number given out before this history last parted from another? */
bool
state_has_fork_after(const StreamState *state, int64 seq)
{
	const RangeSet *forks = &state->cold.forks;

	return forks->length > 0 && seq < forks->ranges[forks->length - 1].first;
}

/*
 * Record that a batch's transaction failed.  One that was still prepared at a
 * fork, or lay behind such a one, may have committed in the other history.
 */
void
state_void(StreamState *state, const BatchHeader *header)
{
	range_add(&state->cold.voids, header->first_seq, BatchEndSeq(header) - 1,
			  state->hot.tail.seq);
	if (state_has_fork_after(state, header->first_seq))
		range_add(&state->cold.forks, header->first_seq,
				  BatchEndSeq(header) - 1, 0);
	state_count_batch(&state->hot, header, -1);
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
			add_evictions(&state->cold.evictions, hot->evicting);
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
	else if (reason != LOSS_RESTORE)
	{
		hot->counters[COUNT_PUBLISHED] += events;
		hot->counters[COUNT_EVICTED_BY_SIZE] += events;
	}
}

void
state_add_doubt(StreamState *state, Doubt doubt)
{
	StateCold *cold = &state->cold;

	for (int i = 0; i < cold->doubt_count; i++)
	{
		Doubt *other = &cold->doubts[i];

		if (other->xid == doubt.xid && other->last + 1 == doubt.first &&
			other->was_stored == doubt.was_stored)
		{
			other->last = doubt.last;
			return;
		}
	}
	if (cold->doubt_count < MAX_DOUBTS)
		cold->doubts[cold->doubt_count++] = doubt;
}

/* A doubt's transaction has ended.  If it failed, the numbers are unused. */
void
state_settle_doubt(StreamState *state, int index, bool committed)
{
	StateCold *cold = &state->cold;
	Doubt *doubt = &cold->doubts[index];

	if (!committed)
		range_add(doubt->was_stored ? &cold->voids : &cold->holes, doubt->first,
				  doubt->last, state->hot.tail.seq);
	memmove(doubt, doubt + 1, (--cold->doubt_count - index) * sizeof(Doubt));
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
	range_add(&state->cold.holes, first_unused, hot->head.seq - 1,
			  hot->tail.seq);
	range_add(&state->cold.forks, last_seq + 1, hot->head.seq - 1, 0);
	state->cold.restoring = state->cold.is_follower = false;
	state->cold.restored_seq = -1;
}
