/*
 * erase.c
 *	  The SQL functions that remove what events say.
 */
#include "postgres.h"

#include "catalog/tidy.h"
#include "erase/sweep.h"
#include "format/origin.h"
#include "migration/feed.h"
#include "publish/pending.h"
#include "storage/pool.h"
#include "stream/upkeep.h"
#include "value/args.h"
#include "value/headers.h"
#include "value/label.h"

PG_FUNCTION_INFO_V1(sr_erase);
PG_FUNCTION_INFO_V1(sr_scrub_stream);

/* The arguments key and keys together.  Returns how many, or -1 for neither. */
static int
read_keys(FunctionCallInfo fcinfo, const char *stream, FilterKey **keys)
{
	int count = headers_keys_wanted(stream, fcinfo, 2, keys);
	Label key;

	if (PG_ARGISNULL(1))
		return count;
	key = label_from_value(stream, payload_argument(fcinfo, 1), "key");
	count = Max(count, 0);
	*keys = *keys ? repalloc(*keys, (count + 1) * sizeof(FilterKey))
				  : palloc(sizeof(FilterKey));
	(*keys)[count] = (FilterKey){.bytes = key.bytes, .text = key.text};
	return count + 1;
}

/* A search among the transaction's own events. */
typedef struct OwnSearch
{
	Filter *filter;
	bool found;
} OwnSearch;

static void
look_at_own_event(void *arg, const Event *event, bool last)
{
	OwnSearch *search = arg;

	search->found |= event->op != OP_PUBLISHED && !event_is_barrier(event) &&
					 filter_judge(search->filter, event) != VIEW_NOTHING;
}

/* Tell of what the caller may have meant to erase in a captured table. */
static void
point_out_misses(Subject *subject, int64 events)
{
	Stream *stream = subject->stream;
	OwnSearch search = {subject->filter};

	pending_list(stream, look_at_own_event, &search);
	if (search.found)
		ereport(
			WARNING,
			(errmsg(
				 "not erasing this transaction's own changes to rows from stream \"%s\"",
				 stream->name),
			 errhint("Call erase again after the commit.")));
	else if (events == 0 && feed_list(stream->relid) != NIL)
		ereport(
			NOTICE,
			(errmsg("stream \"%s\" has nothing to erase that matches",
					stream->name),
			 errhint(
				 "Give a key as its events have it: citext is in lower case, and an array has no spaces. "
				 "In tables, name a partition's table, and a renamed table by its old name too.")));
}

Datum
sr_erase(PG_FUNCTION_ARGS)
{
	Stream stream;
	Subject subject;
	FilterKey *keys;
	int key_count;
	List *tables = NIL;
	int64 events;

	arg_require(fcinfo, 5, "keep_key");
	arg_stream(fcinfo, &stream, STREAM_TRIM);
	key_count = read_keys(fcinfo, stream.name, &keys);
	if (!PG_ARGISNULL(4))
		tables = label_names(stream.name, (Value){PG_GETARG_DATUM(4), TEXTOID},
							 "tables");
	subject_init(&subject, &stream, keys, key_count,
				 headers_wanted(stream.name, fcinfo, 3), tables,
				 PG_GETARG_BOOL(5));
	events = sweep_subject(&subject);
	point_out_misses(&subject, events);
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
