/*
 * repair.c
 *	  What someone on call does about single keys and events, and what a
 *	  stream does to all its consumers.
 *
 * The repairs work alongside a shared consumer's workers, and wait only for the
 * partitions that they change.  Those that change several take turns, as they
 * come to them in different orders.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/lease.h"
#include "consumer/letter.h"
#include "consumer/plain.h"
#include "consumer/progress.h"
#include "consumer/repair.h"
#include "miscadmin.h"
#include "stream/upkeep.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* One upkeep must not fill the lock table; the next goes on. */
#define MAX_UPKEEP_PARTITIONS 512

/* End an event's delay.  One that was parked gets one more attempt. */
static void
hasten(Retry *retry, TimestampTz now)
{
	retry->at = Min(retry->at, now);
	retry->letter_bytes = 0;
}

/* Hasten the first event of a key's line, or of all.  Returns how many. */
static int64
hasten_held(Consumer *consumer, PartitionRow *row, const Event *key)
{
	TimestampTz now = GetCurrentTimestamp();
	int64 keys = 0;

	if (key->key != NULL)
	{
		HeldRow *held =
			hold_first_of_line(consumer, row->part, hold_line(key, 0));

		if (held == NULL)
			return 0;
		hasten(&held->retry, now);
		hold_update(consumer, row, held);
		return 1;
	}
	for (HeldPlace place = HELD_NEXT; place <= HELD_PARKED; place++)
	{
		RowScan scan;
		HeldRow held;

		hold_scan_place(&scan, consumer, row->part, place);
		for (; row_scan_next(&scan, &held); keys++)
		{
			hasten(&held.retry, now);
			hold_update(consumer, row, &held);
		}
		row_scan_end(&scan);
	}
	return keys;
}

/* Let a key be claimed at once, or with NULL every key.  Returns how many. */
int64
repair_retry_now(Consumer *consumer, const char *key)
{
	Event event = {key, key ? strlen(key) : 0};
	int partitions = consumer->row.partitions;
	int64 keys = 0;

	if (key == NULL)
		definition_lock(&consumer->def, LOCK_REPAIR, ExclusiveLock, true);
	for (int part = 0; part < partitions; part++)
	{
		PartitionRow row;

		if (key != NULL && part != partition_of_event(&event, 0, partitions))
			continue;
		partition_fetch(consumer, part, &row);
		if (row.held.keys == 0 && row.retry_through <= row.acked_seq)
			continue;
		lease_lock_partition(consumer, part, &row);
		keys += hasten_held(consumer, &row, &event);
		keys += row.retry_through > row.acked_seq;
		hasten(&row.retry, GetCurrentTimestamp());
		partition_store(consumer, &row);
	}
	return keys;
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
			 "Name an event that is held, as in stream_ring.held_keys, or the next one of the consumer or of a partition.")));
}

/* Drop an event from the hold.  Returns false if it is not there. */
static bool
skip_held(Consumer *consumer, int64 seq)
{
	for (int part = 0; part < consumer->row.partitions; part++)
	{
		PartitionRow row;
		HeldRow *held;

		partition_fetch(consumer, part, &row);
		if (row.held.events == 0 || hold_find(consumer, part, seq) == NULL)
			continue;
		lease_lock_partition(consumer, part, &row);
		if ((held = hold_find(consumer, part, seq)) == NULL)
			return false;

		/* Left in the stream ahead of the partition, it could come back. */
		if (row.lease.id != 0 && held->diverted_by == row.lease.id &&
			seq > row.acked_seq)
			report_not_next(consumer, seq);
		if (row.lease.id != 0 && row.lease.line == held->line)
			lease_close(consumer, &row, 0);
		hold_remove(consumer, &row, list_make1(held));
		partition_store(consumer, &row);
		return true;
	}
	return false;
}

/* The partition of an event that the stream has; -1 if that is not shared. */
static int
partition_of_seq(Consumer *consumer, StateCopy *copy, int64 seq)
{
	Reader reader;
	int part = -1;

	reader_begin(&reader, copy, NULL, seq - 1);
	if (!reader_next(&reader) || reader.current.seq != seq)
		report_not_next(consumer, seq);
	if (consumer->row.partitions > 0)
		part = partition_of_event(&reader.current.event, seq,
								  consumer->row.partitions);
	reader_end(&reader);
	return part;
}

/*
 * Move a partition past its next event, and end its lease on that.  It must not
 * pass a barrier or a gap, which only a claim deals with.
 */
static void
skip_in_stream(Consumer *consumer, StateCopy *copy, int part, int64 seq)
{
	Search *search = palloc(sizeof(Search));
	PartitionRow row;
	Ledger ledger;
	bool is_next;

	lease_lock_partition(consumer, part, &row);
	definition_lock(&consumer->def, LOCK_SEARCH, ExclusiveLock, true);
	copy_refresh(copy);
	search_begin(search, consumer, copy, NULL);
	for (int other = 0; other < search->partitions; other++)
		if (other != part)
			search_pass_over(search, other);
	is_next = search_next(search) == part && search->reader.current.seq == seq;
	search_end(search);
	if (!is_next ||
		(search->gap.count > 0 &&
		 progress_count_loss(search, &ledger, copy, true).count > 0))
		report_not_next(consumer, seq);

	if (row.lease.id != 0 && row.lease.line == 0)
		lease_close(consumer, &row, row.acked_seq);
	if (seq == row.retry_seq)
		row.retry.at = 0;
	partition_pass_on_missed(&row);
	row.acked_seq = seq;
	row.passed_events++;
	partition_store(consumer, &row);
	definition_unlock(&consumer->def, LOCK_SEARCH, ExclusiveLock);
}

/* Acknowledge one event that is held, or is next in line, without doing it. */
void
repair_skip_event(Consumer *consumer, int64 seq)
{
	int64 acked_seq = consumer->row.acked_seq;
	StateCopy copy;
	int part;

	if (skip_held(consumer, seq))
		return;
	copy_take_for_reading(&copy, consumer->stream);
	part = partition_of_seq(consumer, &copy, seq);
	if (part >= 0)
		skip_in_stream(consumer, &copy, part, seq);
	else if (copy_used(&copy, acked_seq + 1, seq) == 1)
		plain_ack(consumer, seq);
	else
		report_not_next(consumer, seq);
}

/*
 * Has the partition yet to do the event anyway?  After a seek back it may have,
 * and one event may have several letters.  It must not be held twice.
 */
static bool
is_coming(Consumer *consumer, const PartitionRow *row, int64 seq)
{
	StateCopy copy;

	return hold_find(consumer, row->part, seq) != NULL ||
		   (seq > row->acked_seq &&
			lease_read_stream(consumer, &copy, row->part, (Range){seq, seq, 1},
							  (Datum) 0) != NIL);
}

/*
 * Hold a letter's event for a first attempt, and count it in *events.  False if
 * there is no room.
 */
static bool
take_letter(Consumer *consumer, const StoredEvent *stored, int64 *events)
{
	PartitionRow row;

	lease_lock_partition(consumer,
						 partition_of_event(&stored->event, stored->seq,
											consumer->row.partitions),
						 &row);
	if (is_coming(consumer, &row, stored->seq))
		return true;
	if (row.held.events > 0 &&
		!hold_has_room(consumer, &row, hold_event_bytes(&stored->event)))
	{
		ereport(
			NOTICE,
			(errmsg("the hold of consumer \"%s\" is full", consumer->def.name),
			 errhint(
				 "Call stream_ring.redrive again for the other letters, once its workers have caught up.")));
		return false;
	}
	hold_add(consumer, &row, stored,
			 (HeldRow){.retry.at = stored->published_at, .redriven = true});
	partition_store(consumer, &row);
	(*events)++;
	return true;
}

/* What a redrive has made of the letters so far. */
typedef struct Redrive
{
	int64 events;
	Range erased;
	Range unrecorded;
} Redrive;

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
	if ((sent = letter_find_record(consumer, letter, stored.seq)) == NULL)
		pass_over(&redrive->unrecorded, letter->seq);
	else if (hold_event_bytes(&stored.event) > MAX_STREAM_BYTES)
		ereport(WARNING,
				(errmsg("dead letter %lld is too large to be given back",
						(long long) letter->seq),
				 errhint("It stays in the dead-letter stream.")));
	else if (!take_letter(consumer, &stored, &redrive->events))
		return false;
	else if (sent->seq != 0)
		row_delete(&consumer->tables, &letter_table, &sent->head.tid);
	return true;
}

/*
 * Go through the letters that came since the last call.  Returns whether that
 * was all of them.
 */
static bool
redrive_letters(Consumer *consumer, Stream *letters, int64 max_events,
				int64 *events)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring redrive", ALLOCSET_DEFAULT_SIZES);
	Redrive redrive = {0};
	bool going = true;
	StateCopy copy;
	Reader reader;

	copy_take_for_reading(&copy, letters);
	reader_begin(&reader, &copy, GetActiveSnapshot(),
				 consumer->row.redriven_seq);
	while (going && reader_next(&reader))
	{
		MemoryContext old = MemoryContextSwitchTo(context);

		going = redrive.events < max_events &&
				redrive_letter(consumer, &reader.current, &redrive);
		if (going)
			consumer->row.redriven_seq = reader.current.seq;
		MemoryContextSwitchTo(old);
		MemoryContextReset(context);
	}
	reader_end(&reader);
	MemoryContextDelete(context);
	warn_passed_over(letters, redrive.erased, "have been erased");
	warn_passed_over(letters, redrive.unrecorded,
					 "the consumer did not send, or has had back already");
	*events = redrive.events;
	return going;
}

/* Give the consumer its dead letters back, each once.  Returns how many. */
int64
repair_redrive(Consumer *consumer, int64 max_events)
{
	ConsumerRow *row = &consumer->row;
	Progress progress;
	StateCopy copy;
	Stream letters;
	const char *name;
	int64 events = 0;
	bool all;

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
	all = redrive_letters(consumer, &letters, max_events, &events);
	stream_close(&letters);

	/* Publishers take a position that is being written for a seek back. */
	row->acked_seq = progress.floor_seq;
	row->redriven_events += events;
	if (all)
		row->redriven_events = progress.buried_events;
	rows_store_consumer(consumer);
	return events;
}

/*
 * Remove the held events of a consumer that have expired, where nobody is.
 * Each partition stays locked, and takes one of *locks_left.
 */
static void
expire_held(Consumer *consumer, TimestampTz now, int *locks_left)
{
	for (int part = 0; *locks_left > 0 && part < consumer->row.partitions;
		 part++)
	{
		PartitionRow row;
		Definition def;

		partition_fetch(consumer, part, &row);
		if (!hold_may_have_expired(consumer, &row, now) ||
			!definition_lock(&consumer->def, LOCK_USE, ShareLock, false) ||
			!definition_lock(&consumer->def, part, ExclusiveLock, false))
			continue;
		(*locks_left)--;

		/* An erase or a reset must wait for the commit, as for a worker's. */
		stream_keep_lock(consumer->def.stream, AccessShareLock);

		/* The consumer may have been moved or replaced before the lock. */
		if (definition_find(consumer->def.stream, consumer->def.name, &def) &&
			def.id == consumer->def.id &&
			row_fetch(&consumer->tables, &consumer_table, &consumer->row) &&
			row_fetch(&consumer->tables, &partition_table, &row))
		{
			hold_expire(consumer, &row, now);
			partition_store(consumer, &row);
		}
	}
}

/*
 * Keep the age bound in the holds of consumers whose workers are away.  Waits
 * for nobody.
 */
void
consumers_upkeep(Stream *stream)
{
	HeldRow pattern = {.head.stream = stream->relid};
	Tables tables = {0};
	int locks_left = MAX_UPKEEP_PARTITIONS;
	ListCell *cell;
	bool any;

	if (!consumer_may_write())
		return;
	any = row_first(&tables, (RowQuery){&held_table, NULL, &pattern, 1});
	tables_close(&tables);
	if (!any)
		return;
	foreach(cell, definition_list(stream->relid, NULL))
	{
		Consumer consumer;

		consumer_attach(&consumer, stream, lfirst(cell));
		expire_held(&consumer, GetCurrentTimestamp(), &locks_left);
		consumer_close(&consumer);
	}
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

/*
 * Erase what the held events of a key say, and the errors that may quote them.
 * Returns how many events that was.
 */
int64
consumers_erase_key(Stream *stream, const char *key, int bytes)
{
	Event event = {key, bytes};
	int64 events = 0;
	ListCell *cell;

	foreach(cell, definition_list(stream->relid, NULL))
	{
		Consumer consumer;
		PartitionRow row;

		consumer_attach(&consumer, stream, lfirst(cell));
		if (consumer.row.partitions > 0 && consumer.row.run != 0)
		{
			partition_fetch(
				&consumer,
				partition_of_event(&event, 0, consumer.row.partitions), &row);
			events += hold_erase_line(&consumer, &row, hold_line(&event, 0));
			letter_erase_records(&consumer, key, bytes);
			row.failed_error = row.retry.error = NULL;
			partition_store(&consumer, &row);
		}
		consumer_close(&consumer);
	}
	return events;
}

/* Does any consumer of the stream hold an event that the erasure applies to? */
bool
consumers_hold_match(Stream *stream, const Erasure *erasure)
{
	int64 line = hold_line(&(Event){erasure->key, erasure->key_bytes}, 0);
	HeldRow held = {.head.stream = stream->relid};
	Tables tables = {0};
	bool found = false;
	StoredEvent stored;
	RowScan scan;

	row_scan_begin(&scan, &tables, (RowQuery){&held_table, NULL, &held, 1});
	while (!found && row_scan_next(&scan, &held))
	{
		if (held.line != line)
			continue;
		hold_event(&held, &stored);
		found = erase_applies(erasure, &stored.event);
	}
	row_scan_end(&scan);
	tables_close(&tables);
	return found;
}

/*
 * May an erase leave the consumer's letters alone?  A reader that keeps them in
 * a stream of its own must not be able to make every erase fail.
 */
static bool
keeps_own_letters(const Stream *stream, const Definition *def)
{
	if (!OidIsValid(def->dead_letter) || def->bury_as_owner ||
		stream_permits(def->dead_letter, STREAM_EXCLUSIVE, GetUserId()))
		return false;
	ereport(
		WARNING,
		(errmsg(
			 "not erasing the dead letters of consumer \"%s\" of stream \"%s\"",
			 def->name, stream->name),
		 errdetail("They go to stream \"%s\", which another role owns.",
				   get_rel_name(def->dead_letter)),
		 errhint("Have that role erase the key there.")));
	return true;
}

/* The names of the dead-letter streams that an erase must cover. */
List *
consumers_dead_letter_streams(Stream *stream)
{
	List *relids = NIL;
	List *names = NIL;
	ListCell *cell;

	foreach(cell, definition_list(stream->relid, NULL))
		if (!keeps_own_letters(stream, lfirst(cell)))
			relids = list_append_unique_oid(
				relids, ((Definition *) lfirst(cell))->dead_letter);
	foreach(cell, relids)
		if (relid_is_stream(lfirst_oid(cell)))
			names = lappend(names, get_rel_name(lfirst_oid(cell)));
	return names;
}
