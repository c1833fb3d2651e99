/*
 * cut.c
 *	  Cutting a transaction's events into batches, and encoding them.
 *
 * Summaries, compression and checksums are all done here, with no lock held,
 * so that an append only copies bytes.  Events that are in memory give batches
 * in memory, and those that have spilled give batches in a temporary file.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "miscadmin.h"
#include "publish/cut.h"
#include "publish/policy.h"
#include "storage/facts.h"
#include "format/origin.h"
#include "util/compat.h"
#include "utils/memutils.h"

/* Fewer bytes than this never shrink by enough to pay for a long header. */
#define MIN_COMPRESSED_BYTES 96

/*
 * Events that all say the same compress to almost nothing, and take more once
 * some are erased.  Since erasing works in place, events with keys get this
 * much each.
 */
#define MIN_ERASABLE_BYTES ((size_t) 5)

typedef struct Cutter
{
	Stream *stream;
	const CutPlan *plan;
	CutResult *result;
	Cut *cut;
	Space limit; /* of a batch */
	int64 largest;
	Codec codec;
	int64 batch_space; /* what cut->batches and cut->labels have room for */
	int64 label_space;
	int64 dropped; /* oversized events since the last batch */

	/*
	 * The batch being gathered.  Its events stay where they are while they lie
	 * in a row in the transaction's memory, and are otherwise copied.
	 */
	CutBatch batch;
	const char *raw;
	StringInfoData copied;
	RestoreNote last_note;
	bool has_lookalike; /* see note_origin */

	StringInfoData compressed; /* reused, if the batches go to a file */
	StringInfoData headers;
} Cutter;

static void
reserve_labels(Cutter *cutter, int64 more)
{
	Cut *cut = cutter->cut;

	if (cut->label_count + more <= cutter->label_space)
		return;
	cutter->label_space = Max(2 * (cut->label_count + more), 128);
	cut->labels =
		cut->labels
			? repalloc_huge(cut->labels, cutter->label_space * sizeof(uint32))
			: MemoryContextAllocHuge(TopTransactionContext,
									 cutter->label_space * sizeof(uint32));
}

static void
add_member_labels(Cutter *cutter, JsonbContainer *object)
{
	Cut *cut = cutter->cut;

	reserve_labels(cutter, JsonContainerSize(object));
	cut->label_count +=
		json_member_hashes(object, cut->labels + cut->label_count);
}

/* Hash the event's key, and whatever else a filter may want it for. */
static inline void
add_labels(Cutter *cutter, const Event *event)
{
	Cut *cut = cutter->cut;
	uint32 bytes;

	if (unlikely(op_is_of_backfill(event->op)) && !cut->any_addressed)
		cut->any_addressed = origin_addressee(event, &bytes) != NULL;
	if (event->key != NULL)
	{
		reserve_labels(cutter, 1);
		cut->labels[cut->label_count++] =
			summary_hash(event->key, event->key_bytes);
	}
	if (event->headers != NULL)
	{
		Facts facts;

		facts_read(
			json_align(&cutter->headers, event->headers, event->headers_bytes),
			&facts);
		add_member_labels(cutter, facts.headers);
		if (facts.old != NULL)
			add_member_labels(cutter, facts.old);
		for (int i = 0; facts.table != NULL && i < TABLE_LABELS; i++)
		{
			reserve_labels(cutter, 1);
			cut->labels[cut->label_count++] = facts_table_labels[i];
		}
	}
}

/* out takes MAX_SUMMARY_BYTES. */
static void
summarise(Cutter *cutter, uint8 *out)
{
	const Cut *cut = cutter->cut;
	BatchHeader *header = &cutter->batch.header;
	size_t bytes =
		summary_bits_for(cut->label_count - cutter->batch.first_label);

	header->unlabelled = cut->label_count == cutter->batch.first_label;
	if (header->unlabelled || header->events < MIN_SUMMARISED_EVENTS ||
		cutter->plan->tight)
		return;
	memset(out, 0, bytes);
	for (int64 i = cutter->batch.first_label; i < cut->label_count; i++)
		summary_add(out, bytes, cut->labels[i]);
	header->summary_bytes = (uint16) summary_seal(out, bytes);
	header->is_long |= header->summary_bytes > 0;
}

/* Compress the batch into cutter->compressed.  Returns the bytes, or 0. */
static size_t
compress_with(Cutter *cutter, Codec codec, size_t space)
{
	return codec_compress(codec, cutter->raw, cutter->batch.header.raw_bytes,
						  cutter->compressed.data, space, false);
}

/*
 * Likewise, and choose the codec.  Zstandard loses to LZ4 on a short batch, so
 * a restore, which must fit where the events did before, tries both.
 */
static size_t
compress_smallest(Cutter *cutter, Codec *codec, size_t space)
{
	size_t lz4_bytes = cutter->cut->restore && cutter->codec != CODEC_LZ4
						   ? compress_with(cutter, CODEC_LZ4, space)
						   : 0;
	size_t bytes = compress_with(cutter, *codec = cutter->codec, space);

	if (lz4_bytes > 0 && (bytes == 0 || lz4_bytes < bytes))
		return compress_with(cutter, *codec = CODEC_LZ4, space);
	return bytes;
}

/*
 * Returns the events as they are to be stored: compressed if that saves room.
 */
static const char *
compress(Cutter *cutter)
{
	BatchHeader *header = &cutter->batch.header;
	size_t space =
		header->raw_bytes - 1 - (LONG_HEADER_BYTES - BatchHeaderBytes(header));
	size_t bytes;
	Codec codec;

	header->stored_bytes = header->raw_bytes;
	if (cutter->codec == CODEC_NONE ||
		header->raw_bytes < MIN_COMPRESSED_BYTES ||
		header->raw_bytes > MAX_COMPRESSED_RAW_BYTES)
		return cutter->raw;
	if (cutter->compressed.data == NULL)
		initStringInfo(&cutter->compressed);
	enlargeStringInfo(&cutter->compressed, (int) space);
	if ((bytes = compress_smallest(cutter, &codec, space)) == 0)
		return cutter->raw;
	header->codec = codec;
	header->stored_bytes = (uint32) bytes;
	if (!header->unlabelled)
		header->padding = (uint32) (Max(bytes, Min(space, MIN_ERASABLE_BYTES *
															  header->events)) -
									bytes);
	memset(cutter->compressed.data + bytes, 0, header->padding);
	header->is_long = true;
	return cutter->compressed.data;
}

static const char *
keep(const void *data, size_t bytes)
{
	return memcpy(palloc(bytes), data, bytes);
}

/* Put a batch and its bytes where they will last until it is appended. */
static void
keep_batch(Cutter *cutter, const uint8 *summary, const char *stored)
{
	CutBatch *batch = &cutter->batch;
	Cut *cut = cutter->cut;

	batch->label_count = cut->label_count - batch->first_label;
	if (cut->file != NULL)
	{
		BufFileWrite(cut->file, batch, sizeof(*batch));
		BufFileWrite(cut->file, cut->labels,
					 batch->label_count * sizeof(uint32));
		BufFileWrite(cut->file, unconstify(uint8 *, summary),
					 batch->header.summary_bytes);
		BufFileWrite(cut->file, unconstify(char *, stored),
					 BatchPaddedBytes(&batch->header));
		cut->label_count = 0;
		return;
	}
	if (batch->header.summary_bytes > 0)
		batch->summary = keep(summary, batch->header.summary_bytes);
	batch->stored =
		stored == cutter->compressed.data || stored == cutter->copied.data
			? keep(stored, BatchPaddedBytes(&batch->header))
			: stored;
	if (cut->count == cutter->batch_space)
		cut->batches = repalloc_huge(cut->batches, (cutter->batch_space *= 2) *
													   sizeof(CutBatch));
	cut->batches[cut->count] = *batch;
}

/* Encode the batch being gathered, if it has any event. */
static void
close_batch(Cutter *cutter)
{
	Cut *cut = cutter->cut;
	BatchHeader *header = &cutter->batch.header;
	uint8 summary[MAX_SUMMARY_BYTES];
	const char *stored;

	if (header->events == 0)
		return;
	CHECK_FOR_INTERRUPTS();
	summarise(cutter, summary);
	stored = compress(cutter);
	if (cutter->stream->settings.durable)
		header->crc = crc_of(stored, header->stored_bytes);
	header->ends_txn = cut->restore && (cutter->last_note.txn == 0 ||
										cutter->last_note.last_in_txn);
	keep_batch(cutter, summary, stored);

	cut->count++;
	cut->needed.bytes += (int64) BatchBytes(header);
	cut->needed.events += header->events;
	header->events = 0;
}

/* A short header says that the batch starts its transaction. */
static void
open_batch(Cutter *cutter, const RestoreNote *note)
{
	const Cut *cut = cutter->cut;
	BatchHeader *header = &cutter->batch.header;

	cutter->batch = (CutBatch){.header.state = BATCH_OPEN,
							   .dropped_before = cutter->dropped};
	cutter->batch.first_label = cut->label_count;
	header->is_long = cut->count > 0 || cut->skipped > 0 || cutter->dropped > 0;
	cutter->dropped = 0;
	cutter->has_lookalike = false;
	if (cut->restore)
	{
		header->first_seq = note->seq;
		header->published_at = note->published_at;
		header->txn = note->txn != 0 ? note->txn : note->seq;
		header->is_long = header->txn != note->seq;
	}
}

static inline bool
joins_batch(const Cutter *cutter, int bytes, const RestoreNote *note)
{
	const BatchHeader *header = &cutter->batch.header;

	return header->events > 0 &&
		   space_fits(
			   (Space){(int64) header->raw_bytes + bytes, header->events + 1},
			   cutter->limit) &&
		   (!cutter->cut->restore ||
			restore_note_continues(&cutter->last_note, note));
}

/* Would the budget hold if the event joined the batch, or began one? */
static bool
is_within_budget(const Cutter *cutter, int bytes, bool joins)
{
	const Cut *cut = cutter->cut;
	const BatchHeader *header = &cutter->batch.header;
	Space batch =
		joins ? (Space){(int64) header->raw_bytes + bytes, header->events + 1}
			  : (Space){bytes, 1};
	bool is_long =
		joins ? header->is_long : cut->count > 0 || cutter->dropped > 0;

	return space_fits(
		(Space){cut->needed.bytes + batch.bytes +
					(is_long ? LONG_HEADER_BYTES : SHORT_HEADER_BYTES),
				cut->needed.events + batch.events},
		cutter->plan->budget);
}

static inline void
gather(Cutter *cutter, const PendingCursor *cursor)
{
	BatchHeader *header = &cutter->batch.header;
	StringInfo copied = &cutter->copied;

	/*
	 * A large event is alone in its batch, which is closed before the cursor
	 * moves.
	 */
	bool stays = cutter->cut->file == NULL ||
				 cursor->encoded_bytes > cutter->limit.bytes;

	if (header->events == 0 && stays)
		cutter->raw = cursor->encoded;
	else if (!stays || cutter->raw + header->raw_bytes != cursor->encoded)
	{
		if (copied->data == NULL)
		{
			initStringInfo(copied);
			enlargeStringInfo(copied,
							  (int) Min(cutter->limit.bytes,
										cursor->events->totals.event_bytes));
		}
		if (header->events > 0 && cutter->raw != copied->data)
			memcpy(copied->data, cutter->raw, header->raw_bytes);
		cutter->raw = copied->data;
		memcpy(copied->data + header->raw_bytes, cursor->encoded,
			   cursor->encoded_bytes);
	}
	header->raw_bytes += cursor->encoded_bytes;
	header->events++;
	add_labels(cutter, &cursor->current.event);
}

/*
 * Events of an earlier release are restored into a batch that lacks origins,
 * and so take the room that they had.  Such a batch cannot say that an event
 * was only published.  If a row says that, its transaction was not an old one.
 */
static void
note_origin(Cutter *cutter, const Event *event, const RestoreNote *note)
{
	BatchHeader *header = &cutter->batch.header;

	cutter->has_lookalike |= !note->guessed && origin_is_lookalike(event);
	header->lacks_origins =
		(header->lacks_origins || note->guessed) && !cutter->has_lookalike;
}

/*
 * Add the cursor's event to a batch.  False if the budget has no room for it.
 */
static inline bool
take_event(Cutter *cutter, const PendingCursor *cursor)
{
	int bytes = cursor->encoded_bytes;
	bool budgeted = cutter->plan->budget.bytes != PG_INT64_MAX;
	RestoreNote note = {0};

	if (cutter->cut->restore)
		memcpy(&note, cursor->current.note, sizeof(note));

	/* Closing a batch may compress it, and so leave room for more. */
	if (!joins_batch(cutter, bytes, &note) ||
		(budgeted && !is_within_budget(cutter, bytes, true)))
	{
		close_batch(cutter);
		if (budgeted && !is_within_budget(cutter, bytes, false))
			return false;
		open_batch(cutter, &note);
	}
	gather(cutter, cursor);
	if (cutter->cut->restore)
		note_origin(cutter, &cursor->current.event, &note);
	cutter->last_note = note;
	if (bytes > cutter->limit.bytes)
		close_batch(cutter);
	return true;
}

/* A shrink that committed since the call may have made an event too large. */
static inline bool
is_oversized(const Cutter *cutter, const PendingCursor *cursor)
{
	return cursor->current.oversized || cursor->encoded_bytes > cutter->largest;
}

static void
cut_all(Cutter *cutter, const PendingEvents *events)
{
	const uint8 *repeated = cutter->plan->repeated;
	Cut *cut = cutter->cut;
	int64 to_skip = cut->skipped;
	int64 id = 0;
	bool full = false;
	PendingCursor cursor;

	pending_cursor_begin(&cursor, events);
	while (pending_cursor_next(&cursor))
	{
		bool has_id = cursor.current.note_kind == NOTE_ID;

		id += has_id;
		if (has_id && repeated != NULL &&
			(repeated[(id - 1) / 8] & 1 << ((id - 1) % 8)))
			continue;
		if (to_skip > 0)
			to_skip--;
		else if (is_oversized(cutter, &cursor))
		{
			close_batch(cutter);
			cutter->result->oversized++;
			cutter->dropped++;
			continue;
		}
		else if (!full && take_event(cutter, &cursor))
			continue;
		else
		{
			full = true;
			cutter->result->dropped_ids += has_id;
			cutter->dropped++;
		}
		cut->offered_bytes += cursor.encoded_bytes;
	}
	close_batch(cutter);
	pending_cursor_end(&cursor);
	cut->dropped_after = cutter->dropped;
	cut->offered_bytes += cut->needed.bytes;
}

static void
seek_batches(const Cut *cut, off_t offset, int whence)
{
	if (BufFileSeek(cut->file, 0, offset, whence) != 0)
		ereport(ERROR, (errcode_for_file_access(),
						errmsg("could not seek in temporary file of batches")));
}

/*
 * Pass over the batches that the rest would evict, so that the lock is held for
 * one lap at most.
 */
static void
skip_surplus_batches(Cut *cut, Space capacity)
{
	while (cut->count > 0 && !space_fits(cut->needed, capacity))
	{
		CutBatch batch;

		if (cut->file == NULL)
			batch = *cut->batches++;
		else
		{
			compat_buffile_read(cut->file, &batch, sizeof(batch));
			seek_batches(cut, (off_t) CutBodyBytes(&batch), SEEK_CUR);
		}
		cut->count--;
		cut->skipped += batch.dropped_before + batch.header.events;
		cut->skip_reason = LOSS_SIZE;
		cut->needed.bytes -= (int64) BatchBytes(&batch.header);
		cut->needed.events -= batch.header.events;
	}
}

/*
 * The dumped stream may have been full of batches of a better codec than it has
 * now, and a restore of many statements would find that out too late.  So it
 * takes the best that this server has from the start.
 */
static Codec
choose_codec(const StreamSettings *settings, bool restore, bool tight)
{
	if (restore && (tight || settings->compression != CODEC_NONE ||
					settings->was_compressed))
		return codec_is_available(CODEC_ZSTD) ? CODEC_ZSTD : CODEC_LZ4;
	return settings->compression;
}

/*
 * The result is in the current memory context, and may point into the events'
 * own memory.
 */
void
cut_events(Stream *stream, const PendingEvents *events, const CutPlan *plan,
		   CutResult *result)
{
	const StreamSettings *settings = &stream->settings;
	const PendingTotals *totals = &events->totals;
	Space capacity = evict_capacity(settings);
	Cut *cut = &result->cut;
	bool laps = settings->on_full == ON_FULL_DROP_OLDEST && !totals->must_fit &&
				totals->restored.seq == 0;
	Cutter cutter = {
		stream,
		plan,
		result,
		cut,
		policy_batch_limit(settings),
		policy_largest_event(settings),
		choose_codec(settings, totals->restored.seq > 0, plan->tight),
		.batch_space = 4};

	*result = (CutResult){
		.cut = {.settings_version = stream->settings_version,
				.restore = totals->restored.seq > 0,
				.must_fit = totals->must_fit,
				.skipped = laps ? Max(0, totals->events - plan->repeats -
											 capacity.events)
								: 0,
				.skip_reason = LOSS_COUNT,
				.batches = palloc(cutter.batch_space * sizeof(CutBatch)),
				.duplicates = totals->duplicates + plan->repeats}};

	/* The dump's batches were no larger, so these take no more room. */
	if (cut->restore)
		cutter.limit.bytes = Min(BATCH_TARGET_BYTES, cutter.largest);
	if (!PendingIsInMemory(events))
	{
		PrepareTempTablespaces();
		cut->file = BufFileCreateTemp(false);
	}

	cut_all(&cutter, events);
	if (cut->file != NULL)
		seek_batches(cut, 0, SEEK_SET);
	if (laps)
		skip_surplus_batches(cut, capacity);
}

void
cut_release(CutResult *result)
{
	if (result->cut.file != NULL)
		BufFileClose(result->cut.file);
}
