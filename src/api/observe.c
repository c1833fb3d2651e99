/*
 * observe.c
 *	  What the functions behind the views have in common.
 *
 * Each takes one stream's OID.  It holds that stream's lock only while it
 * looks, so a view of any number of streams fits the lock table.
 */
#include "postgres.h"

#include "api/observe.h"
#include "miscadmin.h"
#include "stream/upkeep.h"

/* Returns no row for a stream that is gone, or that the caller may not see. */
Datum
observe(FunctionCallInfo fcinfo, RowMaker make_rows)
{
	Oid relid = PG_GETARG_OID(0);
	Output result;
	Stream stream;
	View view;

	registry_require();
	result_begin_set(&result, fcinfo);
	if (!stream_try_open(&stream, relid, true))
		return (Datum) 0;
	if (stream_permits(relid, STREAM_OBSERVE, GetUserId()))
	{
		upkeep_stream(&stream, false);
		upkeep_view(&view, &stream);
		make_rows(&result, &view);
	}
	stream_close_unlock(&stream);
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
