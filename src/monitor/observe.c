/*
 * observe.c
 *	  What the functions behind the views have in common.
 *
 * Each takes one stream's OID.  A stream that is locked or damaged has no rows.
 * The client gets a warning, and the view alerts asks sr_left_out for the
 * reason, so that such a stream does not pass for a healthy one.
 */
#include "postgres.h"

#include "catalog/visit.h"
#include "miscadmin.h"
#include "monitor/observe.h"
#include "stream/scrub.h"
#include "stream/upkeep.h"

PG_FUNCTION_INFO_V1(sr_left_out);
PG_FUNCTION_INFO_V1(sr_scrub_error);

typedef struct Observation
{
	Output result;
	RowMaker make_rows;
} Observation;

static void
observe_stream(Stream *stream, void *arg)
{
	Observation *observation = arg;
	StateCopy copy;

	upkeep_stream(stream, false);
	copy_take_for_reading(&copy, stream);
	observation->make_rows(&observation->result, &copy);
}

/* Returns no row for a stream that is gone, or that the caller may not see. */
Datum
observe(FunctionCallInfo fcinfo, RowMaker make_rows)
{
	Oid relid = PG_GETARG_OID(0);
	Observation observation = {.make_rows = make_rows};
	bool warned = visit_failure(relid) != NULL;

	registry_require();
	result_begin_set(&observation.result, fcinfo);
	if (!stream_permits(relid, STREAM_OBSERVE, GetUserId()) ||
		visit_stream(relid, true, observe_stream, &observation))
		return (Datum) 0;

	/* The server log has the alert once, and needs no line for each scrape. */
	tuplestore_clear(observation.result.store);
	if (!warned && visit_failure(relid) != NULL)
		visit_report(visit_failure(relid), WARNING_CLIENT_ONLY);
	return (Datum) 0;
}

/* One row if the functions just called left the stream out, saying why. */
Datum
sr_left_out(PG_FUNCTION_ARGS)
{
	const VisitFailure *failure = visit_failure(PG_GETARG_OID(0));
	Output result;

	result_begin_set(&result, fcinfo);
	if (failure != NULL &&
		stream_permits(failure->relid, STREAM_OBSERVE, GetUserId()))
	{
		result_text(&result, failure->message);
		result_text(&result, failure->hint[0] ? failure->hint : NULL);
		result_end_row(&result);
	}
	visit_forget_failure();
	return (Datum) 0;
}

/* One row, with its SQLSTATE, if the stream's last scrub failed. */
Datum
sr_scrub_error(PG_FUNCTION_ARGS)
{
	Output result;
	int code;

	registry_require();
	result_begin_set(&result, fcinfo);
	if ((code = scrub_last_error(PG_GETARG_OID(0))) != 0 &&
		stream_permits(PG_GETARG_OID(0), STREAM_OBSERVE, GetUserId()))
	{
		result_text(&result, unpack_sql_state(code));
		result_end_row(&result);
	}
	return (Datum) 0;
}
