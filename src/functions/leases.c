/*
 * leases.c
 *	  The SQL functions for a shared consumer's workers.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "consumer/claim.h"
#include "functions/consumer_call.h"
#include "functions/early_stop.h"
#include "utils/array.h"
#include "value/event_rows.h"

#define DEFAULT_CLAIM_EVENTS 100
#define DEFAULT_LEASE_SECONDS 30
#define MIN_LEASE_SECONDS 0.001

/* lease and attempt come before an event's columns. */
#define LEASE_COLUMNS 2

PG_FUNCTION_INFO_V1(sr_claim);
PG_FUNCTION_INFO_V1(sr_leased);
PG_FUNCTION_INFO_V1(sr_ack_lease);
PG_FUNCTION_INFO_V1(sr_nack);
PG_FUNCTION_INFO_V1(sr_release);
PG_FUNCTION_INFO_V1(sr_extend_lease);
PG_FUNCTION_INFO_V1(sr_ack_events);
PG_FUNCTION_INFO_V1(sr_nack_event);
PG_FUNCTION_INFO_V1(sr_snooze_event);

/* The rows of a claim, which begin with its lease. */
typedef struct ClaimRows
{
	EventRows rows;
	Grant grant;
	EventSink emit;
} ClaimRows;

/* The argument lease_seconds. */
static int64
lease_usecs(FunctionCallInfo fcinfo)
{
	return arg_usecs(fcinfo, 3, "lease_seconds", MIN_LEASE_SECONDS,
					 DEFAULT_LEASE_SECONDS);
}

/* The argument retry_seconds. */
static int64
retry_usecs(FunctionCallInfo fcinfo, int arg)
{
	if (PG_ARGISNULL(arg))
		return LEASE_BACK_OFF;
	return arg_usecs(fcinfo, arg, "retry_seconds", 0, 0);
}

/* The EventSink of ClaimRows. */
static void
emit_claimed(void *sink, const StoredEvent *stored, int64 missed)
{
	ClaimRows *claim = sink;

	result_int64(&claim->rows.result, claim->grant.lease);
	result_add(&claim->rows.result, Int32GetDatum(claim->grant.attempt), true);
	claim->emit(&claim->rows, stored, missed);
}

/* Have a delivery's events become the function's rows. */
static void
begin_rows(ClaimRows *claim, FunctionCallInfo fcinfo, const Stream *stream,
		   Delivery *delivery)
{
	rows_begin(&claim->rows, fcinfo, stream, LEASE_COLUMNS, delivery);
	claim->emit = delivery->emit;
	delivery->emit = emit_claimed;
	delivery->sink = claim;
}

Datum
sr_claim(PG_FUNCTION_ARGS)
{
	Call call;
	ClaimRows claim;
	int64 lease = PG_ARGISNULL(4) ? 0 : PG_GETARG_INT64(4);
	int64 limit = early_stop_claim_limit(fcinfo, LEASE_COLUMNS);
	Delivery delivery = {
		.max_events = arg_limit(fcinfo, 2, "max_events", DEFAULT_CLAIM_EVENTS),
		.max_bytes = DEFAULT_READ_BYTES};
	ClaimRequest request = {
		lease_usecs(fcinfo), PG_ARGISNULL(4) ? NULL : &lease,
		arg_text_or_null(fcinfo, 5), arg_limit(fcinfo, 6, "max_per_key", 0)};

	delivery.max_events = Min(delivery.max_events, limit);
	begin_call(&call, fcinfo, USE_LEASE);
	begin_rows(&claim, fcinfo, &call.stream, &delivery);
	claim_events(&call.consumer, &request, &claim.grant, &delivery);
	return end_call(&call);
}

/* A worker that has had only empty claims has a NULL lease, with no events. */
Datum
sr_leased(PG_FUNCTION_ARGS)
{
	Call call;
	ClaimRows claim;
	Delivery delivery = {0};

	begin_call(&call, fcinfo, USE_LEASE);
	begin_rows(&claim, fcinfo, &call.stream, &delivery);
	if (!PG_ARGISNULL(2))
		lease_list(&call.consumer, PG_GETARG_INT64(2), &claim.grant, &delivery);
	return end_call(&call);
}

/*
 * A client passes a NULL lease after an empty claim, and that does nothing.  It
 * passes a NULL seq as the max() of no events, which acknowledges none.
 */
Datum
sr_ack_lease(PG_FUNCTION_ARGS)
{
	int64 seq = PG_ARGISNULL(3) ? 0 : PG_GETARG_INT64(3);
	Call call;

	begin_call(&call, fcinfo, USE_LEASE);
	if (!PG_ARGISNULL(2))
		lease_ack(&call.consumer, PG_GETARG_INT64(2),
				  seq == PG_INT64_MAX ? NULL : &seq);
	return end_call(&call);
}

Datum
sr_nack(PG_FUNCTION_ARGS)
{
	int64 usecs = retry_usecs(fcinfo, 3);
	int64 seq = PG_ARGISNULL(5) ? 0 : PG_GETARG_INT64(5);
	Call call;

	arg_require(fcinfo, 2, "lease");
	begin_call(&call, fcinfo, USE_LEASE);
	lease_fail(&call.consumer, PG_GETARG_INT64(2),
			   PG_ARGISNULL(5) ? NULL : &seq, usecs,
			   arg_text_or_null(fcinfo, 4));
	return end_call(&call);
}

/* As with ack_lease, a NULL lease does nothing. */
Datum
sr_release(PG_FUNCTION_ARGS)
{
	Call call;

	begin_call(&call, fcinfo, USE_LEASE);
	if (!PG_ARGISNULL(2))
		lease_release(&call.consumer, PG_GETARG_INT64(2));
	return end_call(&call);
}

Datum
sr_extend_lease(PG_FUNCTION_ARGS)
{
	Call call;

	arg_require(fcinfo, 2, "lease");
	begin_call(&call, fcinfo, USE_LEASE);
	lease_extend(&call.consumer, PG_GETARG_INT64(2), lease_usecs(fcinfo));
	return end_call(&call);
}

/* NULL is the array_agg of no events, and an empty claim has no lease. */
Datum
sr_ack_events(PG_FUNCTION_ARGS)
{
	ArrayType *seqs = PG_ARGISNULL(3) ? construct_empty_array(INT8OID)
									  : PG_GETARG_ARRAYTYPE_P(3);
	int count = ArrayGetNItems(ARR_NDIM(seqs), ARR_DIMS(seqs));
	int64 done = 0;
	Call call;

	if (array_contains_nulls(seqs))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
						errmsg("seqs must not contain null"),
						errhint("Give the seq of each event that is done.")));
	if (count > 0)
		arg_require(fcinfo, 2, "lease");
	begin_call(&call, fcinfo, USE_LEASE);
	if (!PG_ARGISNULL(2))
		done = lease_ack_events(&call.consumer, PG_GETARG_INT64(2),
								(const int64 *) ARR_DATA_PTR(seqs), count);
	end_call(&call);
	PG_RETURN_INT64(done);
}

/* Take the event that the third and fourth arguments name from its lease. */
static Datum
set_aside(FunctionCallInfo fcinfo, Verdict verdict, int64 usecs,
		  const char *error)
{
	Call call;

	arg_require(fcinfo, 2, "lease");
	arg_require(fcinfo, 3, "seq");
	begin_call(&call, fcinfo, USE_LEASE);
	lease_fail_event(&call.consumer, PG_GETARG_INT64(2), PG_GETARG_INT64(3),
					 verdict, usecs, error);
	return end_call(&call);
}

Datum
sr_nack_event(PG_FUNCTION_ARGS)
{
	return set_aside(fcinfo,
					 arg_flag(fcinfo, 6) ? VERDICT_FINAL : VERDICT_FAILED,
					 retry_usecs(fcinfo, 5), arg_text_or_null(fcinfo, 4));
}

Datum
sr_snooze_event(PG_FUNCTION_ARGS)
{
	arg_require(fcinfo, 4, "seconds");
	return set_aside(fcinfo, VERDICT_SNOOZED,
					 arg_usecs(fcinfo, 4, "seconds", 0, 0), NULL);
}
