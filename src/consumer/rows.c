/*
 * rows.c
 *	  The rows that say how far a consumer has come.
 *
 * Storing a position also tells those who depend on it: publishers, through the
 * ack horizon, and other workers, through the hints.
 */
#include "postgres.h"

#include <math.h>

#include "consumer/rows.h"
#include "miscadmin.h"
#include "stream/ack_horizon.h"
#include "utils/timestamp.h"

/* drain_rate is an exponential average with this time constant. */
#define DRAIN_SECONDS 10.0

/* A consumer's gaps are merged once they take more rows than this. */
#define MAX_GAP_ROWS (2 * MAX_LOSSES)

#define NAMED(name, kind, field) \
	{ \
		name, COLUMN_##kind, offsetof(ROW, field) \
	}
#define COLUMN(kind, field) NAMED(#field, kind, field)
#define HEAD_COLUMNS \
	NAMED("stream", OID, head.stream), NAMED("consumer", STRING, head.consumer)
#define PACE_COLUMNS \
	NAMED("last_ack_at", TIME, pace.last_ack_at), \
		NAMED("drain_rate", RATE, pace.drain_rate)
#define RETRY_COLUMNS \
	NAMED("attempts", INT, retry.attempts), NAMED("retry_at", TIME, retry.at), \
		NAMED("letter_bytes", COUNT, retry.letter_bytes), \
		NAMED("error", STRING, retry.error)
#define TABLE_OF(row, columns) sizeof(row), columns, lengthof(columns)

#define ROW ConsumerRow
static const Column consumer_columns[] = {HEAD_COLUMNS,
										  COLUMN(WORD, run),
										  COLUMN(INT, partitions),
										  COLUMN(COUNT, acked_seq),
										  COLUMN(COUNT, lost_events),
										  COLUMN(COUNT, counted_through),
										  COLUMN(TIME, created_at),
										  COLUMN(SINCE, unread_since),
										  PACE_COLUMNS,
										  COLUMN(COUNT, buried_events),
										  COLUMN(COUNT, redriven_events),
										  COLUMN(COUNT, redriven_seq),
										  COLUMN(VALUE, earlier_layouts)};
#undef ROW

#define ROW PartitionRow
static const Column partition_columns[] = {
	HEAD_COLUMNS,
	COLUMN(INT, part),
	COLUMN(COUNT, acked_seq),
	COLUMN(COUNT, floor_seq),
	COLUMN(COUNT, passed_events),
	PACE_COLUMNS,
	NAMED("lease", COUNT, lease.id),
	NAMED("lease_attempt", INT, lease.attempt),
	NAMED("leased_by", INT, lease.pid),
	NAMED("leased_at", TIME, lease.since),
	NAMED("leased_until", TIME, lease.until),
	NAMED("lease_through", COUNT, lease.through),
	NAMED("lease_events", COUNT, lease.events),
	NAMED("lease_line", WORD, lease.line),
	NAMED("lease_barrier", BOOL, lease.barrier),
	NAMED("lease_seqs", VALUE, lease.seqs),
	COLUMN(COUNT, barrier_leases),
	COLUMN(COUNT, buried_events),
	COLUMN(COUNT, counted_seq),
	COLUMN(COUNT, counted_events),
	COLUMN(COUNT, lost_events),
	COLUMN(COUNT, lost_through),
	COLUMN(COUNT, unreported_events),
	COLUMN(COUNT, unreported_after),
	COLUMN(COUNT, retry_seq),
	COLUMN(COUNT, retry_through),
	RETRY_COLUMNS,
	COLUMN(COUNT, waiting_seq),
	COLUMN(COUNT, waiting_bytes),
	COLUMN(TIME, failed_at),
	COLUMN(INT, failed_attempts),
	COLUMN(STRING, failed_error),
	NAMED("held_events", COUNT, held.events),
	NAMED("held_bytes", COUNT, held.bytes),
	NAMED("held_keys", COUNT, held.keys),
	NAMED("parked_keys", COUNT, held.parked_keys),
	NAMED("parked_attempts", INT, held.parked_attempts),
	NAMED("held_due_at", TIME, held.due_at),
	NAMED("held_since", TIME, held.since),
	NAMED("held_first_seq", COUNT, held.first_seq),
	COLUMN(COUNT, missed),
	COLUMN(TIME, stored_at)};
#undef ROW

#define ROW GapRow
static const Column gap_columns[] = {
	HEAD_COLUMNS,
	NAMED("first_seq", COUNT, loss.range.first),
	NAMED("last_seq", COUNT, loss.range.last),
	NAMED("events", COUNT, loss.range.count),
	NAMED("reason", COUNT, loss.reason),
	NAMED("first_published_at", SINCE, loss.first_time),
	NAMED("last_published_at", SINCE, loss.last_time),
	NAMED("detected_at", SINCE, loss.detected_at)};
#undef ROW

#define ROW HeldRow
static const Column held_columns[] = {HEAD_COLUMNS,
									  COLUMN(INT, part),
									  COLUMN(WORD, shelf),
									  COLUMN(WORD, line),
									  COLUMN(COUNT, seq),
									  COLUMN(INT, place),
									  RETRY_COLUMNS,
									  COLUMN(COUNT, diverted_by),
									  COLUMN(BOOL, redriven),
									  COLUMN(COUNT, bytes),
									  COLUMN(TIME, published_at),
									  COLUMN(COUNT, txn),
									  COLUMN(BOOL, last_in_txn),
									  COLUMN(STRING, key),
									  COLUMN(VALUE, headers),
									  NAMED("text_payload", VALUE, text),
									  NAMED("bytea_payload", VALUE, binary),
									  COLUMN(COUNT, missed)};
#undef ROW

#define ROW LetterRow
static const Column letter_columns[] = {
	HEAD_COLUMNS,		   COLUMN(COUNT, number),  COLUMN(COUNT, seq),
	COLUMN(TIME, sent_at), COLUMN(WORD, key_hash), COLUMN(VALUE, digest)};
#undef ROW

/* The condition of the index _held_by_retry. */
static bool
is_first_of_line(const void *row)
{
	return ((const HeldRow *) row)->place != HELD_BEHIND;
}

const Table consumer_table = {0, "_consumer", "_consumer_index", 2,
							  TABLE_OF(ConsumerRow, consumer_columns)};
const Table partition_table = {1, "_partition", "_partition_index", 3,
							   TABLE_OF(PartitionRow, partition_columns)};
const Table gap_table = {2, "_gap", "_gap_index", 0,
						 TABLE_OF(GapRow, gap_columns)};
const Table held_table = {3,
						  "_held",
						  "_held_by_key",
						  0,
						  TABLE_OF(HeldRow, held_columns),
						  is_first_of_line};
const Table letter_table = {4, "_letter", "_letter_by_seq", 0,
							TABLE_OF(LetterRow, letter_columns)};
const Table *const all_tables[] = {&consumer_table, &partition_table,
								   &gap_table, &held_table, &letter_table};

/* The start of a row of the consumer's that is not stored yet. */
RowHead
rows_head(const Consumer *consumer)
{
	return (RowHead){.stream = consumer->def.stream,
					 .consumer = consumer->def.name};
}

/* The key of the consumer's hints. */
HintKey
rows_hint_key(const Consumer *consumer)
{
	return (HintKey){MyDatabaseId, consumer->def.stream, consumer->row.run};
}

/* Store consumer->row. */
void
rows_store_consumer(Consumer *consumer)
{
	ConsumerRow *row = &consumer->row;
	ConsumerRow old = {.head = rows_head(consumer),
					   .acked_seq = row->acked_seq};
	bool new_run;

	Assert(definition_is_locked(&consumer->def, LOCK_USE, ExclusiveLock) ||
		   definition_is_locked(&consumer->def, LOCK_REPAIR, ExclusiveLock) ||
		   definition_is_locked(&consumer->def, LOCK_START, ExclusiveLock));
	if (ItemPointerIsValid(&row->head.tid))
		row_fetch(&consumer->tables, &consumer_table, &old);
	new_run = old.run != row->run;
	ack_horizon_moving(consumer->stream, Min(old.acked_seq, row->acked_seq),
					   new_run || row->partitions > 0);
	row_write(&consumer->tables, &consumer_table, row);
	if (new_run)
		ack_horizon_lower(consumer->stream);
}

/* Delete all that a consumer has besides its definition. */
void
rows_delete(Tables *tables, const Definition *def)
{
	ConsumerRow old = {.head = {.stream = def->stream, .consumer = def->name}};

	/* A rollback brings the position back, so its events must stay. */
	if (row_fetch(tables, &consumer_table, &old))
		ack_horizon_removing(def->stream, Max(0, old.acked_seq));
	for (int i = 0; i < TABLE_COUNT; i++)
		row_delete_all(tables, all_tables[i], def->stream, def->name);
}

/* A partition as it is at the start of a run. */
void
partition_blank(const Consumer *consumer, int part, PartitionRow *row)
{
	*row = (PartitionRow){.head = rows_head(consumer),
						  .part = part,
						  .acked_seq = consumer->row.acked_seq,
						  .counted_seq = consumer->row.acked_seq};
}

/* A partition as it is now.  One that has no row is blank. */
void
partition_fetch(Consumer *consumer, int part, PartitionRow *row)
{
	partition_blank(consumer, part, row);
	if (consumer->row.run != 0)
		row_fetch(&consumer->tables, &partition_table, row);
}

/* When a claim must look at the partition, whether or not it has new events. */
Attention
partition_attention(const PartitionRow *row)
{
	Attention attention = NO_ATTENTION;

	attention.stored_at = row->stored_at;
	if (row->lease.id != 0)
		attention.due_at = row->lease.until;
	else if (row->held.events > 0)
	{
		attention.held_since = row->held.since;
		attention.held_first_seq = row->held.first_seq;
		if (row->held.due_at != 0)
			attention.due_at = row->held.due_at;
		if (row->held.parked_keys > 0)
			attention.parked_attempts = row->held.parked_attempts;
	}
	if (row->unreported_events > 0 || row->retry_seq > row->acked_seq ||
		(row->missed > 0 && row->lease.id == 0))
		attention.due_at = DT_NOBEGIN;
	return attention;
}

/* Store a partition whose lock the caller holds. */
void
partition_store(Consumer *consumer, PartitionRow *row)
{
	PartitionRow old;

	Assert(definition_is_locked(&consumer->def, LOCK_USE, ShareLock));
	Assert(definition_is_locked(&consumer->def, row->part, ExclusiveLock) ||
		   definition_is_locked(&consumer->def, LOCK_USE, ExclusiveLock));
	if (consumer->row.partitions == 0)
	{
		row_write(&consumer->tables, &partition_table, row);
		return;
	}

	row->stored_at = Max(row->stored_at, GetCurrentTimestamp());

	/* A move over others' events alone frees nothing that a rollback needs. */
	partition_fetch(consumer, row->part, &old);
	ack_horizon_moving(consumer->stream,
					   old.passed_events == row->passed_events
						   ? PG_INT64_MAX
						   : Max(old.acked_seq, row->floor_seq),
					   true);
	row_write(&consumer->tables, &partition_table, row);
	hints_row_written(rows_hint_key(consumer), row->part,
					  partition_attention(row));
}

/*
 * Record a loss in a partition that is about to be stored, for a claim to tell.
 */
void
partition_lose(Consumer *consumer, PartitionRow *row, const LossList *losses)
{
	for (int i = 0; i < losses->length; i++)
	{
		const Range *range = &losses->losses[i].range;

		if (row->unreported_events == 0 ||
			range->first <= row->unreported_after)
			row->unreported_after = range->first - 1;
		row->unreported_events += range->count;
		row->lost_events += range->count;
		row->lost_through = Max(row->lost_through, range->last);
	}
	gaps_add(consumer, losses);
}

/* The event that had the partition's missed will not come, so another must. */
void
partition_pass_on_missed(PartitionRow *row)
{
	row->unreported_events += row->missed;
	row->missed = 0;
}

/* Append a loss to a list, with the reasons and times that the stream knows. */
void
gaps_explain(const Consumer *consumer, const StateCopy *copy, Range lost,
			 LossList *losses)
{
	LossList known = {0};

	if (lost.count > 0)
		state_losses(&copy->state, lost.first, lost.last, lost.count, &known);
	for (int i = 0; i < known.length; i++)
	{
		Loss *loss = &known.losses[i];

		loss->first_time = Min(
			Max(loss->first_time, consumer->row.unread_since), loss->last_time);
		loss_add(losses, loss);
	}
}

/* Merge the consumer's gaps into a list.  Returns how many rows they take. */
static int
read_gaps(Consumer *consumer, LossList *gaps, bool and_delete)
{
	GapRow row = {rows_head(consumer)};
	RowScan scan;
	int rows = 0;

	gaps->length = 0;
	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&gap_table, NULL, &row, 2});
	for (; row_scan_next(&scan, &row); rows++)
	{
		loss_add(gaps, &row.loss);
		if (and_delete)
			row_delete(&consumer->tables, &gap_table, &row.head.tid);
	}
	row_scan_end(&scan);
	return rows;
}

/* The losses that have been recorded, oldest first. */
void
gaps_load(Consumer *consumer, LossList *gaps)
{
	read_gaps(consumer, gaps, false);
}

/* Insert a row for each loss. */
static void
write_gaps(Consumer *consumer, const LossList *losses)
{
	for (int i = 0; i < losses->length; i++)
		row_write(&consumer->tables, &gap_table,
				  &(GapRow){rows_head(consumer), losses->losses[i]});
}

/*
 * Record losses.  Workers only insert, so that none waits for another's commit.
 * Whoever finds too many rows merges them, unless someone else is doing so.
 */
void
gaps_add(Consumer *consumer, const LossList *losses)
{
	LossList all;

	Assert(definition_is_locked(&consumer->def, LOCK_USE, ShareLock));
	write_gaps(consumer, losses);
	if (losses->length > 0 && read_gaps(consumer, &all, false) > MAX_GAP_ROWS &&
		definition_lock(&consumer->def, LOCK_GAPS, ExclusiveLock, false))
	{
		read_gaps(consumer, &all, true);
		write_gaps(consumer, &all);
	}
}

/* What is left at one time of a drain rate measured at another. */
double
pace_decay(TimestampTz from, TimestampTz to)
{
	return exp(-Min(100.0, (double) Max(0, to - from) / USECS_PER_SEC /
							   DRAIN_SECONDS));
}

/* Count events as acknowledged now. */
void
pace_note(Pace *pace, int64 events, TimestampTz now)
{
	pace->drain_rate = pace->drain_rate * pace_decay(pace->last_ack_at, now) +
					   (double) events / DRAIN_SECONDS;
	pace->last_ack_at = now;
}

/* Has the event failed alone, at its last attempt? */
bool
retry_is_exhausted(const Consumer *consumer, const Retry *retry)
{
	return retry->letter_bytes > 0 &&
		   retry->attempts >= consumer->def.max_attempts;
}
