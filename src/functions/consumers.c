/*
 * consumers.c
 *	  The SQL functions for consumers.
 */
#include "postgres.h"

#include "consumer/claim.h"
#include "value/rows.h"
#include "consumer/lease.h"
#include "consumer/manage.h"
#include "utils/acl.h"
#include "utils/timestamp.h"

#include "util/compat.h"

#define DEFAULT_CLAIM_EVENTS 100
#define DEFAULT_LEASE_SECONDS 30
#define MIN_LEASE_SECONDS 0.001
#define MAX_ATTEMPTS 1000000

PG_FUNCTION_INFO_V1(sr_create_consumer);
PG_FUNCTION_INFO_V1(sr_alter_consumer);
PG_FUNCTION_INFO_V1(sr_drop_consumer);
PG_FUNCTION_INFO_V1(sr_seek);
PG_FUNCTION_INFO_V1(sr_skip_gap);
PG_FUNCTION_INFO_V1(sr_consume);
PG_FUNCTION_INFO_V1(sr_ack);
PG_FUNCTION_INFO_V1(sr_claim);
PG_FUNCTION_INFO_V1(sr_ack_lease);
PG_FUNCTION_INFO_V1(sr_nack);
PG_FUNCTION_INFO_V1(sr_extend_lease);
PG_FUNCTION_INFO_V1(sr_partition_of);

/* The stream and consumer that the first two arguments name. */
typedef struct Call
{
	Stream stream;
	OpenConsumer consumer;
} Call;

static void
begin_call(Call *call, FunctionCallInfo fcinfo, ConsumerUse use)
{
	arg_stream(fcinfo, &call->stream, STREAM_READ);
	consumer_open(&call->consumer, &call->stream,
				  arg_text(fcinfo, 1, "consumer"), use, false);
}

static Datum
end_call(Call *call)
{
	consumer_close(&call->consumer);
	stream_close(&call->stream);
	return (Datum) 0;
}

static int
optional_count(FunctionCallInfo fcinfo, int arg, const char *name, int max)
{
	return PG_ARGISNULL(arg)
			   ? 0
			   : (int) arg_in_range(PG_GETARG_INT64(arg), name, 1, max);
}

/* dead_letter follows max_attempts. */
static ConsumerOptions
read_options(FunctionCallInfo fcinfo, int on_gap, int owner, int max_attempts)
{
	char *role = arg_text_or_null(fcinfo, owner);

	return (ConsumerOptions){
		.skip_gaps = arg_choice(fcinfo, on_gap, "on_gap", "error", "skip"),
		.owner = role ? get_role_oid(role, false) : InvalidOid,
		.max_attempts =
			optional_count(fcinfo, max_attempts, "max_attempts", MAX_ATTEMPTS),
		.dead_letter = arg_text_or_null(fcinfo, max_attempts + 1)};
}

static Destination
read_start_at(FunctionCallInfo fcinfo, int arg)
{
	return (Destination){.latest = arg_choice(fcinfo, arg, "start_at",
											  "earliest", "latest") == 1,
						 .start = {START_OLDEST, 0}};
}

Datum
sr_create_consumer(PG_FUNCTION_ARGS)
{
	Stream stream;
	ConsumerOptions options = read_options(fcinfo, 3, 5, 7);

	arg_stream(fcinfo, &stream, STREAM_READ);
	manage_create(&stream, arg_new_name(fcinfo, 1, "consumer"),
				  read_start_at(fcinfo, 2),
				  optional_count(fcinfo, 6, "partitions", MAX_PARTITIONS),
				  &options, arg_flag(fcinfo, 4));
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_alter_consumer(PG_FUNCTION_ARGS)
{
	Call call;
	ConsumerOptions options = read_options(fcinfo, 2, 3, 4);

	begin_call(&call, fcinfo, USE_MANAGE);
	manage_alter(&call.consumer, &options);
	return end_call(&call);
}

Datum
sr_drop_consumer(PG_FUNCTION_ARGS)
{
	Call call;
	char *name = arg_text(fcinfo, 1, "consumer");

	arg_stream(fcinfo, &call.stream, STREAM_OBSERVE);
	if (consumer_open(&call.consumer, &call.stream, name, USE_MANAGE,
					  arg_flag(fcinfo, 2)))
	{
		manage_drop(&call.consumer);
		return end_call(&call);
	}
	ereport(NOTICE,
			(errmsg("consumer \"%s\" of stream \"%s\" does not exist, skipping",
					name, call.stream.name)));
	stream_close(&call.stream);
	PG_RETURN_VOID();
}

Datum
sr_seek(PG_FUNCTION_ARGS)
{
	Call call;
	Destination to = read_start_at(fcinfo, 4);
	int64 old_position;

	begin_call(&call, fcinfo, USE_MANAGE);
	if (!PG_ARGISNULL(2) + !PG_ARGISNULL(3) + !PG_ARGISNULL(4) != 1)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("seek in stream \"%s\" needs one destination",
					call.stream.name),
			 errhint("Give exactly one of after_seq, since and start_at.")));
	if (!PG_ARGISNULL(2))
		to.start = (ReadStart){START_AFTER_SEQ, PG_GETARG_INT64(2)};
	else if (!PG_ARGISNULL(3))
		to.start = (ReadStart){START_SINCE, PG_GETARG_TIMESTAMPTZ(3)};
	old_position = manage_seek(&call.consumer, to);
	end_call(&call);
	PG_RETURN_INT64(old_position);
}

Datum
sr_skip_gap(PG_FUNCTION_ARGS)
{
	Call call;
	int64 lost;

	begin_call(&call, fcinfo, USE_MANAGE);
	lost = manage_skip_gap(&call.consumer);
	end_call(&call);
	PG_RETURN_INT64(lost);
}

Datum
sr_consume(PG_FUNCTION_ARGS)
{
	Call call;
	EventRows rows;
	bool auto_ack = arg_flag(fcinfo, 4);
	Delivery delivery = {
		.max_events = arg_limit(fcinfo, 2, "max_events", DEFAULT_READ_EVENTS),
		.max_bytes = arg_limit(fcinfo, 3, "max_bytes", DEFAULT_READ_BYTES)};

	begin_call(&call, fcinfo, auto_ack ? USE_ACK : USE_CONSUME);
	rows_begin(&rows, fcinfo, &call.stream, 0, &delivery);
	consumer_consume(&call.consumer, &delivery);
	if (auto_ack)
		consumer_ack(&call.consumer, delivery.last_seq);
	return end_call(&call);
}

Datum
sr_ack(PG_FUNCTION_ARGS)
{
	Call call;

	begin_call(&call, fcinfo, USE_ACK);
	if (!PG_ARGISNULL(2))
		consumer_ack(&call.consumer, PG_GETARG_INT64(2));
	return end_call(&call);
}

static int64
lease_usecs(FunctionCallInfo fcinfo)
{
	return arg_usecs(fcinfo, 3, "lease_seconds", MIN_LEASE_SECONDS,
					 DEFAULT_LEASE_SECONDS);
}

/* The rows of a claim, which begin with its lease. */
typedef struct ClaimRows
{
	EventRows rows;
	Lease lease;
	EventSink emit;
} ClaimRows;

static void
emit_claimed(void *sink, const StoredEvent *stored, int64 missed)
{
	ClaimRows *claim = sink;

	result_int64(&claim->rows.result, claim->lease.id);
	result_add(&claim->rows.result, Int32GetDatum(claim->lease.attempt), true);
	claim->emit(&claim->rows, stored, missed);
}

Datum
sr_claim(PG_FUNCTION_ARGS)
{
	Call call;
	ClaimRows claim;
	Delivery delivery = {
		.max_events = arg_limit(fcinfo, 2, "max_events", DEFAULT_CLAIM_EVENTS),
		.max_bytes = DEFAULT_READ_BYTES};

	begin_call(&call, fcinfo, USE_LEASE);
	rows_begin(&claim.rows, fcinfo, &call.stream, 2, &delivery);
	claim.emit = delivery.emit;
	delivery.emit = emit_claimed;
	delivery.sink = &claim;
	claim_events(&call.consumer, lease_usecs(fcinfo), &claim.lease, &delivery);
	return end_call(&call);
}

/* A NULL lease is what an empty claim leaves, and does nothing. */
Datum
sr_ack_lease(PG_FUNCTION_ARGS)
{
	Call call;
	int64 seq = PG_ARGISNULL(3) ? 0 : PG_GETARG_INT64(3);

	begin_call(&call, fcinfo, USE_LEASE);
	if (!PG_ARGISNULL(2))
		lease_ack(&call.consumer, PG_GETARG_INT64(2),
				  PG_ARGISNULL(3) ? NULL : &seq);
	return end_call(&call);
}

Datum
sr_nack(PG_FUNCTION_ARGS)
{
	Call call;

	arg_require(fcinfo, 2, "lease");
	begin_call(&call, fcinfo, USE_LEASE);
	lease_fail(&call.consumer, PG_GETARG_INT64(2),
			   arg_usecs(fcinfo, 3, "retry_seconds", 0, 0),
			   arg_text_or_null(fcinfo, 4));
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

Datum
sr_partition_of(PG_FUNCTION_ARGS)
{
	text *key = PG_GETARG_TEXT_PP(0);

	PG_RETURN_INT32(partition_of_key(
		VARDATA_ANY(key), VARSIZE_ANY_EXHDR(key),
		optional_count(fcinfo, 1, "partitions", MAX_PARTITIONS)));
}
