/*
 * consumers.c
 *	  The SQL functions that manage consumers, and those for plain ones.
 */
#include "postgres.h"

#include "consumer/manage.h"
#include "consumer/plain.h"
#include "consumer/selection.h"
#include "functions/consumer_call.h"
#include "functions/early_stop.h"
#include "util/compat.h"
#include "value/event_rows.h"
#include "value/headers.h"
#include "value/label.h"

PG_FUNCTION_INFO_V1(sr_create_consumer);
PG_FUNCTION_INFO_V1(sr_alter_consumer);
PG_FUNCTION_INFO_V1(sr_drop_consumer);
PG_FUNCTION_INFO_V1(sr_seek);
PG_FUNCTION_INFO_V1(sr_skip_gap);
PG_FUNCTION_INFO_V1(sr_consume);
PG_FUNCTION_INFO_V1(sr_ack);

/* Where create_consumer and alter_consumer have the arguments that differ. */
typedef struct OptionArguments
{
	int on_gap;
	int owner;
	int partitions;
	int max_attempts; /* followed by dead_letter */
	int paused; /* followed by the backoffs, hold_bytes and the handler's two */
} OptionArguments;

/* Add a bigint argument to settings, unless it is null. */
static void
add_count(StringInfo settings, FunctionCallInfo fcinfo, int arg,
		  const char *name)
{
	if (!PG_ARGISNULL(arg))
		appendStringInfo(settings, " %s=%lld", name,
						 (long long) PG_GETARG_INT64(arg));
}

/* Add an argument in seconds to settings, unless it is null. */
static void
add_seconds(StringInfo settings, FunctionCallInfo fcinfo, int arg,
			const char *name)
{
	if (!PG_ARGISNULL(arg))
		appendStringInfo(settings, " %s=%.15g", name, PG_GETARG_FLOAT8(arg));
}

/* The options of create_consumer or alter_consumer. */
static ConsumerOptions
read_options(FunctionCallInfo fcinfo, OptionArguments at)
{
	int on_gap = arg_choice(fcinfo, at.on_gap, "on_gap", "error", "skip");
	ConsumerOptions options = {
		.backoff = !PG_ARGISNULL(at.paused + 1),
		.max_backoff = !PG_ARGISNULL(at.paused + 2),
		.owner = arg_text_or_null(fcinfo, at.owner),
		.dead_letter = arg_text_or_null(fcinfo, at.max_attempts + 1),
		.handler = arg_text_or_null(fcinfo, at.paused + 4)};
	StringInfoData settings;

	initStringInfo(&settings);
	add_count(&settings, fcinfo, at.partitions, "partitions");
	add_count(&settings, fcinfo, at.max_attempts, "max_attempts");
	add_seconds(&settings, fcinfo, at.paused + 1, "backoff_seconds");
	add_seconds(&settings, fcinfo, at.paused + 2, "max_backoff_seconds");
	add_count(&settings, fcinfo, at.paused + 3, "hold_bytes");
	add_seconds(&settings, fcinfo, at.paused + 5, "handler_timeout_seconds");
	options.any_shared = settings.len > 0 || options.dead_letter != NULL ||
						 options.handler != NULL;
	if (on_gap >= 0)
		appendStringInfo(&settings, " skip_gaps=%d", on_gap);
	if (!PG_ARGISNULL(at.paused))
		appendStringInfo(&settings, " paused=%d", PG_GETARG_BOOL(at.paused));
	options.settings = settings.data;
	return options;
}

/* The argument start_at. */
static Destination
read_start_at(FunctionCallInfo fcinfo, int arg)
{
	return (Destination){.latest = arg_choice(fcinfo, arg, "start_at",
											  "earliest", "latest") == 1,
						 .start = {START_OLDEST, 0}};
}

/* The arguments headers, tables and ops, which older releases' SQL lacks. */
static char *
read_filter(FunctionCallInfo fcinfo, const char *stream, int arg)
{
	List *tables = NIL;
	List *ops = NIL;

	if (arg >= PG_NARGS())
		return NULL;
	if (!PG_ARGISNULL(arg + 1))
		tables = label_names(stream, (Value){PG_GETARG_DATUM(arg + 1), TEXTOID},
							 "tables");
	if (!PG_ARGISNULL(arg + 2))
		ops = label_names(
			stream, (Value){PG_GETARG_DATUM(arg + 2), TEXTARRAYOID}, "ops");
	return selection_compose(headers_wanted(stream, fcinfo, arg), tables, ops);
}

Datum
sr_create_consumer(PG_FUNCTION_ARGS)
{
	Stream stream;
	ConsumerOptions options =
		read_options(fcinfo, (OptionArguments){.on_gap = 3,
											   .owner = 5,
											   .partitions = 6,
											   .max_attempts = 7,
											   .paused = 9});

	arg_stream(fcinfo, &stream, STREAM_READ);
	options.filter = read_filter(fcinfo, stream.name, 15);
	manage_create(&stream, arg_new_name(fcinfo, 1, "consumer"),
				  read_start_at(fcinfo, 2), &options, arg_flag(fcinfo, 4));
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_alter_consumer(PG_FUNCTION_ARGS)
{
	Call call;
	ConsumerOptions options =
		read_options(fcinfo, (OptionArguments){.on_gap = 2,
											   .owner = 3,
											   .max_attempts = 4,
											   .partitions = 6,
											   .paused = 7});

	begin_call(&call, fcinfo, USE_ALTER);
	manage_alter(&call.consumer, &options);
	return end_call(&call);
}

Datum
sr_drop_consumer(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 1, "consumer");
	Definition def;
	Stream stream;

	arg_stream(fcinfo, &stream, STREAM_OBSERVE);
	if (consumer_find(&stream, name, USE_MANAGE, arg_flag(fcinfo, 2), &def))
		manage_drop(&def);
	else
		ereport(
			NOTICE,
			(errmsg("consumer \"%s\" of stream \"%s\" does not exist, skipping",
					name, stream.name)));
	stream_close(&stream);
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
		to.start = (ReadStart){START_SINCE, PG_GETARG_INT64(3)};
	old_position = manage_seek(&call.consumer, to);
	end_call(&call);
	PG_RETURN_INT64(old_position);
}

Datum
sr_skip_gap(PG_FUNCTION_ARGS)
{
	Call call;
	int64 lost;

	begin_call(&call, fcinfo, USE_REPAIR);
	plain_pass_to_next(&call.consumer);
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
		.max_bytes = arg_limit(fcinfo, 3, "max_bytes", DEFAULT_READ_BYTES),
		.whole_transactions = arg_flag(fcinfo, 5)};

	if (auto_ack)
	{
		int64 limit = early_stop_limit(fcinfo);

		delivery.max_events = Min(delivery.max_events, limit);
	}
	begin_call(&call, fcinfo, auto_ack ? USE_ACK : USE_CONSUME);
	rows_begin(&rows, fcinfo, &call.stream, 0, &delivery);
	plain_consume(&call.consumer, &delivery, auto_ack);
	if (auto_ack)
		early_stop_acknowledged(fcinfo, call.consumer.def.name,
								delivery.events);
	return end_call(&call);
}

Datum
sr_ack(PG_FUNCTION_ARGS)
{
	Call call;

	begin_call(&call, fcinfo, USE_ACK);
	if (!PG_ARGISNULL(2))
		plain_ack(&call.consumer, PG_GETARG_INT64(2));
	return end_call(&call);
}
