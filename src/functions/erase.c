/*
 * erase.c
 *	  The SQL functions that remove what events say.
 */
#include "postgres.h"

#include "consumer/repair.h"
#include "log/upkeep.h"
#include "read/reader.h"
#include "relation/lifecycle.h"
#include "relation/tidy.h"
#include "storage/pool.h"
#include "utils/json.h"
#include "value/args.h"
#include "value/label.h"

PG_FUNCTION_INFO_V1(sr_erase);
PG_FUNCTION_INFO_V1(sr_scrub_stream);

/* Have the commit apply an erasure.  Returns how many retained events it will
 * change. */
static int64
erase_in_stream(Stream *stream, const Erasure *erasure)
{
	FilterKey key = {.bytes = erasure->key_bytes, .text = erasure->key};
	StateCopy copy;
	Reader reader;
	int64 events = 0;

	copy_take_for_reading(&copy, stream);
	reader_begin(&reader, &copy, NULL, 0);
	reader.filter = filter_create(&key, 1, NULL);
	while (reader_next(&reader))
		events += erase_applies(erasure, &reader.current.event);
	reader_end(&reader);
	lifecycle_erased(stream, erasure);
	return events;
}

/*
 * A dead letter has its event's key, but the stream that holds it may have
 * other sources, so the letter must also name this one.
 */
static int64
erase_dead_letters(const char *name, const Stream *source, Erasure erasure)
{
	Stream stream;
	StringInfoData member;
	int64 events;

	initStringInfo(&member);
	appendStringInfoString(&member, "\"stream\": ");
	escape_json(&member, source->name);
	erasure.containing = member.data;

	stream_open(&stream, name, STREAM_EXCLUSIVE);
	events = erase_in_stream(&stream, &erasure) +
			 consumers_erase_key(&stream, erasure.key, (int) erasure.key_bytes);
	stream_close(&stream);
	return events;
}

Datum
sr_erase(PG_FUNCTION_ARGS)
{
	Stream stream;
	Label key;
	Erasure erasure;
	int64 events;
	ListCell *cell;

	arg_require(fcinfo, 1, "key");
	arg_stream(fcinfo, &stream, STREAM_EXCLUSIVE);
	key = label_from_value(stream.name, payload_argument(fcinfo, 1), "key");
	erasure = (Erasure){.key = key.text, .key_bytes = key.bytes};
	events = erase_in_stream(&stream, &erasure) +
			 consumers_erase_key(&stream, key.text, (int) key.bytes);
	foreach(cell, consumers_dead_letter_streams(&stream))
		events += erase_dead_letters(lfirst(cell), &stream, erasure);
	stream_close(&stream);
	PG_RETURN_INT64(events);
}

Datum
sr_scrub_stream(PG_FUNCTION_ARGS)
{
	Stream stream;

	arg_stream(fcinfo, &stream, STREAM_ALTER);
	upkeep_stream(&stream, true);
	tidy_stream(&stream, true);
	pool_scrub();
	stream_close(&stream);
	PG_RETURN_VOID();
}
