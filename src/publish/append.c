/*
 * append.c
 *	  Numbering and storing one transaction's events for one stream.
 *
 * This runs just before commit, while the transaction still holds its row
 * locks, so the stream's order is the order in which rows changed.  The
 * append lock is held from the first batch to the last, which keeps them
 * together, and is released before the commit record is written.  The shared
 * head moves only after a batch is whole, so a failure leaves nothing to read.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "publish/append.h"
#include "log/dedupe.h"
#include "log/ack_horizon.h"
#include "relation/lifecycle.h"
#include "publish/policy.h"
#include "log/recovery.h"
#include "log/settle.h"
#include "read/visibility.h"
#include "utils/timestamp.h"

#include "util/compat.h"
#include "util/fault.h"

typedef struct Writer
{
	Stream *stream;
	Stream widest; /* to evict by */
	StreamState *state;
	Stage *stage;
	Receipt *receipt;
	BatchHeader header; /* what all of the batches share */
	TimestampTz now;
	Space limit;  /* of a batch */
	Space needed; /* by the whole stage */
	Space room;	  /* what the policy still allows */

	/* For a stage that is not one batch as it stands. */
	StageCursor cursor;
	int64 events_left;
	int64 skipped; /* leading events that later ones would only evict */
	LossReason skip_reason;
	int batch_events;
	RestoreNote batch_start;
	int64 first_id;
} Writer;

bool
append_is_one_batch(const StreamSettings *settings, const Stage *stage)
{
	const StageTotals *totals = &stage->totals;

	return stage->kind != STAGE_RESTORE && stage->file_bytes == 0 &&
		   totals->oversized == 0 && totals->events > 0 &&
		   (totals->events == 1
				? totals->largest <= policy_largest_event(settings)
				: space_fits((Space){totals->event_bytes, totals->events},
							 policy_batch_limit(settings)));
}

static void
take_numbers(Range *run, int64 first, int64 count)
{
	if (run->count == 0 || run->last + 1 != first)
		*run = (Range){first, 0, 0};
	run->count += count;
	run->last = first + count - 1;
}

static uint32
checksum(const Writer *writer, const char *events, int bytes)
{
	return writer->stream->settings.durable ? crc_of(events, bytes)
											: (uint32) MyProcPid;
}

static void
write_batch(Writer *writer, const char *events, int bytes, int count,
			uint32 crc, RestoreNote start)
{
	Stream *stream = writer->stream;
	StreamShared *shared = stream->shared;
	Batch batch = {.header = writer->header, .events = events};
	StateHot next;

	batch.header.bytes = bytes;
	batch.header.events = (uint16) count;
	batch.header.crc = crc;
	batch.header.first_seq = start.seq;
	batch.header.published_at = start.published_at;

	recovery_reserve_seq(stream, start.seq + count - 1);
	FAULT_POINT("evict");
	evict_for_space(&writer->widest, writer->state,
					(Space){(int64) BatchBytes(&batch.header), count},
					writer->now);

	next = writer->state->hot;
	if (next.head.pos == 0 && writer->stage->kind == STAGE_RESTORE)
		next.tail.seq = next.settled_seq = start.seq;
	state_place(&next, &batch);
	FAULT_POINT("append");
	if (stream->settings.durable)
		journal_append(&shared->journal, stream->rel, writer->state, &next,
					   &batch);
	if (!ring_append(&shared->ring, &batch) && !stream->settings.durable)
		ereport(ERROR, (errcode(ERRCODE_POOL_EXHAUSTED),
						errmsg("the memory pool has no room for stream \"%s\"",
							   stream->name)));

	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	writer->state->hot = next;
	LWLockRelease(&shared->state_lock);

	take_numbers(&writer->receipt->stored, start.seq, count);
	writer->receipt->batches++;
	writer->receipt->batch_pos = batch.pos;
}

static RestoreNote
at_head(const Writer *writer)
{
	return (RestoreNote){writer->state->hot.head.seq, writer->now};
}

static bool
may_drop(const Writer *writer)
{
	return writer->stage->kind != STAGE_RESTORE &&
		   writer->stream->settings.on_full != ON_FULL_REJECT &&
		   !writer->stage->totals.must_fit;
}

static void
reject_stage(Writer *writer)
{
	LWLockRelease(&writer->stream->shared->append_lock);
	policy_report_full(writer->stream, writer->needed,
					   writer->stage->totals.events);
}

/* Write the batch being gathered. */
static void
flush_batch(Writer *writer)
{
	const char *events;
	int bytes;

	if (writer->batch_events == 0)
		return;
	events = stage_take_kept(&writer->cursor, &bytes);
	dedupe_log(writer->stream, writer->first_id);
	writer->first_id = writer->state->hot.ids.next;
	write_batch(writer, events, bytes, writer->batch_events,
				checksum(writer, events, bytes), writer->batch_start);
	writer->batch_events = 0;
}

static void
drop_events(Writer *writer, int64 count, LossReason reason)
{
	StreamShared *shared = writer->stream->shared;

	flush_batch(writer);
	recovery_reserve_seq(writer->stream,
						 writer->state->hot.head.seq + count - 1);
	take_numbers(&writer->receipt->dropped, writer->state->hot.head.seq, count);
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	state_drop(writer->state, count, reason, writer->now);
	LWLockRelease(&shared->state_lock);
}

static bool
joins_batch(const Writer *writer)
{
	const StageCursor *cursor = &writer->cursor;

	if (writer->batch_events == 0 ||
		!space_fits((Space){(int64) cursor->kept_bytes + cursor->bytes,
							writer->batch_events + 1},
					writer->limit))
		return false;
	return writer->stage->kind != STAGE_RESTORE ||
		   (cursor->note.restore.seq ==
				writer->batch_start.seq + writer->batch_events &&
			cursor->note.restore.published_at ==
				writer->batch_start.published_at);
}

/* The dedupe id of the cursor's event, or NULL. */
static const HashedId *
current_id(const Writer *writer)
{
	const HashedId *id = &writer->cursor.note.id;

	return writer->stage->kind == STAGE_IDS && DedupeIdIsSet(&id->id) ? id
																	  : NULL;
}

static IdStatus
current_id_status(Writer *writer, IdGiver *rival)
{
	const HashedId *id = current_id(writer);

	return id == NULL ? ID_NEW
					  : dedupe_lookup(writer->stream, id,
									  writer->stage->checked, rival);
}

/* Add the cursor's event to the batch.  False if the policy has no room. */
static bool
gather_event(Writer *writer)
{
	StageCursor *cursor = &writer->cursor;
	bool joins = joins_batch(writer);
	Space more = {cursor->bytes + (joins ? 0 : BATCH_HEADER_BYTES), 1};

	if (!space_fits(more, writer->room))
		return false;
	writer->room.bytes -= more.bytes;
	writer->room.events--;

	if (!joins)
	{
		flush_batch(writer);
		writer->batch_start = writer->stage->kind == STAGE_RESTORE
								  ? cursor->note.restore
								  : at_head(writer);
	}
	if (current_id(writer) != NULL)
		dedupe_remember(writer->stream, current_id(writer),
						&writer->receipt->giver);
	stage_keep(cursor);
	writer->batch_events++;
	if (cursor->bytes > writer->limit.bytes)
		flush_batch(writer);
	return true;
}

/*
 * Read the next so many events, and return what those that are no repeats
 * take, without framing.
 */
static Space
measure_new_events(Writer *writer, int64 events)
{
	Space total = {0, 0};

	while (events-- > 0)
	{
		IdGiver giver;

		stage_next(&writer->cursor);
		if (current_id_status(writer, &giver) == ID_SEEN)
			continue;
		total.bytes += writer->cursor.event ? writer->cursor.bytes : 0;
		total.events++;
	}
	return total;
}

/* The cursor's event has no room.  A repeat after it is still no loss. */
static void
drop_rest(Writer *writer)
{
	int64 rest = writer->events_left - 1;
	int64 lost = writer->stage->kind == STAGE_IDS
					 ? measure_new_events(writer, rest).events
					 : rest;

	drop_events(writer, 1 + lost, LOSS_DROPPED);
	writer->state->hot.counters[COUNT_DUPLICATES] += rest - lost;
}

/* Repeats that have come up since the call need no room. */
static bool
stage_fits(Writer *writer)
{
	Space total;

	if (space_fits(writer->needed, writer->room))
		return true;
	if (writer->stage->kind != STAGE_IDS)
		return false;
	total = measure_new_events(writer, writer->events_left);
	stage_rewind(&writer->cursor, writer->stage);
	return total.events == 0 ||
		   space_fits(policy_needed(&writer->stream->settings, total.bytes,
									total.events),
					  writer->room);
}

static void
write_events(Writer *writer)
{
	Stream *stream = writer->stream;
	StageCursor *cursor = &writer->cursor;
	LossReason too_large = stream->settings.on_full == ON_FULL_DROP_OLDEST
							   ? LOSS_SIZE
							   : LOSS_DROPPED;
	int64 largest = policy_largest_event(&stream->settings);

	if (writer->skipped > 0)
	{
		evict_all(stream, writer->state, writer->skip_reason, writer->now);
		drop_events(writer, writer->skipped, writer->skip_reason);
	}
	writer->first_id = writer->state->hot.ids.next;

	for (; writer->events_left > 0; writer->events_left--)
	{
		IdGiver giver;

		stage_next(cursor);
		if (current_id_status(writer, &giver) == ID_SEEN)
			writer->state->hot.counters[COUNT_DUPLICATES]++;
		else if (cursor->event == NULL || cursor->bytes > largest)
			drop_events(writer, 1, too_large);
		else if (!gather_event(writer))
		{
			if (!may_drop(writer))
				reject_stage(writer);
			drop_rest(writer);
			break;
		}
	}
	flush_batch(writer);

	writer->state->hot.counters[COUNT_DUPLICATES] +=
		writer->stage->totals.duplicates;
	if (stream->settings.durable)
		journal_save(&stream->shared->journal, stream->rel, writer->state);
}

/*
 * Start reading the stage.  Under drop_oldest, pass over what the rest would
 * evict at once, so that the lock is held for one stream's worth at most.
 * Events with ids cannot be passed over, as their ids must be remembered.
 */
static void
start_events(Writer *writer)
{
	const StreamSettings *settings = &writer->stream->settings;
	Space capacity = evict_capacity(settings);
	int64 bytes = writer->stage->totals.event_bytes;

	stage_rewind(&writer->cursor, writer->stage);
	writer->events_left = writer->stage->totals.events;
	if (settings->on_full != ON_FULL_DROP_OLDEST ||
		writer->stage->kind != STAGE_PLAIN)
		return;
	while (!space_fits(policy_needed(settings, bytes, writer->events_left),
					   capacity))
	{
		CHECK_FOR_INTERRUPTS();
		writer->skip_reason =
			writer->events_left > capacity.events ? LOSS_COUNT : LOSS_SIZE;
		stage_next(&writer->cursor);
		bytes -= writer->cursor.event ? writer->cursor.bytes : 0;
		writer->events_left--;
		writer->skipped++;
	}
}

/* Is another transaction committing one of the stage's ids? */
static bool
find_rival(Writer *writer, IdGiver *rival)
{
	const IdWindow *ids = &writer->state->hot.ids;
	bool found = false;

	dedupe_prepare(writer->stream, true);
	if (ids->settled == ids->next)
		return false;
	for (int64 i = 0; i < writer->events_left && !found; i++)
	{
		stage_next(&writer->cursor);
		found = current_id_status(writer, rival) == ID_IN_FLIGHT;
	}
	stage_rewind(&writer->cursor, writer->stage);
	return found;
}

static Space
find_room(Writer *writer, const AckHorizon *horizon)
{
	Stream *stream = writer->stream;
	StreamState state;

	if (!lifecycle_is_altered(stream->relid))
		return evict_room(&stream->settings, writer->state, horizon);

	/* What this transaction trims is room too. */
	state = *writer->state;
	evict_expired(stream, &state, horizon, writer->now);
	return evict_room(&stream->settings, &state, horizon);
}

/*
 * Take the append lock, with the stream settled and the room known.  Whatever
 * needs waiting for is waited for without the lock.  Rivals cannot deadlock:
 * one is past this stream already, and streams are taken in order.
 */
static void
lock_stream(Writer *writer)
{
	Stream *stream = writer->stream;
	bool holding = stream->settings.on_full != ON_FULL_DROP_OLDEST;

	for (bool refreshed = false;;)
	{
		IdGiver rival;
		bool has_rival;
		AckHorizon horizon = {.holds = true};
		bool exact = true;

		registry_lock_append(stream->shared);
		writer->now = Max(GetCurrentTimestamp(), writer->state->hot.head_time);
		settle_batches(stream, NULL);
		if (holding)
			exact = ack_horizon_cached(stream, &horizon, writer->now);
		evict_expired(&writer->widest, writer->state, &horizon, writer->now);
		writer->room = holding ? find_room(writer, &horizon)
							   : (Space){PG_INT64_MAX, PG_INT64_MAX};
		has_rival =
			writer->stage->kind == STAGE_IDS && find_rival(writer, &rival);
		if (!has_rival &&
			(exact || refreshed || space_fits(writer->needed, writer->room)))
			return;

		LWLockRelease(&stream->shared->append_lock);
		refreshed = !has_rival;
		if (refreshed)
			ack_horizon_get(stream);
		else
			dedupe_wait_for(&rival);
	}
}

static void
continue_restore(Writer *writer)
{
	const StateHot *hot = &writer->state->hot;
	const RestoreNote *first = &writer->cursor.note.restore;

	stage_next(&writer->cursor);
	if (hot->head.seq > 1 &&
		(!writer->state->cold.restoring || first->seq < hot->head.seq ||
		 first->published_at < hot->head_time))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "cannot restore event %lld into stream \"%s\", which has later or other events",
				 (long long) first->seq, writer->stream->name),
			 errhint(
				 "Restore into a new stream. To publish new events, give only key and payload.")));
	writer->state->cold.restoring = true;
	stage_rewind(&writer->cursor, writer->stage);

	/* The dump's batches were no larger, so these take no more room. */
	writer->limit =
		(Space){Min(BATCH_TARGET_BYTES,
					policy_largest_event(&writer->stream->settings)),
				writer->limit.events};
}

void
append_stage(Stream *stream, Stage *stage, bool with_xid, Receipt *receipt)
{
	StreamShared *shared = stream->shared;
	const StreamSettings *settings = &stream->settings;
	const StageTotals *totals = &stage->totals;
	bool as_it_stands =
		stage->kind == STAGE_PLAIN && append_is_one_batch(settings, stage);
	uint32 crc = 0;
	Writer writer = {
		.stream = stream,
		.widest = lifecycle_widest(stream),
		.state = &shared->state,
		.stage = stage,
		.receipt = receipt,
		/* An id comes before any WAL, or the commit would not flush that. */
		.header = visibility_stamp(with_xid),
		.limit = policy_batch_limit(settings),
		.needed = policy_needed(settings, totals->event_bytes, totals->events)};

	if (settings->durable &&
		!journal_is_planned_for(&writer.state->cold, settings->max_bytes,
								settings->dedupe_ids))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("the file of stream \"%s\" does not match its settings",
					stream->name),
			 errdetail("They were changed while stream_ring was not loaded."),
			 errhint("Run VACUUM FULL on the stream.")));
	if (as_it_stands)
		crc = checksum(&writer, stage->memory.data, stage->memory.len);
	if (stage->kind == STAGE_IDS)
	{
		receipt->giver.xid = GetTopTransactionIdIfAny();
		GET_VXID_FROM_PGPROC(receipt->giver.vxid, *MyProc);
	}
	start_events(&writer);

	lock_stream(&writer);
	if (stage->kind == STAGE_RESTORE)
		continue_restore(&writer);
	else if (!may_drop(&writer) && totals->events > 0 &&
			 (!stage_fits(&writer) ||
			  (totals->oversized > 0 && settings->on_full == ON_FULL_REJECT)))
		reject_stage(&writer);
	else if (writer.state->cold.restoring)
		recovery_end_restore(stream);

	if (as_it_stands && space_fits(writer.needed, writer.room))
		write_batch(&writer, stage->memory.data, stage->memory.len,
					(int) totals->events, crc, at_head(&writer));
	else
		write_events(&writer);

	if (stage->kind != STAGE_RESTORE && totals->events > 0)
	{
		LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
		stats_published(
			&shared->stats.traffic,
			&(Flow){totals->events, page_framed_bytes(writer.needed.bytes)},
			writer.now);
		LWLockRelease(&shared->state_lock);
	}
	LWLockRelease(&shared->append_lock);
}
