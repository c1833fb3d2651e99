/*
 * dump.c
 *	  Saving and restoring what a stream has besides its events.
 *
 * The numbering and restored dedupe ids pass through here; saved_consumers.c
 * has the consumers.  Any owner of a stream can ask for a restore, and what it
 * gives goes into the views and dumps of every role, so each value is checked.
 */
#include "postgres.h"

#include "catalog/lifecycle.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "read/reader.h"
#include "storage/journal.h"
#include "stream/dedupe.h"
#include "stream/restore.h"
#include "timer/timers.h"
#include "stream/upkeep.h"
#include "transfer/save_ids.h"
#include "util/compat.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "value/args.h"

PG_FUNCTION_INFO_V1(sr_save_numbering);
PG_FUNCTION_INFO_V1(sr_restore_numbering);
PG_FUNCTION_INFO_V1(sr_follow_numbering);
PG_FUNCTION_INFO_V1(sr_resume_following);
PG_FUNCTION_INFO_V1(sr_restart_following);
PG_FUNCTION_INFO_V1(sr_require_kept);
PG_FUNCTION_INFO_V1(sr_restore_ids);

/* Leaves room for many more jumps of the numbering, and for sums of counts. */
#define MAX_SAVED_NUMBER (MAX_SEQ / 2)

/* The years 1000 to 9999, between any two of which an interval fits. */
#define MIN_SAVED_TIME (-1000 * INT64CONST(365) * USECS_PER_DAY)
#define MAX_SAVED_TIME (8000 * INT64CONST(365) * USECS_PER_DAY)

static void
report_malformed(const char *what)
{
	ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("saved state of a stream has malformed %s", what),
					errhint("Restore a dump as pg_dump wrote it.")));
}

/* Structs of int64 are kept and dumped as bigint[]. */
static Datum
words_to_array(const void *words, size_t bytes)
{
	int count = (int) (bytes / sizeof(int64));
	Datum *datums = palloc((count + 1) * sizeof(Datum));

	for (int i = 0; i < count; i++)
		datums[i] = Int64GetDatum(((const int64 *) words)[i]);
	return PointerGetDatum(construct_array(datums, count, INT8OID,
										   sizeof(int64), FLOAT8PASSBYVAL,
										   TYPALIGN_DOUBLE));
}

/* Returns the number of structs. */
static int64
words_from_array(Datum array, void *words, size_t item_bytes, int max_items)
{
	ArrayType *values = DatumGetArrayTypeP(array);
	size_t bytes =
		ArrayGetNItems(ARR_NDIM(values), ARR_DIMS(values)) * sizeof(int64);

	if (ARR_HASNULL(values) || bytes % item_bytes != 0 ||
		bytes / item_bytes > (size_t) max_items)
		report_malformed("lists");
	memcpy(words, ARR_DATA_PTR(values), bytes);
	return (int64) (bytes / item_bytes);
}

static void
open_by_oid(FunctionCallInfo fcinfo, Stream *stream, StreamAccess access)
{
	char *name = get_rel_name(PG_GETARG_OID(0));

	stream_open(stream, name ? name : "", access);
}

/* A copy of a stream has no void batches, so their numbers are holes there. */
static void
list_holes(const StreamState *state, int64 before_seq, RangeSet *holes)
{
	const RangeSet *voids = &state->cold.voids;

	*holes = state->cold.holes;
	for (int i = 0; i < voids->length; i++)
		if (voids->ranges[i].first < before_seq)
			range_put(holes, voids->ranges[i], state->hot.tail.seq);
}

/*
 * The last number that the dump covers.  Batches that are void, or that it
 * does not see, become holes in the restored stream.
 */
static int64
last_dumped_seq(StateCopy *copy, RangeSet *holes)
{
	Reader reader;
	StreamState restored;

	/* The reader finds the retained voids, batch by batch. */
	list_holes(&copy->state, copy->state.hot.tail.seq, holes);
	reader_begin(&reader, copy, GetActiveSnapshot(), 0);
	reader.skip_invisible = true;
	reader.skipped = holes;
	while (reader_next_batch(&reader))
		;
	reader_end(&reader);

	copy_find_end(copy);
	state_init(&restored);
	restored.cold.holes = *holes;
	return state_position(&restored,
						  Max(copy->committed_seq, reader.next_seq - 1));
}

/*
 * The same for a follower, which goes as far as read does.  A commit in flight
 * is no hole, since it will get those events next time.
 */
static int64
last_readable_seq(StateCopy *copy, RangeSet *holes)
{
	int64 last_seq = copy_last_seq(copy);

	list_holes(&copy->state, MAX_SEQ, holes);
	return last_seq;
}

static void
result_ranges(Output *result, RangeSet *set, int64 last_seq)
{
	while (set->length > 0 && set->ranges[set->length - 1].first > last_seq)
		set->length--;
	result_add(result, words_to_array(set->ranges, set->length * sizeof(Range)),
			   true);
}

static void
result_losses(Output *result, LossList *list)
{
	for (int i = 0; i < list->length; i++)
		list->losses[i].range.count =
			Min(list->losses[i].range.count, MAX_SAVED_NUMBER);
	result_add(result,
			   words_to_array(list->losses, list->length * sizeof(Loss)), true);
}

Datum
sr_save_numbering(PG_FUNCTION_ARGS)
{
	Stream stream;
	StateCopy copy;
	StreamState *state = &copy.state;
	LossList evictions;
	RangeSet holes;
	Output result;
	int64 last_seq;

	open_by_oid(fcinfo, &stream, STREAM_READ);
	copy_take_for_reading(&copy, &stream);
	last_seq = PG_GETARG_BOOL(1) ? last_dumped_seq(&copy, &holes)
								 : last_readable_seq(&copy, &holes);
	state_evictions(state, &evictions);

	/* The retained events are counted again as they are restored. */
	state->hot.counters[COUNT_PUBLISHED] -=
		state_stored(state, &state->hot.tail, &state->hot.head);

	/* A count that was restored at its limit may have grown since. */
	for (int i = 0; i < COUNTERS; i++)
		state->hot.counters[i] = Min(state->hot.counters[i], MAX_SAVED_NUMBER);

	/* A standby has only the lease of a memory-only stream's numbers. */
	if (stream.standby && !stream.settings.durable &&
		journal_load(stream.rel, state))
		last_seq = Max(state->cold.reserved_seq, state->cold.restored_seq);
	stream_close(&stream);

	result_begin_row(&result, fcinfo);
	result_int64(&result, last_seq);
	result_add(&result,
			   words_to_array(state->hot.counters, sizeof(state->hot.counters)),
			   true);
	result_ranges(&result, &holes, last_seq);
	result_ranges(&result, &state->cold.forks, last_seq);
	result_losses(&result, &evictions);
	result_losses(&result, &state->cold.drops);
	return result_end_row(&result);
}

static Datum
saved_field(HeapTupleHeader numbering, const char *name)
{
	bool null;
	Datum value = GetAttributeByName(numbering, name, &null);

	if (null)
		report_malformed(name);
	return value;
}

static int64
checked_number(int64 value, const char *what)
{
	if (value < 0 || value > MAX_SAVED_NUMBER)
		report_malformed(what);
	return value;
}

static void
read_ranges(HeapTupleHeader numbering, const char *name, RangeSet *set)
{
	set->length = words_from_array(saved_field(numbering, name), set->ranges,
								   sizeof(Range), MAX_RANGES);
	if (!range_set_valid(set))
		report_malformed(name);
	for (int i = 0; i < set->length; i++)
		checked_number(set->ranges[i].last, name);
}

/* The lowest value stands for a time that is not known. */
static bool
is_saved_time(int64 time)
{
	return time == PG_INT64_MIN ||
		   (time >= MIN_SAVED_TIME && time <= MAX_SAVED_TIME);
}

static void
read_losses(HeapTupleHeader numbering, const char *name, LossList *list)
{
	list->length = words_from_array(saved_field(numbering, name), list->losses,
									sizeof(Loss), MAX_LOSSES);
	if (!loss_list_valid(list))
		report_malformed(name);
	for (int i = 0; i < list->length; i++)
	{
		const Loss *loss = &list->losses[i];

		checked_number(loss->range.last, name);
		checked_number(loss->range.count, name);
		if (!is_saved_time(loss->first_time) ||
			!is_saved_time(loss->last_time) ||
			!is_saved_time(loss->detected_at))
			report_malformed(name);
	}
}

/* Fill in a state from a value of the type _numbering. */
static void
read_numbering(HeapTupleHeader numbering, StreamState *saved)
{
	int64 *counters = saved->hot.counters;

	state_init(saved);
	saved->cold.restored_seq = checked_number(
		DatumGetInt64(saved_field(numbering, "last_seq")), "last_seq");
	words_from_array(saved_field(numbering, "counters"), counters,
					 sizeof(int64), COUNTERS);

	/* A difference of two counts, which commits in flight can take below 0. */
	counters[COUNT_PUBLISHED] = Max(0, counters[COUNT_PUBLISHED]);
	for (int i = 0; i < COUNTERS; i++)
		checked_number(counters[i], "counters");
	read_ranges(numbering, "unused", &saved->cold.holes);
	read_ranges(numbering, "forks", &saved->cold.forks);
	read_losses(numbering, "evictions", &saved->cold.evictions);
	read_losses(numbering, "drops", &saved->cold.drops);
}

Datum
sr_restore_numbering(PG_FUNCTION_ARGS)
{
	Stream stream;
	StreamState saved;

	open_by_oid(fcinfo, &stream, STREAM_ALTER);
	read_numbering(PG_GETARG_HEAPTUPLEHEADER(1), &saved);
	restore_numbering(&stream, &saved);
	stream_close(&stream);
	PG_RETURN_VOID();
}

/* The option counts once it has committed, so a rollback costs no event. */
static void
open_follower(FunctionCallInfo fcinfo, Stream *stream)
{
	open_by_oid(fcinfo, stream, STREAM_ALTER);
	if (!stream->settings.following)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("stream \"%s\" is not following another", stream->name),
				 errhint("Run stream_ring.start_following(%s), and commit.",
						 quote_literal_cstr(stream->name))));
}

Datum
sr_resume_following(PG_FUNCTION_ARGS)
{
	Stream stream;
	int64 position;

	open_follower(fcinfo, &stream);
	position = restore_resume_following(&stream);
	stream_close(&stream);
	PG_RETURN_INT64(position);
}

Datum
sr_restart_following(PG_FUNCTION_ARGS)
{
	Stream stream;

	open_by_oid(fcinfo, &stream, STREAM_EXCLUSIVE);
	restore_distrust_copy(&stream);
	timers_remove(&stream, NULL);
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_follow_numbering(PG_FUNCTION_ARGS)
{
	Stream stream;
	StreamState saved;

	open_follower(fcinfo, &stream);
	read_numbering(PG_GETARG_HEAPTUPLEHEADER(1), &saved);

	/* Until it has the events, the follower must not take them for lost. */
	if (!PG_GETARG_BOOL(2))
		saved.cold.restored_seq = 0;
	memset(saved.hot.counters, 0, sizeof(saved.hot.counters));
	restore_numbering(&stream, &saved);
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_require_kept(PG_FUNCTION_ARGS)
{
	Stream stream;

	open_follower(fcinfo, &stream);
	lifecycle_taken_over(&stream, PG_GETARG_INT64(1));
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_restore_ids(PG_FUNCTION_ARGS)
{
	bytea *run = PG_GETARG_BYTEA_PP(1);
	size_t count = VARSIZE_ANY_EXHDR(run) / sizeof(DedupeId);
	Stream stream;

	open_by_oid(fcinfo, &stream, STREAM_ALTER);
	if (count > IDS_PER_ROW ||
		count * sizeof(DedupeId) != VARSIZE_ANY_EXHDR(run))
		report_malformed("dedupe ids");
	dedupe_import(&stream, (const DedupeId *) VARDATA_ANY(run), (int) count);
	stream_close(&stream);
	PG_RETURN_VOID();
}
