/*
 * dump.c
 *	  Saving and restoring what a stream has besides its events.
 *
 * A restore may bring this before, after or alongside the events.  Either
 * way the stream is left restoring, and its numbering jumps before it takes
 * its first new event.
 */
#include "postgres.h"

#include "storage/journal.h"
#include "value/args.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "read/reader.h"
#include "log/restore.h"
#include "log/upkeep.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

PG_FUNCTION_INFO_V1(sr_save_numbering);
PG_FUNCTION_INFO_V1(sr_restore_stream);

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
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("saved stream state has a malformed list")));
	memcpy(words, ARR_DATA_PTR(values), bytes);
	return (int64) (bytes / item_bytes);
}

static void
open_by_oid(FunctionCallInfo fcinfo, Stream *stream, StreamAccess access)
{
	char *name = get_rel_name(PG_GETARG_OID(0));

	stream_open(stream, name ? name : "", access);
}

/*
 * The last number that the dump covers.  Batches that are void, or that it
 * does not see, become holes in the restored stream.
 */
static int64
last_dumped_seq(StateCopy *copy, RangeSet *holes)
{
	const RangeSet *voids = &copy->state.cold.voids;
	Reader reader;
	StreamState restored;

	*holes = copy->state.cold.holes;
	for (int i = 0;
		 i < voids->length && voids->ranges[i].last < copy->state.hot.tail.seq;
		 i++)
		if (range_holding(voids, voids->ranges[i].first) != NULL)
			range_add(holes, voids->ranges[i].first, voids->ranges[i].last);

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

static void
result_ranges(Output *result, RangeSet *set, int64 last_seq)
{
	while (set->length > 0 && set->ranges[set->length - 1].first > last_seq)
		set->length--;
	result_add(result, words_to_array(set->ranges, set->length * sizeof(Range)),
			   true);
}

static void
result_losses(Output *result, const LossList *list)
{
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
	last_seq = last_dumped_seq(&copy, &holes);
	state_evictions(state, &evictions);

	/* The retained events are counted again as they are restored. */
	state->hot.counters[COUNT_PUBLISHED] -=
		state_stored(state, &state->hot.tail, &state->hot.head);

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

Datum
sr_restore_stream(PG_FUNCTION_ARGS)
{
	Stream stream;
	StreamState saved;
	StateCold *cold = &saved.cold;

	state_init(&saved);
	cold->restored_seq = PG_GETARG_INT64(1);
	words_from_array(PG_GETARG_DATUM(2), saved.hot.counters, sizeof(int64),
					 COUNTERS);
	cold->holes.length = words_from_array(
		PG_GETARG_DATUM(3), cold->holes.ranges, sizeof(Range), MAX_RANGES);
	cold->forks.length = words_from_array(
		PG_GETARG_DATUM(4), cold->forks.ranges, sizeof(Range), MAX_RANGES);
	cold->evictions.length = words_from_array(
		PG_GETARG_DATUM(5), cold->evictions.losses, sizeof(Loss), MAX_LOSSES);
	cold->drops.length = words_from_array(
		PG_GETARG_DATUM(6), cold->drops.losses, sizeof(Loss), MAX_LOSSES);

	open_by_oid(fcinfo, &stream, STREAM_ALTER);
	if (cold->restored_seq < 0 || !state_valid(&saved))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("saved state of stream \"%s\" is malformed",
							   stream.name)));
	restore_numbering(&stream, &saved);
	stream_close(&stream);
	PG_RETURN_VOID();
}
