/*
 * observe.c
 *	  What the functions behind the views have in common.
 *
 * Each takes one stream's OID.
 */
#include "postgres.h"

#include "monitor/observe.h"
#include "miscadmin.h"
#include "log/upkeep.h"
#include "relation/visit.h"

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

	if (!stream_permits(stream->relid, STREAM_OBSERVE, GetUserId()))
		return;
	upkeep_stream(stream, false);
	copy_take_for_reading(&copy, stream);
	observation->make_rows(&observation->result, &copy);
}

/* Returns no row for a stream that is gone, or that the caller may not see. */
Datum
observe(FunctionCallInfo fcinfo, RowMaker make_rows)
{
	Observation observation = {.make_rows = make_rows};

	registry_require();
	result_begin_set(&observation.result, fcinfo);
	visit_stream(PG_GETARG_OID(0), true, observe_stream, &observation);
	return (Datum) 0;
}
