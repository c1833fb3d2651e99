/*
 * reader.c
 *	  Reading events in order, and noticing what is missing between them.
 *
 * A reader copies batches into its own buffer and parses them there, so it
 * holds no lock while its caller works.  There is one rule for loss: where
 * the next stored batch does not start at the next number, the numbers in
 * between are lost, less those known to be unused.  That covers eviction
 * before the call, eviction during it, and events that were never stored.
 */
#include "postgres.h"

#include "access/transam.h"
#include "miscadmin.h"
#include "read/partition.h"
#include "read/reader.h"
#include "log/settle.h"

#include "util/compat.h"

/* Small batches are copied several at a time. */
#define READ_AHEAD_BYTES 8192

/* With snapshot NULL, it reads whatever has committed by now. */
void
reader_begin(Reader *reader, StateCopy *copy, Snapshot snapshot,
			 int64 after_seq)
{
	*reader = (Reader){.copy = copy,
					   .oldest_clog_xid = TransamVariables->oldestClogXid,
					   .context = CurrentMemoryContext};
	visibility_begin(&reader->visibility, copy, snapshot);
	reader_move(reader, after_seq);
}

/* From now on read with reader_next_open, not reader_next. */
void
reader_want(Reader *reader, int partitions, const int64 *part_after)
{
	reader->partitions = partitions;
	reader->part_after = part_after;
}

static void
find_next(Reader *reader)
{
	Found found;

	copy_seek(reader->copy, SEEK_SEQ, reader->next_seq, &found);
	reader->next_pos = found.mark.pos;
	reader->events_left = 0;
}

void
reader_move(Reader *reader, int64 after_seq)
{
	reader->next_seq = after_seq + 1;
	reader->gap.count = 0;
	find_next(reader);
}

void
reader_end(Reader *reader)
{
	if (reader->buffer != NULL)
		pfree(reader->buffer);
	reader->buffer = NULL;
}

/* The bytes at pos, from the buffer; NULL if they have been evicted. */
static const char *
fetch(Reader *reader, uint64 pos, size_t bytes, size_t ahead)
{
	const StreamState *state = &reader->copy->state;
	size_t kept = 0;

	/* A batch must be read after the window that it is judged by. */
	if (reader->copy_refreshes != reader->copy->refreshes)
		reader->buffer_bytes = 0;
	reader->copy_refreshes = reader->copy->refreshes;

	if (reader->buffer != NULL && pos >= reader->buffer_pos &&
		pos < reader->buffer_pos + reader->buffer_bytes)
	{
		kept = reader->buffer_pos + reader->buffer_bytes - pos;
		if (kept >= bytes)
			return reader->buffer + (pos - reader->buffer_pos);
		memmove(reader->buffer, reader->buffer + (pos - reader->buffer_pos),
				kept);
	}
	else
		reader->buffer_unchecked = false;

	bytes = Max(bytes, Min(bytes + ahead, state->hot.head.pos - pos));
	if (bytes > reader->buffer_space)
	{
		reader->buffer_space = bytes + bytes / 8;
		reader->buffer =
			reader->buffer
				? repalloc(reader->buffer, reader->buffer_space)
				: MemoryContextAlloc(reader->context, reader->buffer_space);
	}
	reader->buffer_pos = pos;
	reader->buffer_bytes = bytes;
	if (store_read(reader->copy->stream, state, pos + kept, bytes - kept,
				   reader->buffer + kept, &reader->buffer_unchecked))
		return reader->buffer;
	reader->buffer_bytes = 0;
	return NULL;
}

/* Account for the numbers before seq as lost. */
static void
lose_before(Reader *reader, int64 seq)
{
	const StreamState *state = &reader->copy->state;
	int64 events = state_used(state, reader->next_seq, seq - 1);

	if (events > 0)
	{
		if (reader->gap.count == 0)
			reader->gap.first = state_next_used(state, reader->next_seq);
		reader->gap.last = state_position(state, seq - 1);
		reader->gap.count += events;
	}
	reader->next_seq = Max(reader->next_seq, seq);
}

static void
parse_event(Reader *reader)
{
	const char *end = reader->batch.events + reader->batch.header.bytes;

	reader->cursor = event_decode(reader->cursor, end, &reader->current.event);
	if (reader->cursor == NULL ||
		(--reader->events_left == 0) != (reader->cursor == end))
		store_report_corruption(reader->copy->stream, reader->batch.pos,
								"a batch's events do not match its header");
}

/* Copy the current batch's events, and skip to next_seq in them. */
static bool
load_events(Reader *reader)
{
	Batch *batch = &reader->batch;
	const BatchHeader *header = &batch->header;

	batch->events =
		fetch(reader, batch->pos + BATCH_HEADER_BYTES, header->bytes,
			  header->bytes < READ_AHEAD_BYTES / 4 ? READ_AHEAD_BYTES
												   : BATCH_HEADER_BYTES);
	if (batch->events == NULL)
		return false;
	if (reader->buffer_unchecked &&
		crc_of(batch->events, header->bytes) != header->crc)
		store_report_corruption(
			reader->copy->stream, batch->pos,
			psprintf("events %lld to %lld do not match their checksum",
					 (long long) header->first_seq,
					 (long long) BatchEndSeq(header) - 1));
	if (reader->partitions > 0)
		partition_map_build(reader->copy->stream->relid, batch,
							reader->partitions);

	reader->cursor = batch->events;
	reader->events_left = header->events;
	for (int64 seq = header->first_seq;
		 seq < reader->next_seq && reader->events_left > 0; seq++)
		parse_event(reader);
	return true;
}

/* Bytes from the journal are only trusted with their whole batch's checksum. */
static const PartitionMap *
usable_map(const Reader *reader)
{
	if (reader->partitions == 0 || reader->buffer_unchecked)
		return NULL;
	return partition_map_find(reader->copy->stream->relid, &reader->batch,
							  reader->partitions);
}

/* Start on the batch whose header was just read. */
static bool
open_batch(Reader *reader)
{
	const BatchHeader *header = &reader->batch.header;

	lose_before(reader,
				Max(header->first_seq, reader->copy->state.hot.tail.seq));
	reader->batch.events = NULL;
	reader->events_left = (int) Max(0, BatchEndSeq(header) - reader->next_seq);
	reader->current.published_at = header->published_at;
	reader->current.txn = header->first_seq;
	stream_flush(reader->copy->stream);
	return usable_map(reader) != NULL || load_events(reader);
}

/*
 * Can the current batch no longer be judged by this copy of the window?  A
 * cursor may keep one until vacuum has settled the batch, and the commit log
 * has forgotten its transaction.
 */
static bool
copy_is_outdated(Reader *reader)
{
	const StateHot *hot = &reader->copy->state.hot;
	TransactionId known = reader->oldest_clog_xid;

	if (reader->batch.pos >= hot->settled_pos)
		reader->oldest_clog_xid = TransamVariables->oldestClogXid;
	return reader->batch.pos < hot->tail.pos ||
		   reader->oldest_clog_xid != known;
}

/* Move to the next batch with events to return, dropping the rest of this. */
bool
reader_next_batch(Reader *reader)
{
	StateCopy *copy = reader->copy;
	Batch *batch = &reader->batch;

	reader->next_seq += reader->events_left;
	reader->events_left = 0;
	reader->stop_seq = 0;
	while (reader->events_left == 0 &&
		   reader->next_pos < copy->state.hot.head.pos)
	{
		const char *header;
		Fate fate = FATE_RUNNING;

		CHECK_FOR_INTERRUPTS();
		batch->pos = reader->next_pos;
		header = copy_is_outdated(reader)
					 ? NULL
					 : fetch(reader, batch->pos, BATCH_HEADER_BYTES, 0);
		if (header != NULL)
		{
			memcpy(&batch->header, header, BATCH_HEADER_BYTES);
			store_check_header(copy->stream, &copy->state, batch);
			fate = visibility_judge(
				&reader->visibility, &batch->header,
				settle_batch_fate(copy->stream, &copy->state, batch));
		}

		if (header == NULL || (fate == FATE_COMMITTED && !open_batch(reader)))
		{
			copy_refresh(copy);
			find_next(reader);
			continue;
		}
		if (fate == FATE_RUNNING && !reader->skip_invisible)
		{
			reader->stop_seq =
				Max(batch->header.first_seq, copy->state.hot.tail.seq);
			break;
		}
		if (fate != FATE_COMMITTED)
		{
			if (reader->skipped != NULL)
				range_add(reader->skipped, batch->header.first_seq,
						  BatchEndSeq(&batch->header) - 1);
			lose_before(reader, batch->header.first_seq);
			reader->next_seq =
				Max(reader->next_seq, BatchEndSeq(&batch->header));
		}
		reader->next_pos = BatchEndPos(batch);
	}
	return reader->events_left > 0;
}

/* The caller clears reader->gap.count when it has dealt with a gap. */
bool
reader_next(Reader *reader)
{
	if (reader->events_left == 0 && !reader_next_batch(reader))
		return false;
	parse_event(reader);
	reader->current.seq = reader->next_seq++;
	reader->current.last_in_txn = reader->events_left == 0;
	return true;
}

/* Pass the events that the map shows are not wanted, and copy the next. */
static bool
next_by_map(Reader *reader, const PartitionMap *map)
{
	int64 first_seq = reader->batch.header.first_seq;
	int i = (int) (reader->next_seq - first_seq);
	uint32 bytes;
	const char *event;

	while (i < map->header.events &&
		   first_seq + i <= reader->part_after[map->parts[i]])
		i++;
	reader->next_seq = first_seq + i;
	reader->events_left = map->header.events - i;
	if (reader->events_left == 0)
		return false;

	bytes = map->offsets[i + 1] - map->offsets[i];
	event =
		fetch(reader, reader->batch.pos + BATCH_HEADER_BYTES + map->offsets[i],
			  bytes, 0);
	if (event == NULL || reader->buffer_unchecked)
	{
		/* Evicted, or no longer in the ring; reading it whole tells which. */
		reader->buffer_unchecked = true;
		return false;
	}
	event_decode(event, event + bytes, &reader->current.event);
	reader->part = map->parts[i];
	reader->current.seq = reader->next_seq++;
	reader->current.last_in_txn = --reader->events_left == 0;
	return true;
}

/* Read on to an event that is past its partition's position, up to last_seq. */
bool
reader_next_open(Reader *reader, int64 last_seq, bool stop_at_gap)
{
	while ((reader->events_left > 0 || reader_next_batch(reader)) &&
		   reader->next_seq <= last_seq &&
		   !(stop_at_gap && reader->gap.count > 0))
	{
		const PartitionMap *map;

		if (reader->batch.events != NULL)
		{
			reader_next(reader);
			reader->part =
				partition_of_event(&reader->current.event, reader->current.seq,
								   reader->partitions);
			if (reader->current.seq > reader->part_after[reader->part] ||
				event_is_barrier(&reader->current.event))
				return true;
		}
		else if ((map = usable_map(reader)) != NULL)
		{
			if (next_by_map(reader, map))
				return reader->current.seq <= last_seq;
		}
		else if (!load_events(reader))
		{
			copy_refresh(reader->copy);
			find_next(reader);
		}
	}
	return false;
}

/* After the last event: add what is known to be lost beyond it to the gap. */
void
reader_finish_gap(Reader *reader)
{
	int64 end = reader->copy->committed_seq + 1;

	lose_before(reader,
				reader->stop_seq != 0 ? Min(reader->stop_seq, end) : end);
	if (reader->gap.count > 0)
		stream_flush(reader->copy->stream);
}

/* The position up to which every number is accounted for. */
int64
reader_position(const Reader *reader)
{
	copy_find_end(reader->copy);
	return state_position(&reader->copy->state,
						  Min(reader->next_seq - 1, reader->copy->last_seq));
}
