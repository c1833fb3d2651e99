/*
 * repair.c
 *	  What someone on call does about single keys and events, and what a
 *	  stream does to all its consumers.
 *
 * The repairs work alongside a shared consumer's workers, and wait only for a
 * transaction that has changed the same key.
 */
#include "postgres.h"

#include "consumer/claim.h"
#include "consumer/hold.h"
#include "consumer/letter.h"
#include "consumer/plain.h"
#include "consumer/progress.h"
#include "consumer/repair.h"
#include "consumer/work.h"
#include "miscadmin.h"
#include "stream/upkeep.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* A redrive lets workers have the board after so many letters. */
#define LETTERS_AT_ONCE 256

/* Find a line once no other transaction has it.  NULL if there is none. */
static Line *
await_line(Work *work, int64 id)
{
	Line *line;

	do
		line = board_find_line(work->board, id);
	while (work_wait_for(work, change_rival(work->board, line)));
	return line;
}

/* The line of a key. */
static int64
line_of(const char *key)
{
	return line_of_key(key, (uint32) strlen(key));
}

/*
 * End the delay of a line's first event, and with_snooze its snooze too.  One
 * that was parked gets one more attempt.  Returns whether the line was waiting.
 */
static bool
hasten(Work *work, Line *line, bool with_snooze)
{
	Entry *entry = line ? line_first(line) : NULL;
	bool was_snoozed = entry != NULL && EntrySeq(entry) == 0;
	HeldRow *row;

	if (was_snoozed && with_snooze)
	{
		tend_finish(work, entry, false);
		entry = line_first(line);
	}
	if (entry == NULL || entry->state.lease != NULL ||
		!(retry_is_failing(&entry->state.retry) ||
		  (with_snooze && entry->state.retry.verdict == VERDICT_SNOOZED)))
		return was_snoozed && with_snooze;
	row = tend_row(work, entry);
	row->retry.at = Min(entry->state.retry.at, work->board->now);
	if (retry_is_failing(&row->retry))
		row->retry.verdict = VERDICT_SUSPECT;
	tend_store(work, entry, row, row->bytes);
	return true;
}

/* Let a key be claimed at once, or with NULL each failing one.  Returns how
 * many. */
int64
repair_retry_now(Consumer *consumer, const char *key)
{
	int64 keys = 0;
	dlist_iter iter;
	Work work;
	Line *line;

	work_begin(&work, consumer, WORK_WRITE);
	line = await_line(&work, key ? line_of(key) : 0);
	if (key != NULL)
		keys = hasten(&work, line, true);
	else
		dlist_foreach(iter, &work.board->lines)
		{
			line = dlist_container(Line, in_board, iter.cur);
			if (!line_is_foreign(line, change_own_writer(work.board)))
				keys += hasten(&work, line, false);
		}
	work_end(&work);
	return keys;
}

/* Hand out no event of a key for that long. */
void
repair_snooze_key(Consumer *consumer, const char *key, int64 usecs)
{
	HeldRow row = {rows_head(consumer), {line_of(key)}, .key = key};
	Entry *mark;
	Line *line;
	Work work;

	work_begin(&work, consumer, WORK_WRITE);
	line = await_line(&work, row.order.line);
	mark = line ? line_first(line) : NULL;
	if (mark == NULL && !board_may_grow(work.board))
		ereport(
			ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg(
				 "consumer \"%s\" of stream \"%s\" has too many keys that wait",
				 consumer->def.name, consumer->stream->name),
			 errhint(
				 "Pause the consumer instead, or raise stream_ring.consumer_memory.")));
	if (mark != NULL && EntrySeq(mark) == 0)
		row = *tend_row(&work, mark);
	else
		mark = entry_create(work.board, board_line(work.board, row.order.line),
							0, 0);
	row.retry = (Retry){VERDICT_SNOOZED, 0, work.board->now + usecs};
	tend_store(&work, mark, &row, 0);
	work.chores_left = FEW_CHORES;
	tend_line(&work, mark->line);
	work_end(&work);
}

/* Give up an event that no worker has.  False if the letters have no room. */
static bool
give_up(Work *work, Entry *entry, const char *error, int64 *events)
{
	Loaded loaded;

	/* One that has been evicted is left, to be counted as lost. */
	if (tend_load(work, &work->fetcher, entry, &loaded) != FETCH_FOUND)
		return true;
	if (!OidIsValid(work->consumer->def.dead_letter))
		tend_finish(work, entry, false);
	else if (!tend_bury(work, entry, &loaded,
						loaded.row.error ? loaded.row.error : error))
		return false;
	(*events)++;
	return true;
}

/* Give up the events of a key that no worker has.  Returns how many. */
int64
repair_skip_key(Consumer *consumer, const char *key)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring skip", ALLOCSET_DEFAULT_SIZES);
	int64 events = 0;
	bool has_room = true;
	Entry *next;
	Line *line;
	Work work;

	work_begin(&work, consumer, WORK_WRITE);
	await_line(&work, line_of(key));
	while (claim_read_on(&work))
		;
	line = board_find_line(work.board, line_of(key));
	for (Entry *entry = line ? line_first(line) : NULL; entry && has_room;
		 entry = next)
	{
		MemoryContext old = MemoryContextSwitchTo(context);

		CHECK_FOR_INTERRUPTS();
		entry = entry_split(work.board, entry);
		next = entry_next(entry);
		if (entry->state.lease == NULL && !entry_is_mark(entry))
			has_room = give_up(&work, entry, "skipped", &events);
		MemoryContextSwitchTo(old);
		MemoryContextReset(context);
	}
	work_end(&work);
	MemoryContextDelete(context);
	if (!has_room)
		ereport(
			events > 0 ? WARNING : ERROR,
			(errcode(ERRCODE_STREAM_FULL),
			 errmsg(
				 "stream \"%s\" cannot take more dead letters of consumer \"%s\"",
				 get_rel_name(consumer->def.dead_letter), consumer->def.name),
			 errdetail(
				 "It is full or locked, or the current role may not publish to it."),
			 errhint(
				 "Call stream_ring.skip_key again for the other events, once it has room.")));
	return events;
}

/* Raise the error for an event that cannot be skipped. */
static void
report_not_next(const Consumer *consumer, int64 seq)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_UNKNOWN_POSITION),
		 errmsg("event %lld of stream \"%s\" is not next for consumer \"%s\"",
				(long long) seq, consumer->stream->name, consumer->def.name),
		 errdetail(
			 "It is done or gone already, or earlier events are still to do."),
		 errhint(
			 "Name an event that is held, as in stream_ring.held_keys, or the next one of the consumer or of a key.")));
}

/* Find an event once this transaction can end it and its lease, or NULL. */
static Entry *
await_event(Work *work, int64 seq)
{
	for (;;)
	{
		Entry *entry;
		Lease *lease;

		while (work->board->read_through < seq && claim_read_on(work))
			;
		entry = tend_find(work->board, seq);
		lease = entry ? entry->state.lease : NULL;
		if (!work_wait_for(
				work, change_rival(work->board, entry ? entry->line : NULL)) &&
			(lease == NULL || !work_wait_for(work, lease->writer)))
			return entry;
	}
}

/*
 * Acknowledge an event of a shared consumer that is held, or next of its key.
 */
static void
skip_shared(Consumer *consumer, int64 seq)
{
	Entry *entry;
	const Entry *first;
	Lease *lease;
	Work work;

	work_begin(&work, consumer, WORK_WRITE);
	entry = await_event(&work, seq);
	first = entry ? line_first(entry->line) : NULL;
	if (first != NULL && EntrySeq(first) == 0)
		first = entry_next(unconstify(Entry *, first));
	if (entry == NULL || (!entry->state.has_row && entry != first) ||
		(entry_waits_in_stream(entry) && seq < work.copy.state.hot.tail.seq))
		report_not_next(consumer, seq);
	lease = entry->state.lease;
	tend_finish(&work, entry, false);
	if (lease != NULL)
		lease_return_all(&work, lease);
	work_end(&work);
}

/* Acknowledge one event that is held, or is next in line, without doing it. */
void
repair_skip_event(Consumer *consumer, int64 seq)
{
	StateCopy copy;
	Reader reader;

	if (consumer->def.partitions > 0)
	{
		skip_shared(consumer, seq);
		return;
	}
	copy_take_for_reading(&copy, consumer->stream);
	reader_begin(&reader, &copy, NULL, seq - 1);
	if (!reader_next(&reader) || reader.current.seq != seq ||
		copy_used(&copy, consumer->row.acked_seq + 1, seq) != 1)
		report_not_next(consumer, seq);
	reader_end(&reader);
	plain_ack(consumer, seq);
}

/* Remove the marks of a line's losses, so that they are untold. */
static void
pass_marks(Work *work, Line *line)
{
	Entry *next;

	if (line_is_foreign(line, change_own_writer(work->board)))
		return;
	tend_expire_copies(work, line);
	for (Entry *entry = line_first(line); entry != NULL; entry = next)
	{
		next = entry_next(entry);
		if (entry->state.retry.verdict == VERDICT_LOST)
			tend_finish(work, entry, false);
	}
}

/*
 * Accept the loss that a shared consumer has met, and move past nothing else.
 */
int64
repair_skip_gap(Consumer *consumer)
{
	dlist_mutable_iter iter;
	int64 lost;
	Work work;

	work_begin(&work, consumer, WORK_WRITE);
	await_line(&work, 0);
	tend_expire_leases(&work);
	tend_chores(&work, PG_INT32_MAX);
	if (tend_find_loss(&work, false, true).count == 0 &&
		(!claim_find_ready(&work) ||
		 work.board->read_through + 1 < work.copy.state.hot.tail.seq))
	{
		intake_read(&work);
		tend_find_loss(&work, true, true);
	}
	work.chores_left = PG_INT32_MAX;
	dlist_foreach_modify(iter, &work.board->lines)
		pass_marks(&work, dlist_container(Line, in_board, iter.cur));
	lost = change_tellable(work.board);
	steps_add_untold(&work, -lost);
	work_end(&work);
	return lost;
}

/* What a redrive has made of the letters so far. */
typedef struct Redrive
{
	const char *key; /* NULL: any */
	int64 events;
	Range erased;
	Range unrecorded;
	Work work;
} Redrive;

/*
 * Hold a letter's event for a first attempt, and count it.  False if there is
 * no room.  After a seek back the consumer may have the event to do anyway, and
 * one event may have several letters.  It must not come twice.
 */
static bool
take_letter(Redrive *redrive, const StoredEvent *stored)
{
	Work *work = &redrive->work;
	Consumer *consumer = work->consumer;
	HeldRow row = hold_describe(consumer, stored);
	Line *line = await_line(work, row.order.line);
	Board *board = work->board;

	if ((line != NULL && line_find(board, line, row.seq) != NULL) ||
		row.seq > copy_last_seq(&work->copy) ||
		(row.seq > board->read_through &&
		 intake_fetch(work, &work->fetcher, row.seq) == FETCH_FOUND))
		return true;
	if (board->held_bytes > 0 &&
		hold_event_bytes(&stored->event) > change_hold_room(board))
	{
		ereport(
			NOTICE,
			(errmsg("the hold of consumer \"%s\" is full", consumer->def.name),
			 errhint(
				 "Call stream_ring.redrive again for the other letters, once its workers have caught up.")));
		return false;
	}
	hold_copy(consumer, &row, &stored->event);
	row.redriven = true;
	line = board_line(board, row.order.line);
	tend_store(work, entry_create(board, line, row.seq, row.order.tables), &row,
			   0);
	redrive->events++;
	return true;
}

/* Count a letter that is not given back. */
static void
pass_over(Range *letters, int64 seq)
{
	if (letters->count++ == 0)
		letters->first = seq;
	letters->last = seq;
}

/* Tell of the letters that were not given back, if there are any. */
static void
warn_passed_over(const Stream *stream, Range letters, const char *reason)
{
	if (letters.count > 0)
		ereport(
			WARNING,
			(errmsg("passed over %lld dead letters of stream \"%s\" that %s",
					(long long) letters.count, stream->name, reason),
			 errhint("Read their keys there, among events %lld to %lld.",
					 (long long) letters.first, (long long) letters.last)));
}

/* Give one letter back, if it is the consumer's.  False if it has to wait. */
static bool
redrive_letter(Consumer *consumer, const StoredEvent *letter, Redrive *redrive)
{
	LetterRow *sent;
	StoredEvent stored;

	if (letter->event.erased)
		pass_over(&redrive->erased, letter->seq);

	/* A reset makes the consumer forget earlier events, wherever they went. */
	if (!letter_read(consumer, &letter->event, &stored) ||
		stored.seq <= consumer->stream->settings.reset_through)
		return true;
	if ((sent = letter_find_record(consumer, letter, stored.seq,
								   redrive->key != NULL)) == NULL)
		pass_over(&redrive->unrecorded, letter->seq);
	else if (hold_event_bytes(&stored.event) > MAX_STREAM_BYTES)
		ereport(WARNING,
				(errmsg("dead letter %lld is too large to be given back",
						(long long) letter->seq),
				 errhint("It stays in the dead-letter stream.")));
	else if (!sent->returned && !take_letter(redrive, &stored))
		return false;
	else
		letter_use_record(consumer, sent, letter, stored.seq,
						  redrive->key != NULL);
	return true;
}

/*
 * Go through the letters that came since the last call for all keys.  Returns
 * whether that was all of them.
 */
static bool
redrive_letters(Consumer *consumer, Stream *letters, int64 max_events,
				Redrive *redrive)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring redrive", ALLOCSET_DEFAULT_SIZES);
	FilterKey key = {.text = redrive->key,
					 .bytes = redrive->key ? strlen(redrive->key) : 0};
	bool going = true;
	StateCopy copy;
	Reader reader;

	copy_take_for_reading(&copy, letters);
	reader_begin(&reader, &copy, GetActiveSnapshot(),
				 consumer->row.redriven_seq);
	reader.filter = filter_create(&key, redrive->key ? 1 : -1, NULL);
	while (going && reader_next(&reader))
	{
		MemoryContext old = MemoryContextSwitchTo(context);
		int64 bytes = 0;
		int count = 0;

		work_begin(&redrive->work, consumer, WORK_WRITE);
		do
		{
			going = redrive->events < max_events &&
					redrive_letter(consumer, &reader.current, redrive);
			if (going && redrive->key == NULL)
				consumer->row.redriven_seq = reader.current.seq;
			bytes += reader.current.event.payload_bytes;
		} while (going && ++count < LETTERS_AT_ONCE &&
				 bytes < BATCH_TARGET_BYTES * 16L && reader_next(&reader));
		work_end(&redrive->work);
		MemoryContextSwitchTo(old);
		MemoryContextReset(context);
	}
	reader_end(&reader);
	MemoryContextDelete(context);
	warn_passed_over(letters, redrive->erased, "have been erased");
	warn_passed_over(letters, redrive->unrecorded,
					 "the consumer did not send, or has had back already");
	return going;
}

/* Give the consumer its dead letters back, each once.  Returns how many. */
int64
repair_redrive(Consumer *consumer, int64 max_events, const char *key)
{
	ConsumerRow *row = &consumer->row;
	Progress progress;
	StateCopy copy;
	Stream letters;
	const char *name;
	Redrive redrive = {key};
	bool all;

	/* A letter must not be erased between being read and being held. */
	rows_keep_copies(&consumer->def);

	/* Whoever had the lock may have changed the row, or the dead_letter. */
	definition_lock(&consumer->def, LOCK_REPAIR, ExclusiveLock, true);
	definition_find(consumer->def.stream, consumer->def.name, &consumer->def);
	row_fetch(&consumer->tables, &consumer_table, row);
	if ((name = get_rel_name(consumer->def.dead_letter)) == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("consumer \"%s\" of stream \"%s\" has no dead letters",
						consumer->def.name, consumer->stream->name),
				 errhint("For parked events, use stream_ring.retry_now.")));

	copy_take_for_reading(&copy, consumer->stream);
	progress_measure(&copy, consumer, &progress);
	stream_open(&letters, name, STREAM_READ);
	all = redrive_letters(consumer, &letters, max_events, &redrive);
	stream_close(&letters);

	/*
	 * While this row is being written, publishers take the consumer to be at
	 * its acked_seq.  That must not be as far back as the start of the run.
	 */
	row->acked_seq = ledger_position(&progress.ledger);
	row->redriven_events += redrive.events;
	if (all && key == NULL)
		row->redriven_events = progress.buried_events;
	rows_store_consumer(consumer);
	return redrive.events;
}

/* Put every consumer at a position, as if it had just been created there. */
void
consumers_reset(Stream *stream, int64 position)
{
	ListCell *cell;

	foreach(cell, definition_list(stream->relid, NULL))
	{
		Consumer consumer = {stream, *(Definition *) lfirst(cell)};

		rows_delete(&consumer.tables, &consumer.def);
		consumer.row = (ConsumerRow){.head = rows_head(&consumer),
									 .created_at = GetCurrentTimestamp(),
									 .unread_since = DT_NOBEGIN};
		consumer_begin_run(&consumer, position);
		consumer_close(&consumer);
	}
}
