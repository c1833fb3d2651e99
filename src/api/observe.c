/*
 * observe.c
 *	  What the functions behind the views have in common.
 *
 * Each takes one stream's OID.
 */
#include "postgres.h"

#include "api/observe.h"
#include "miscadmin.h"
#include "stream/upkeep.h"
#include "stream/visit.h"

typedef struct Observation
{
	Output result;
	RowMaker make_rows;
} Observation;

static void
observe_stream(Stream *stream, void *arg)
{
	Observation *observation = arg;
	View view;

	if (!stream_permits(stream->relid, STREAM_OBSERVE, GetUserId()))
		return;
	upkeep_stream(stream, false);
	upkeep_view(&view, stream);
	observation->make_rows(&observation->result, &view);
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

Traffic
observe_traffic(const Stream *stream)
{
	Traffic traffic;

	LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	traffic = stream->shared->stats.traffic;
	LWLockRelease(&stream->shared->state_lock);
	return traffic;
}
