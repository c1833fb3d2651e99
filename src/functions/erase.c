/*
 * erase.c
 *	  The SQL functions that remove what events say.
 */
#include "postgres.h"

#include "catalog/lifecycle.h"
#include "catalog/tidy.h"
#include "catalog/visit.h"
#include "consumer/repair.h"
#include "miscadmin.h"
#include "nodes/value.h"
#include "read/reader.h"
#include "storage/pool.h"
#include "stream/upkeep.h"
#include "timer/timers.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "value/args.h"
#include "value/label.h"

PG_FUNCTION_INFO_V1(sr_erase);
PG_FUNCTION_INFO_V1(sr_scrub_stream);

/* How many of a stream's retained events an erasure would change. */
static int64
count_matches(Stream *stream, const Erasure *erasure)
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
	return events;
}

/* Have the commit apply an erasure.  Returns how many events it will change. */
static int64
erase_in_stream(Stream *stream, const Erasure *erasure)
{
	int64 events = count_matches(stream, erasure);

	lifecycle_erased(stream, erasure);
	return events +
		   consumers_erase_key(stream, erasure->key, (int) erasure->key_bytes);
}

/*
 * A dead letter has its event's key, but its stream may also hold other
 * streams' letters.  So match only payloads that name this one as the source.
 */
static Erasure
erasure_of_letters(const Stream *source, Erasure erasure)
{
	StringInfoData members;

	initStringInfo(&members);
	appendStringInfoString(&members, ", \"stream\": ");
	escape_json(&members, source->name);
	appendStringInfoString(&members, ", \"consumer\": ");
	erasure.containing = members.data;
	return erasure;
}

typedef struct LetterSearch
{
	const Erasure *erasure;
	bool found;
} LetterSearch;

static void
look_for_letters(Stream *stream, void *arg)
{
	LetterSearch *search = arg;

	search->found = count_matches(stream, search->erasure) > 0 ||
					consumers_hold_match(stream, search->erasure);
}

/*
 * The streams that have the source's letters.  A consumer may have been dropped
 * or given another dead-letter stream, and nothing remembers the old one.  So
 * the key is looked up in all the streams that the user could erase from.
 */
static List *
streams_with_letters(Stream *source, const Erasure *erasure, List *named)
{
	List *names = NIL;
	ListCell *cell;

	foreach(cell, named)
		names = lappend(names, makeString(lfirst(cell)));
	foreach(cell, visit_list_streams())
	{
		Oid relid = lfirst_oid(cell);
		LetterSearch search = {erasure};

		if (relid == source->relid ||
			!stream_permits(relid, STREAM_EXCLUSIVE, GetUserId()))
			continue;
		if (!visit_stream(relid, true, look_for_letters, &search) &&
			visit_failure(relid) != NULL)
			visit_report(visit_failure(relid), WARNING);
		if (search.found)
			names = list_append_unique(names, makeString(get_rel_name(relid)));
	}
	return names;
}

/*
 * Erase the source's letters.  Returns how many.  A dead-letter stream may have
 * consumers with letters of their own, and those quote a text payload as a JSON
 * string.  So a find in a text stream calls for a search for the quoted form.
 */
static int64
erase_letters(Stream *source, Erasure erasure, List *named)
{
	bool found_text = false;
	StringInfoData quoted;
	int64 events = 0;
	ListCell *cell;

	foreach(cell, streams_with_letters(source, &erasure, named))
	{
		Stream letters;

		stream_open(&letters, strVal(lfirst(cell)), STREAM_EXCLUSIVE);
		events += erase_in_stream(&letters, &erasure);
		found_text |= letters.settings.payload_type == TEXTOID;
		stream_close(&letters);
	}
	if (!found_text)
		return events;
	initStringInfo(&quoted);
	escape_json(&quoted, erasure.containing);
	erasure.containing = pnstrdup(quoted.data + 1, quoted.len - 2);
	return events + erase_letters(source, erasure, NIL);
}

Datum
sr_erase(PG_FUNCTION_ARGS)
{
	Stream stream;
	Label key;
	Erasure erasure;
	int64 events;

	arg_require(fcinfo, 1, "key");
	arg_stream(fcinfo, &stream, STREAM_EXCLUSIVE);
	key = label_from_value(stream.name, payload_argument(fcinfo, 1), "key");
	erasure = (Erasure){.key = key.text, .key_bytes = key.bytes};
	events = erase_in_stream(&stream, &erasure) +
			 timers_remove(&stream, key.text, key.bytes);
	events += erase_letters(&stream, erasure_of_letters(&stream, erasure),
							consumers_dead_letter_streams(&stream));
	stream_close(&stream);
	PG_RETURN_INT64(events);
}

Datum
sr_scrub_stream(PG_FUNCTION_ARGS)
{
	Stream stream;

	arg_stream(fcinfo, &stream, STREAM_ALTER);
	upkeep_stream(&stream, true);
	tidy_stream(&stream, TIDY_AT_ONCE);
	pool_scrub();
	stream_close(&stream);
	PG_RETURN_VOID();
}
