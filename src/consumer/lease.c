/*
 * lease.c
 *	  How a lease ends: acknowledged, failed, expired or handed back.
 *
 * A lease is a random number with its partition in the low bits, kept in the
 * partition's row with the numbers of its events.  Those are all from the
 * stream, or all from one line of the hold.  It stays good, even past its time,
 * until another claim ends it.
 *
 * Events that fail move to the hold.  If they do not fit, or are a barrier,
 * they keep their place in the stream, and the partition waits with them.
 */
#include "postgres.h"

#include <math.h>

#include "common/hashfn.h"
#include "consumer/hold.h"
#include "consumer/lease.h"
#include "consumer/letter.h"
#include "consumer/search.h"
#include "format/clock.h"
#include "mb/pg_wchar.h"
#include "stream/upkeep.h"
#include "util/seq_set.h"
#include "utils/timestamp.h"

#define MAX_ERROR_BYTES 1000

/* A delay is drawn from within this part of its nominal length, either way. */
#define JITTER 0.25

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

/* A copy of a reader's event, in one allocation. */
StoredEvent *
lease_copy_event(const StoredEvent *stored)
{
	const Event *event = &stored->event;
	StoredEvent *copy = palloc(sizeof(StoredEvent) + event->key_bytes +
							   event->headers_bytes + event->payload_bytes);
	char *space = (char *) (copy + 1);

	*copy = *stored;
	copy->event.headers =
		copy_bytes(&space, event->headers, event->headers_bytes);
	copy->event.key = copy_bytes(&space, event->key, event->key_bytes);
	copy->event.payload =
		copy_bytes(&space, event->payload, event->payload_bytes);
	return copy;
}

/*
 * A list of StoredEvent: the first range.count of a partition's events in a
 * range that the stream still has, and that are in a seq_set if one is given.
 * Takes the copy.
 */
List *
lease_read_stream(Consumer *consumer, StateCopy *copy, int part, Range range,
				  Datum only)
{
	SeqSetCursor members = seq_set_open(only);
	int64 after[MAX_PARTITIONS];
	List *events = NIL;
	Layouts layouts;
	Reader reader;

	for (int other = 0; other < consumer->row.partitions; other++)
		after[other] = other == part ? 0 : UNWANTED;
	layouts_read(consumer->row.earlier_layouts, &layouts);
	copy_take_for_reading(copy, consumer->stream);
	reader_begin(&reader, copy, NULL, range.first - 1);
	reader_want(&reader, consumer->row.partitions, after);
	while (list_length(events) < range.count &&
		   layouts_next_event(&layouts, &reader, range.last, false))
		if (reader.part == part &&
			(only == (Datum) 0 || seq_set_reach(&members, reader.current.seq)))
			events = lappend(events, lease_copy_event(&reader.current));
	reader_end(&reader);
	return events;
}

/*
 * A lease that release 1.0.0 gave has no list of its events.  They are all that
 * the partition has in its range; those that are gone came first.
 */
static void
list_old_lease(Consumer *consumer, PartitionRow *row)
{
	Range range = {row->acked_seq + 1, row->lease.through, row->lease.events};
	StateCopy copy;
	List *events =
		lease_read_stream(consumer, &copy, row->part, range, (Datum) 0);
	int64 end =
		events ? ((StoredEvent *) linitial(events))->seq : range.last + 1;
	SeqSetBuilder seqs;
	ListCell *cell;

	seq_set_begin(&seqs);
	for (int64 seq = Max(range.first, end - range.count + list_length(events));
		 seq < end; seq++)
		seq_set_add(&seqs, seq);
	foreach(cell, events)
		seq_set_add(&seqs, ((StoredEvent *) lfirst(cell))->seq);
	row->lease.seqs = seq_set_finish(&seqs);
}

/* How many of the numbers first to last are under the lease. */
static int64
leased_between(Consumer *consumer, PartitionRow *row, int64 first, int64 last)
{
	if (row->lease.seqs == (Datum) 0)
		list_old_lease(consumer, row);
	return seq_set_count(row->lease.seqs, first, last);
}

/* A list of the HeldRows from first to last of a lease on the hold. */
static List *
leased_rows(Consumer *consumer, const PartitionRow *row, int64 first,
			int64 last)
{
	SeqSetCursor members = seq_set_open(row->lease.seqs);
	List *rows = NIL;
	RowScan scan;
	HeldRow held;

	hold_scan_line(&scan, consumer, row->part, row->lease.line);
	while (row_scan_next(&scan, &held) && held.seq <= last)
		if (held.seq >= first && seq_set_reach(&members, held.seq))
			rows = lappend(rows, row_copy(&held_table, &held));
	row_scan_end(&scan);
	return rows;
}

/* End the lease.  Its events up to through are dealt with; the rest return. */
void
lease_close(Consumer *consumer, PartitionRow *row, int64 through)
{
	if (row->lease.line != 0)
	{
		List *done = leased_rows(consumer, row, 0, through);

		if (done != NIL)
			((HeldRow *) linitial(done))->missed = 0;
		hold_remove(consumer, row, done);
	}
	else if (through >= row->lease.through)
	{
		row->missed = 0;
		row->passed_events += row->lease.events;
		row->acked_seq = row->lease.through;
	}
	else
	{
		int64 done = leased_between(consumer, row, 0, through);

		if (done > 0)
			row->missed = 0;
		row->passed_events += done - hold_take_back(consumer, row, through);
		row->acked_seq = Max(row->acked_seq, through);
	}
	row->lease.id = 0;
	row->lease.seqs = (Datum) 0;
}

/*
 * If the clock has been set back since the partition was last written, its
 * lease and its retries would last until the clock had caught up.  So set them
 * back as far.  Each then has as long to run as it had at that write.
 */
void
lease_follow_clock(Consumer *consumer, PartitionRow *row)
{
	TimestampTz now = GetCurrentTimestamp();
	int64 step = row->stored_at - now;

	if (!clock_is_behind(now, row->stored_at))
		return;
	row->stored_at = now;
	row->lease.until -= step;
	row->retry.at -= step;
	row->lease.since = Min(row->lease.since, now);
	row->failed_at = Min(row->failed_at, now);
	row->pace.last_ack_at = Min(row->pace.last_ack_at, now);
	hold_shift_retries(consumer, row, step);
}

/* Wait for a partition, and read it. */
void
lease_lock_partition(Consumer *consumer, int part, PartitionRow *row)
{
	definition_lock(&consumer->def, part, ExclusiveLock, true);
	partition_fetch(consumer, part, row);
	consumer_check_snapshot(consumer, &row->head);
	lease_follow_clock(consumer, row);
}

/* Lock and read the partition that a lease is on. */
static void
fetch_leased(Consumer *consumer, int64 lease, PartitionRow *row)
{
	lease_lock_partition(consumer, (int) ((uint64) lease % MAX_PARTITIONS),
						 row);
	if (lease <= 0 || row->lease.id != lease)
		ereport(
			ERROR,
			(errcode(ERRCODE_LEASE_LOST),
			 errmsg("lease %lld of consumer \"%s\" of stream \"%s\" is lost",
					(long long) lease, consumer->def.name,
					consumer->stream->name),
			 errdetail(
				 "It has ended already, or expired and was taken over, or was ended by seek, skip_event or a change of partitions."),
			 errhint(
				 "Roll back and claim again. If work takes longer than lease_seconds, use stream_ring.extend_lease.")));
}

/* Raise SR002 for an event that a worker has named. */
static void
report_not_leased(const Consumer *consumer, const PartitionRow *row, int64 seq)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_UNKNOWN_POSITION),
		 errmsg("event %lld of stream \"%s\" is not under lease %lld",
				(long long) seq, consumer->stream->name,
				(long long) row->lease.id),
		 errdetail("The lease ends at event %lld.",
				   (long long) row->lease.through),
		 errhint("Give the seq of a claimed event, or none for them all.")));
}

/* The delay after the lease's attempt.  It is the same whoever asks. */
static int64
backoff_usecs(const Consumer *consumer, const PartitionRow *row)
{
	double seconds = Min(
		ldexp(consumer->def.backoff_seconds, Min(row->lease.attempt - 1, 100)),
		consumer->def.max_backoff_seconds);
	double chance = murmurhash32((uint32) (row->lease.id / MAX_PARTITIONS)) /
					(double) PG_UINT32_MAX;

	return (int64) (seconds * (1 + JITTER * (2 * chance - 1)) * USECS_PER_SEC);
}

/* When an expired lease's events are to be dealt with again. */
TimestampTz
lease_retry_after_expiry(const Consumer *consumer, const PartitionRow *row)
{
	if (row->lease.events == 1 &&
		row->lease.attempt >= consumer->def.max_attempts)
		return row->lease.until;
	return row->lease.until + backoff_usecs(consumer, row);
}

/* Send an event to the dead letters, if it is out of attempts and they can. */
static bool
bury(Consumer *consumer, PartitionRow *row, const StoredEvent *stored,
	 Retry *retry)
{
	if (!retry_is_exhausted(consumer, retry) ||
		!letter_send(consumer, stored, retry))
		return false;
	row->buried_events++;
	return true;
}

/* Fail a lease on the hold; its events before the range are done. */
static void
fail_held(Consumer *consumer, PartitionRow *row, Range failed, Retry retry)
{
	List *rows = leased_rows(consumer, row, failed.first, failed.last);
	int64 through = failed.first - 1;
	StoredEvent stored;
	ListCell *cell;

	if (rows != NIL && retry_is_exhausted(consumer, &retry))
	{
		hold_event(linitial(rows), &stored);
		if (bury(consumer, row, &stored, &retry))
		{
			row->unreported_events += ((HeldRow *) linitial(rows))->missed;
			through = failed.last;
		}
	}

	/* The first of them may come forward, and is then another version. */
	lease_close(consumer, row, through);
	if (through == failed.last)
		return;
	foreach(cell, rows)
	{
		HeldRow *held = lfirst(cell);

		if (foreach_current_index(cell) == 0)
			held = hold_find(consumer, row->part, held->seq);
		held->retry = retry;
		hold_update(consumer, row, held);
	}
}

/*
 * The room that a list of StoredEvent needs in the hold.  No hold fits a
 * barrier.
 */
int64
lease_hold_bytes(List *events)
{
	int64 bytes = 0;
	ListCell *cell;

	foreach(cell, events)
	{
		const Event *event = &((StoredEvent *) lfirst(cell))->event;

		if (event_is_barrier(event))
			return MAX_STREAM_BYTES + 1;
		bytes += hold_event_bytes(event);
	}
	return Min(bytes, MAX_STREAM_BYTES + 1);
}

/* Fail a lease on the stream; its events before the range are done. */
static void
fail_fresh(Consumer *consumer, PartitionRow *row, Range failed, Retry retry)
{
	StateCopy copy;
	List *events =
		lease_read_stream(consumer, &copy, row->part, failed, row->lease.seqs);
	Range evicted = {failed.first,
					 Min(failed.last, copy.state.hot.tail.seq - 1),
					 failed.count - list_length(events)};
	LossList losses = {0};
	int64 missed = 0;
	ListCell *cell;

	if (events != NIL && bury(consumer, row, linitial(events), &retry))
		events = NIL;
	row->waiting_bytes = lease_hold_bytes(events);
	if (events != NIL && !hold_has_room(consumer, row, row->waiting_bytes))
	{
		lease_close(consumer, row, failed.first - 1);
		row->retry = retry;
		row->retry_seq = ((StoredEvent *) linitial(events))->seq;
		row->retry_through =
			Max(row->retry_through, ((StoredEvent *) llast(events))->seq);
		return;
	}

	/* If the first event has failed, its missed goes with it or to another. */
	if (leased_between(consumer, row, 0, failed.first - 1) == 0)
		missed = row->missed;
	lease_close(consumer, row, failed.last);
	foreach(cell, events)
	{
		hold_add(consumer, row, lfirst(cell),
				 (HeldRow){.retry = retry, .missed = missed});
		missed = 0;
	}
	row->unreported_events += missed;
	gaps_explain(consumer, &copy, evicted, &losses);
	partition_lose(consumer, row, &losses);
}

/* As much of an error as is kept.  NULL stays NULL. */
const char *
lease_clip_error(const char *error)
{
	if (error == NULL)
		return NULL;
	return pnstrdup(error,
					pg_mbcliplen(error, (int) strlen(error), MAX_ERROR_BYTES));
}

/* Fail the lease's event seq, or with NULL all of them. */
static void
fail(Consumer *consumer, PartitionRow *row, const int64 *seq,
	 TimestampTz retry_at, const char *error)
{
	Range failed = {row->lease.line != 0 ? 1 : row->acked_seq + 1,
					row->lease.through};
	Retry retry = {row->lease.attempt, retry_at};

	if (seq != NULL)
		failed.first = failed.last = *seq;
	failed.count = leased_between(consumer, row, failed.first, failed.last);
	if (seq != NULL && failed.count == 0)
		report_not_leased(consumer, row, *seq);

	retry.letter_bytes = failed.count == 1;
	retry.error = lease_clip_error(error);
	row->failed_at = GetCurrentTimestamp();
	row->failed_attempts = retry.attempts;
	row->failed_error = retry.error;
	if (row->lease.line != 0)
		fail_held(consumer, row, failed, retry);
	else
		fail_fresh(consumer, row, failed, retry);
}

/* The partition's lease has run out, and counts as a failure. */
void
lease_expire(Consumer *consumer, PartitionRow *row)
{
	fail(consumer, row, NULL, row->lease.until + backoff_usecs(consumer, row),
		 "lease expired");
}

/* End a lease as failed.  With seq, the events before that one are done. */
void
lease_fail(Consumer *consumer, int64 lease, const int64 *seq, int64 retry_usecs,
		   const char *error)
{
	TimestampTz now = GetCurrentTimestamp();
	PartitionRow row;
	int64 done = 0;

	fetch_leased(consumer, lease, &row);
	if (retry_usecs == LEASE_BACK_OFF)
		retry_usecs = backoff_usecs(consumer, &row);
	if (seq != NULL && *seq > 0)
		done = leased_between(consumer, &row, 0, *seq - 1);
	if (done > 0)
		pace_note(&row.pace, done, now);
	fail(consumer, &row, seq, now + retry_usecs, error);
	partition_store(consumer, &row);
}

/* With seq NULL, acknowledge all of the lease's events.  None is a failure. */
void
lease_ack(Consumer *consumer, int64 lease, const int64 *seq)
{
	TimestampTz now = GetCurrentTimestamp();
	PartitionRow row;
	int64 through;
	int64 done;

	fetch_leased(consumer, lease, &row);
	if (seq != NULL && *seq > row.lease.through)
		report_not_leased(consumer, &row, *seq);
	done = row.lease.events;
	through = row.lease.through;
	if (seq != NULL && *seq < through)
	{
		done = leased_between(consumer, &row, 0, Max(0, *seq));
		through = done < row.lease.events ? *seq : through;
	}

	if (done == 0)
		fail(consumer, &row, NULL, now + backoff_usecs(consumer, &row), NULL);
	else
	{
		pace_note(&row.pace, done, now);
		lease_close(consumer, &row, through);
	}
	partition_store(consumer, &row);
}

/* End a lease as if it had never been taken. */
void
lease_release(Consumer *consumer, int64 lease)
{
	PartitionRow row;

	fetch_leased(consumer, lease, &row);
	lease_close(consumer, &row, row.lease.line != 0 ? 0 : row.acked_seq);
	partition_store(consumer, &row);
}

/* Make a lease last that long from now. */
void
lease_extend(Consumer *consumer, int64 lease, int64 usecs)
{
	PartitionRow row;

	fetch_leased(consumer, lease, &row);
	row.lease.until = GetCurrentTimestamp() + usecs;
	partition_store(consumer, &row);
}
