/*
 * rows.c
 *	  The rows that say how far a consumer has come.
 *
 * Storing a position also tells the publishers, through the ack horizon.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "consumer/rows.h"
#include "format/clock.h"
#include "mb/pg_wchar.h"
#include "stream/ack_horizon.h"
#include "utils/array.h"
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
#define TABLE_OF(row, columns) sizeof(row), columns, lengthof(columns)

#define ROW ConsumerRow
static const Column consumer_columns[] = {
	HEAD_COLUMNS,
	COLUMN(WORD, run),
	COLUMN(COUNT, acked_seq),
	COLUMN(COUNT, lost_events),
	COLUMN(COUNT, counted_through),
	COLUMN(TIME, created_at),
	COLUMN(SINCE, unread_since),
	NAMED("last_ack_at", TIME, pace.last_ack_at),
	NAMED("drain_rate", RATE, pace.drain_rate),
	COLUMN(COUNT, buried_events),
	COLUMN(COUNT, redriven_events),
	COLUMN(COUNT, redriven_seq)};
#undef ROW

#define ROW StepRow
static const Column step_columns[] = {
	HEAD_COLUMNS,
	COLUMN(INT, slot),
	COLUMN(WORD, run),
	COLUMN(COUNT, number),
	COLUMN(INT, kind),
	COLUMN(BOOL, folded),
	COLUMN(TIME, at),
	COLUMN(INT, pid),
	COLUMN(COUNT, lease),
	COLUMN(TIME, until),
	COLUMN(COUNT, missed),
	NAMED("lost_events", COUNT, tally.lost_events),
	NAMED("buried_events", COUNT, tally.buried_events),
	NAMED("untold_events", SIGNED, tally.untold_events),
	NAMED("last_ack_at", TIME, tally.pace.last_ack_at),
	NAMED("drain_rate", RATE, tally.pace.drain_rate),
	NAMED("failed_at", TIME, tally.failed_at),
	NAMED("error", STRING, tally.error),
	COLUMN(STRING, worker),
	COLUMN(VALUE, seqs),
	COLUMN(VALUE, lines),
	COLUMN(VALUE, tables),
	COLUMN(VALUE, passed)};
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
									  NAMED("line", WORD, order.line),
									  COLUMN(COUNT, seq),
									  NAMED("tables", WORD, order.tables),
									  NAMED("verdict", INT, retry.verdict),
									  NAMED("attempts", INT, retry.attempts),
									  NAMED("retry_at", TIME, retry.at),
									  COLUMN(TIME, stored_at),
									  COLUMN(COUNT, missed),
									  COLUMN(COUNT, bytes),
									  COLUMN(TIME, published_at),
									  COLUMN(COUNT, txn),
									  COLUMN(BOOL, last_in_txn),
									  COLUMN(BOOL, redriven),
									  COLUMN(BOOL, trimmed),
									  COLUMN(BOOL, copied),
									  COLUMN(STRING, error),
									  COLUMN(STRING, key),
									  COLUMN(VALUE, headers),
									  NAMED("text_payload", VALUE, text),
									  NAMED("bytea_payload", VALUE, binary)};
#undef ROW

#define ROW LetterRow
static const Column letter_columns[] = {
	HEAD_COLUMNS,		   COLUMN(COUNT, number),  COLUMN(COUNT, seq),
	COLUMN(TIME, sent_at), COLUMN(WORD, key_hash), COLUMN(VALUE, digest),
	COLUMN(BOOL, returned)};
#undef ROW

const Table consumer_table = {0, "_consumer", "_consumer_index", 2,
							  TABLE_OF(ConsumerRow, consumer_columns)};
const Table step_table = {1, "_step", "_step_index", 3,
						  TABLE_OF(StepRow, step_columns)};
const Table gap_table = {2, "_gap", "_gap_index", 0,
						 TABLE_OF(GapRow, gap_columns)};
const Table held_table = {3, "_held", "_held_by_key", 0,
						  TABLE_OF(HeldRow, held_columns)};
const Table letter_table = {4, "_letter", "_letter_by_seq", 0,
							TABLE_OF(LetterRow, letter_columns)};
const Table *const all_tables[] = {&consumer_table, &step_table, &gap_table,
								   &held_table, &letter_table};

/* The start of a row of the consumer's that is not stored yet. */
RowHead
rows_head(const Consumer *consumer)
{
	return (RowHead){.stream = consumer->def.stream,
					 .consumer = consumer->def.name};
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
					   new_run || consumer->def.partitions > 0);
	row_write(&consumer->tables, &consumer_table, row);
	if (new_run)
		ack_horizon_lower(consumer->stream);
}

/* Delete all that a consumer has besides its definition. */
void
rows_delete(Tables *tables, const Definition *def)
{
	ConsumerRow old = {.head = {.stream = def->stream, .consumer = def->name}};

	rows_keep_copies(def);

	/* A rollback brings the position back, so its events must stay. */
	if (row_fetch(tables, &consumer_table, &old))
		ack_horizon_removing(def->stream, Max(0, old.acked_seq));
	for (int i = 0; i < CONSUMER_TABLES; i++)
		row_delete_all(tables, all_tables[i], def->stream, def->name);
}

/*
 * An erasure takes this lock exclusively.  It guards what the shared consumers
 * of a stream have of its events: held rows, dead letters and errors.  Take it
 * before any board's.
 */
bool
rows_lock_copies(Oid stream, LOCKMODE mode, bool wait)
{
	return definition_lock(&(Definition){.id = stream}, LOCK_COPIES, mode,
						   wait);
}

/* Undo one rows_lock_copies in share mode. */
void
rows_unlock_copies(Oid stream)
{
	definition_unlock(&(Definition){.id = stream}, LOCK_COPIES, ShareLock);
}

/*
 * The transaction is about to change some of those, so an erasure must wait for
 * its end.  Whoever has the board has this lock already, and does not wait.
 */
void
rows_keep_copies(const Definition *def)
{
	if (def->partitions > 0)
		rows_lock_copies(def->stream, ShareLock, true);
}

/* A free step of the consumer's, which is not stored. */
StepRow
step_blank(const Consumer *consumer, int slot)
{
	return (StepRow){rows_head(consumer), slot, consumer->row.run};
}

/* The elements of a step's array, which may be 0 for none. */
static const int64 *
words_of(Datum array, int *count)
{
	ArrayType *whole = array ? DatumGetArrayTypeP(array) : NULL;

	*count = whole ? ArrayGetNItems(ARR_NDIM(whole), ARR_DIMS(whole)) : 0;
	return whole ? (const int64 *) ARR_DATA_PTR(whole) : NULL;
}

/* A step's events, in a new array; NULL if it has none. */
StepEvent *
step_events(const StepRow *step, int *count)
{
	int line_count;
	int table_count;
	const int64 *seqs = words_of(step->seqs, count);
	const int64 *lines = words_of(step->lines, &line_count);
	const int64 *tables = words_of(step->tables, &table_count);
	StepEvent *events;

	if ((*count = Min(*count, line_count)) == 0)
		return NULL;
	events = palloc(*count * sizeof(StepEvent));
	for (int i = 0; i < *count; i++)
		events[i] =
			(StepEvent){seqs[i], {lines[i], i < table_count ? tables[i] : 0}};
	return events;
}

/* An array of one field of each event, or 0 if that would have only zeroes. */
static Datum
array_of(const StepEvent *events, int count, size_t offset, bool if_zeroes)
{
	Datum words[MAX_STEP_EVENTS];
	bool any = if_zeroes && count > 0;

	for (int i = 0; i < count; i++)
	{
		int64 word = *(const int64 *) ((const char *) &events[i] + offset);

		any |= word != 0;
		words[i] = Int64GetDatum(word);
	}
	if (!any)
		return (Datum) 0;
	return PointerGetDatum(construct_array(words, count, INT8OID, sizeof(int64),
										   FLOAT8PASSBYVAL, TYPALIGN_DOUBLE));
}

/* The opposite of step_events. */
void
step_set_events(StepRow *step, const StepEvent *events, int count)
{
	Assert(count <= MAX_STEP_EVENTS);
	step->seqs = array_of(events, count, offsetof(StepEvent, seq), true);
	step->lines =
		array_of(events, count, offsetof(StepEvent, order.line), true);
	step->tables =
		array_of(events, count, offsetof(StepEvent, order.tables), false);
}

/* A sum that no dump can make overflow. */
static int64
add_bounded(int64 sum, int64 part)
{
	int64 bound = MAX_COUNT;

	return Max(-bound, Min(bound, sum + Max(-bound, Min(bound, part))));
}

/* Add one tally to another. */
void
tally_add(Tally *sum, const Tally *part)
{
	Pace *pace = &sum->pace;

	sum->lost_events = add_bounded(sum->lost_events, part->lost_events);
	sum->buried_events = add_bounded(sum->buried_events, part->buried_events);
	sum->untold_events = add_bounded(sum->untold_events, part->untold_events);
	if (part->pace.last_ack_at != 0)
	{
		pace->drain_rate =
			pace->drain_rate *
				pace_decay(pace->last_ack_at, part->pace.last_ack_at) +
			part->pace.drain_rate;
		pace->last_ack_at = part->pace.last_ack_at;
	}
	if (part->failed_at != 0)
	{
		sum->failed_at = part->failed_at;
		sum->error = part->error;
	}
}

/* Would adding the tally change nothing? */
bool
tally_is_empty(const Tally *tally)
{
	return tally->lost_events == 0 && tally->buried_events == 0 &&
		   tally->untold_events == 0 && tally->pace.last_ack_at == 0 &&
		   tally->failed_at == 0 && tally->error == NULL;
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

/* As much of an error as is kept.  NULL stays NULL. */
const char *
rows_clip_error(const char *error)
{
	if (error == NULL)
		return NULL;
	return pnstrdup(error,
					pg_mbcliplen(error, (int) strlen(error), MAX_ERROR_BYTES));
}

/*
 * If the clock has been set back since a deadline was stored, that would last
 * until the clock had caught up.  So its time starts again from now.
 */
TimestampTz
rows_deadline(TimestampTz stored_at, TimestampTz deadline, TimestampTz now)
{
	return clock_is_behind(now, stored_at) ? deadline - (stored_at - now)
										   : deadline;
}
