/*
 * append.c
 *	  Numbering and storing one transaction's batches in one stream.
 *
 * This runs just before commit, while the transaction still holds its row
 * locks, so the stream's order is the order in which rows changed.  The
 * append lock is held from the first batch to the last, which keeps them
 * together, and is released before the commit record is written.  The shared
 * head moves only after a batch is whole, so a failure leaves nothing to read.
 *
 * The transaction may still fail afterwards, so its batches count only by its
 * fate.  append_end_transaction spares readers a look at the commit log, and
 * wakes them.  For a prepared transaction, prepared.c does that.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "stream/append.h"
#include "stream/evict.h"
#include "stream/file.h"
#include "stream/prepared.h"
#include "stream/recovery.h"
#include "stream/restore.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/upkeep.h"
#include "util/compat.h"
#include "util/fault.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/* A span with fewer batches is as quick to walk as to skip. */
#define MIN_SUMMARISED_BATCHES 16

/*
 * A waiter with a filter sleeps through other events, but must get past them
 * before they are evicted.  So everyone is woken this often in a lap.
 */
#define WAKES_PER_LAP 4

/* A transaction that this connection has prepared. */
typedef struct Undecided
{
	TransactionId xid;
	int64 last_seq;
} Undecided;

typedef struct LastPublished
{
	Oid relid;
	int64 seq;
	List *undecided; /* in TopMemoryContext */
} LastPublished;

/* What an append has done so far; kept current in case it fails. */
typedef struct Receipt
{
	StreamShared *shared;
	bool durable;
	LastPublished *last;
	Range stored; /* the latest run of numbers of each kind */
	Range dropped;
	int64 batches;
	uint64 batch_pos; /* of the last batch */
	int64 rewrites;	  /* it lies there while the state has this count */
	uint64 xid;

	/* Whom to wake: with wakes_all, every waiter, whatever its filter. */
	bool wakes_all;
	const uint32 *labels;
	int64 label_count;
} Receipt;

typedef struct Writer
{
	Stream *stream;
	StreamState *state;
	const Cut *cut;
	Receipt *receipt;
	uint64 xid;
	TimestampTz now;
	int64 txn;
	int64 spare_bytes; /* what summaries of spans may add to the batches */
	/* The batch being stored. */
	int64 index;
	CutBatch batch;
	const uint32 *labels; /* what its first_label counts in */
	StringInfoData body;  /* if it came from the file */
} Writer;

static HTAB *last_published;
static List *receipts; /* in TopTransactionContext */
static bool is_backfill;

static LastPublished *
last_published_entry(Stream *stream)
{
	HASHCTL info = {.keysize = sizeof(Oid), .entrysize = sizeof(LastPublished)};
	LastPublished *entry;
	ListCell *cell;
	bool found;

	if (last_published == NULL)
		last_published = hash_create("stream_ring last published", 16, &info,
									 HASH_ELEM | HASH_BLOBS);
	entry = hash_search(last_published, &stream->relid, HASH_ENTER, &found);
	if (!found)
		*entry = (LastPublished){stream->relid};
	foreach(cell, entry->undecided)
	{
		Undecided *earlier = lfirst(cell);
		Fate fate = settle_xid_fate(stream, earlier->xid);

		if (fate == FATE_RUNNING)
			continue;
		if (fate == FATE_COMMITTED)
			entry->seq = Max(entry->seq, earlier->last_seq);
		entry->undecided = foreach_delete_current(entry->undecided, cell);
		pfree(earlier);
	}
	return entry;
}

/* 0 if this connection has committed nothing to the stream. */
int64
append_last_published(Stream *stream)
{
	stream_flush(stream);
	return last_published_entry(stream)->seq;
}

static Receipt *
new_receipt(Stream *stream)
{
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);
	Receipt *receipt = palloc(sizeof(Receipt));

	*receipt = (Receipt){stream->shared, stream->settings.durable,
						 last_published_entry(stream)};
	receipts = lappend(receipts, receipt);
	MemoryContextSwitchTo(old);
	return receipt;
}

static void
take_numbers(Range *run, int64 first, int64 count)
{
	if (run->count == 0 || run->last + 1 != first)
		*run = (Range){first, 0, 0};
	run->count += count;
	run->last = first + count - 1;
}

/* Give numbers to events that are not stored, so that readers miss them. */
static void
drop_events(Writer *writer, int64 count, LossReason reason)
{
	StreamShared *shared = writer->stream->shared;
	int64 first = writer->state->hot.head.seq;

	if (count == 0)
		return;
	recovery_reserve_seq(writer->stream, first + count - 1);
	take_numbers(&writer->receipt->dropped, first, count);
	state_drop(shared_begin_change(shared), count, reason, writer->now);
	shared_end_change(shared);
	writer->receipt->wakes_all = true;

	/* This can fail, and must not leave a doubt on numbers that are free. */
	evict_note_running(writer->stream,
					   (Doubt){writer->xid, first, first + count - 1});
}

/* Does the next batch start in another span than the last one did? */
static bool
starts_span(const Writer *writer)
{
	return StateIsEmpty(writer->state) ||
		   PosSpan(writer->state->hot.head.pos) !=
			   PosSpan(writer->stream->shared->last_batch_pos);
}

/*
 * Have the batch carry the summary of the span that it closes, if that helps.
 */
static void
attach_span(Writer *writer, BatchImage *image, uint8 *bits)
{
	const OpenSpan *span = &writer->stream->shared->span;
	BatchHeader header = image->batch.header;

	if (!span->known || span->batches < MIN_SUMMARISED_BATCHES ||
		StateIsEmpty(writer->state))
		return;
	memcpy(bits, span->bits, MAX_SUMMARY_BITS_BYTES);
	header.span_bytes = (uint16) summary_seal(bits, MAX_SUMMARY_BITS_BYTES);
	header.is_long = true;
	if (header.span_bytes == 0 ||
		(int64) (BatchBytes(&header) - BatchBytes(&image->batch.header)) >
			writer->spare_bytes)
		return;
	writer->spare_bytes -=
		(int64) (BatchBytes(&header) - BatchBytes(&image->batch.header));
	image->batch.header = header;
	image->span = (const char *) bits;
}

/* Add the labels of a batch that was just stored to its span. */
static void
note_in_span(Writer *writer, bool first, bool span_is_whole)
{
	OpenSpan *span = &writer->stream->shared->span;

	if (first)
	{
		if (span->any_label)
			memset(span->bits, 0, sizeof(span->bits));
		span->any_label = false;
		span->batches = 0;
		span->known = span_is_whole;
	}
	span->batches++;
	span->any_label |= writer->batch.label_count > 0;
	for (int64 i = 0; span->known && i < writer->batch.label_count; i++)
		summary_add(span->bits, MAX_SUMMARY_BITS_BYTES,
					writer->labels[writer->batch.first_label + i]);
}

/* Fetch the batch that has the writer's index, from memory or from the file. */
static void
load_batch(Writer *writer)
{
	const Cut *cut = writer->cut;
	CutBatch *batch = &writer->batch;

	if (cut->file == NULL)
	{
		*batch = cut->batches[writer->index];
		writer->labels = cut->labels;
		return;
	}
	compat_buffile_read(cut->file, batch, sizeof(*batch));
	if (writer->body.data == NULL)
		initStringInfo(&writer->body);
	enlargeStringInfo(&writer->body, (int) CutBodyBytes(batch));
	compat_buffile_read(cut->file, writer->body.data, CutBodyBytes(batch));
	writer->labels = (const uint32 *) writer->body.data;
	batch->first_label = 0;
	batch->summary = (const char *) (writer->labels + batch->label_count);
	batch->stored = batch->summary + batch->header.summary_bytes;
}

/* Write a batch to the journal.  Most fit the head's page, and add none. */
static void
write_to_journal(Writer *writer, const BatchImage *image, const StateHot *next)
{
	Stream *stream = writer->stream;

	if (PosEndPage(image->batch.pos) < PosEndPage(BatchEndPos(&image->batch)))
		file_place_batch(stream, &image->batch);
	journal_append(&stream->shared->journal, stream->rel, next,
				   &writer->state->cold, image);
}

static void
write_batch(Writer *writer, BatchImage *image)
{
	Stream *stream = writer->stream;
	StreamShared *shared = stream->shared;
	bool new_span = starts_span(writer);

	/* After a restart, the head's span has batches whose labels are unknown. */
	bool span_is_whole = StateIsEmpty(writer->state) ||
						 shared->last_batch_pos != 0 || shared->span.known;
	uint8 span_bits[MAX_SUMMARY_BYTES];
	BatchHeader *header = &image->batch.header;
	StateHot next;

	header->xid = writer->xid;
	if (!writer->cut->restore)
	{
		header->first_seq = writer->state->hot.head.seq;
		header->published_at = writer->now;
		header->txn = writer->txn;
		header->ends_txn = writer->index == writer->cut->count - 1;
	}
	if (new_span)
		attach_span(writer, image, span_bits);

	recovery_reserve_seq(stream, BatchEndSeq(header) - 1);
	FAULT_POINT("evict");

	/* Loading repeats an eviction only if it finds the batch that caused it. */
	if (shared->has_unwritten_batch)
		shared->journal.may_skip_meta = false;
	shared->has_unwritten_batch = true;
	evict_for_space(stream, writer->state,
					(Space){(int64) BatchBytes(header), header->events},
					writer->now);

	next = writer->state->hot;
	if (next.head.pos == 0 && writer->cut->restore)
		next.tail.seq = next.settled_seq = header->first_seq;
	state_place(&next, image);
	FAULT_POINT("append");
	if (stream->settings.durable)
		write_to_journal(writer, image, &next);
	if (!ring_append(&shared->ring, image) && !stream->settings.durable)
		ereport(ERROR, (errcode(ERRCODE_POOL_EXHAUSTED),
						errmsg("the memory pool has no room for stream \"%s\"",
							   stream->name)));
	shared_begin_routine(shared)->hot = next;
	shared_end_change(shared);
	shared->has_unwritten_batch = false;

	note_in_span(writer,
				 new_span || PosSpan(image->batch.pos) !=
								 PosSpan(shared->last_batch_pos),
				 span_is_whole);
	shared->last_batch_pos = image->batch.pos;
	take_numbers(&writer->receipt->stored, header->first_seq, header->events);
}

/* Store the batch that load_batch has fetched. */
static void
store_batch(Writer *writer)
{
	const CutBatch *batch = &writer->batch;
	BatchImage image = {.batch.header = batch->header,
						.summary = batch->summary,
						.stored = batch->stored};
	bool starts_restore = writer->cut->restore && writer->index == 0;

	if (writer->cut->any_addressed)
	{
		StreamShared *shared = writer->stream->shared;
		int64 first = writer->cut->restore ? batch->header.first_seq
										   : writer->state->hot.head.seq;

		shared_begin_change(shared)->hot.addressed_seq =
			first + batch->header.events - 1;
		shared_end_change(shared);
	}
	if (starts_restore && writer->cut->replaces_last)
		restore_replace_last(writer->stream, &image, writer->now);
	else
	{
		if (starts_restore)
			restore_continue(writer->stream, &batch->header);
		write_batch(writer, &image);
	}
	writer->receipt->batches++;
	writer->receipt->batch_pos = image.batch.pos;
	writer->receipt->rewrites = writer->state->cold.rewrites;
}

static bool
crosses_step(int64 from, int64 to, int64 capacity)
{
	int64 step = Max(1, capacity / WAKES_PER_LAP);

	return from / step != to / step;
}

static void
write_cut(Writer *writer)
{
	Stream *stream = writer->stream;
	const Cut *cut = writer->cut;
	StateHot *hot = &writer->state->hot;
	Mark start = hot->head;
	Space capacity = evict_capacity(&stream->settings);
	LossReason no_room = stream->settings.on_full == ON_FULL_DROP_OLDEST
							 ? LOSS_SIZE
							 : LOSS_DROPPED;

	AssertAppendLocked(stream->shared);
	writer->txn = hot->head.seq;
	writer->receipt->xid = writer->xid;
	writer->receipt->wakes_all = cut->file != NULL;
	writer->receipt->labels = cut->labels;
	writer->receipt->label_count = cut->label_count;
	hot->counters[COUNT_DUPLICATES] += cut->duplicates;
	if (cut->skipped > 0)
		evict_all(stream, writer->state, cut->skip_reason, writer->now);
	drop_events(writer, cut->skipped, cut->skip_reason);
	for (; writer->index < cut->count; writer->index++)
	{
		load_batch(writer);
		drop_events(writer, writer->batch.dropped_before, no_room);
		store_batch(writer);
	}
	drop_events(writer, cut->dropped_after, no_room);

	/* A batch writes the meta page itself, but none follows these changes. */
	if (cut->count == 0 || cut->dropped_after > 0)
		stream_save(stream);

	if (crosses_step((int64) start.pos, (int64) hot->head.pos,
					 capacity.bytes) ||
		crosses_step(start.ordinal, hot->head.ordinal, capacity.events))
		writer->receipt->wakes_all = true;
}

/* What this transaction stores is a backfill's; see stats_published. */
void
append_as_backfill(void)
{
	is_backfill = true;
}

/*
 * Count the traffic as it was offered, so that advice is not misled by losses.
 */
static void
measure_traffic_of(const Writer *writer)
{
	const Cut *cut = writer->cut;
	StreamShared *shared = writer->stream->shared;
	Flow flow = {writer->state->hot.head.seq - writer->txn,
				 page_framed_bytes(cut->offered_bytes)};

	if (cut->restore || flow.events == 0)
		return;
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	stats_published(&shared->stats.traffic, &flow, is_backfill, writer->now);
	LWLockRelease(&shared->state_lock);
}

/*
 * Take the append lock, with the stream settled.  Returns the room that the
 * policy leaves.  Consumers' rows are read only if the cached horizon leaves
 * too little, and never under the lock.
 */
static Space
lock_stream(Writer *writer)
{
	Stream *stream = writer->stream;

	for (bool refreshed = false;; refreshed = true)
	{
		AckHorizon horizon = NOTHING_ACKNOWLEDGED;
		bool exact = true;
		bool holding;
		Space room;

		stream_lock(stream);
		holding = stream->settings.on_full != ON_FULL_DROP_OLDEST ||
				  writer->cut->must_fit;
		writer->now =
			upkeep_catch_up(stream, holding ? &horizon : NULL, &exact);
		if (!holding && !writer->cut->restore)
			return evict_capacity(&stream->settings);
		room = evict_room(&stream->settings, writer->state, &horizon);
		if (exact || refreshed || space_fits(writer->cut->needed, room))
			return room;
		stream_unlock(stream);
		ack_horizon_get(stream);
	}
}

/*
 * The same for a restore that writes the last batch anew.  It has settled the
 * stream, and has it to itself.  Nothing is evicted first: in an old dump, that
 * very batch has expired.
 */
static Space
lock_to_replace(Writer *writer)
{
	stream_lock(writer->stream);
	writer->now = GetCurrentTimestamp();
	return restore_room_for_replacement(writer->stream);
}

/*
 * Store all of the batches, or none.  False if the settings have changed since
 * they were cut, or if they do not fit *room.  With evict_anything, room is
 * made whatever the policy.
 */
bool
append_cut(Stream *stream, const Cut *cut, bool evict_anything, Space *room)
{
	/* An id comes before any WAL, or the commit would not flush that. */
	Writer writer = {stream, &stream->shared->state, cut, new_receipt(stream),
					 U64FromFullTransactionId(GetTopFullTransactionId())};

	*room =
		cut->replaces_last ? lock_to_replace(&writer) : lock_stream(&writer);
	if (stream->settings_version != cut->settings_version ||
		(cut->count > 0 && !evict_anything && !space_fits(cut->needed, *room)))
	{
		stream_unlock(stream);
		return false;
	}

	/* With a jump and these events, the stream must still fit a dump. */
	if (!cut->restore &&
		Max(writer.state->hot.head.seq, writer.state->cold.restored_seq) >
			MAX_RESTORED_SEQ - 2 * FORK_STRIDE)
		ereport(ERROR,
				(errcode(ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED),
				 errmsg("stream \"%s\" has run out of numbers", stream->name),
				 errhint("Drop the stream, and create it again.")));
	if (!cut->restore && writer.state->cold.restoring)
		recovery_fork(stream, 1);
	writer.spare_bytes = room->bytes - cut->needed.bytes;
	write_cut(&writer);
	measure_traffic_of(&writer);
	stream_unlock(stream);
	if (writer.body.data != NULL)
		pfree(writer.body.data);
	return true;
}

/* Mark a lone batch as committed, unless an erasure may have moved it. */
static void
leave_hint(const Receipt *receipt)
{
	StreamShared *shared = receipt->shared;

	LWLockAcquire(&shared->state_lock, LW_SHARED);
	if (shared->state.cold.rewrites == receipt->rewrites)
		ring_set_state(&shared->ring, receipt->batch_pos, BATCH_COMMITTED);
	LWLockRelease(&shared->state_lock);
}

static int64
last_seq_of(const Receipt *receipt)
{
	return Max(receipt->stored.last, receipt->dropped.last);
}

static void
confirm(const Receipt *receipt)
{
	StreamShared *shared = receipt->shared;
	int64 last_seq = last_seq_of(receipt);

	/* In this order: whoever sees the verdict must see what to flush. */
	if (receipt->durable && synchronous_commit == SYNCHRONOUS_COMMIT_OFF)
		atomic_raise(&shared->commit_lsn, XactLastCommitEnd);
	pg_write_barrier();
	if (receipt->batches == 1)
		leave_hint(receipt);
	shared_note_commit(shared, receipt->xid, last_seq);
	receipt->last->seq = Max(last_seq, receipt->last->seq);
}

/*
 * A void that is added inside a merged range would go uncounted.  So no range
 * may merge across a commit in flight, and of the failures behind one, only as
 * many are listed early as are sure to stay exact.  Settling lists the rest.
 */
static bool
may_list_void(const StreamState *state, int64 seq)
{
	const RangeSet *voids = &state->cold.voids;
	int64 oldest_exact = voids->length - (MAX_RANGES / 2 - 2);

	return seq < state->hot.settled_seq || oldest_exact < 0 ||
		   voids->ranges[oldest_exact].first < state->hot.settled_seq;
}

/* Tell readers of a failure at once; the next writer may be long in coming. */
static void
retract(const Receipt *receipt)
{
	StreamShared *shared = receipt->shared;
	StreamState *state;

	LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	state = shared_begin_change(shared);
	if (receipt->stored.count > 0 &&
		may_list_void(state, receipt->stored.first))
		range_add(&state->cold.voids, receipt->stored.first,
				  receipt->stored.last, state->hot.tail.seq);
	if (receipt->dropped.count > 0)
		range_add(&state->cold.holes, receipt->dropped.first,
				  receipt->dropped.last, state->hot.tail.seq);
	shared_end_change(shared);
	LWLockRelease(&shared->append_lock);
	shared_outdate_horizon(shared);
}

/* Leave word of the appends, for whoever will end the transaction. */
void
append_pre_prepare(void)
{
	MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);
	ListCell *cell;

	foreach(cell, receipts)
	{
		const Receipt *receipt = lfirst(cell);
		LastPublished *last = receipt->last;
		Undecided *undecided;

		if (last_seq_of(receipt) == 0)
			continue;
		prepared_enter(last->relid, last_seq_of(receipt));
		undecided = palloc(sizeof(Undecided));
		*undecided =
			(Undecided){(TransactionId) receipt->xid, last_seq_of(receipt)};
		last->undecided = lappend(last->undecided, undecided);
	}
	MemoryContextSwitchTo(old);
}

/* Raises no error, and opens nothing. */
void
append_end_transaction(bool commit, bool prepared)
{
	ListCell *cell;

	foreach(cell, prepared ? NIL : receipts)
	{
		const Receipt *receipt = lfirst(cell);

		if (receipt->batches == 0 && receipt->dropped.count == 0)
			continue;
		if (commit)
			confirm(receipt);
		else
			retract(receipt);
		if (commit && !receipt->wakes_all)
			wake_matching(receipt->shared->waiters, receipt->labels,
						  receipt->label_count);
		else
			wake_all(receipt->shared->waiters);
	}
	receipts = NIL;
	is_backfill = false;
}
