/*
 * args.c
 *	  Checking the arguments of SQL functions, and building their results.
 *
 * No function that acts on a stream is strict: a NULL name or payload is an
 * error, and a NULL option means its default.
 */
#include "postgres.h"

#include <math.h>

#include "funcapi.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"
#include "value/args.h"

void
arg_require(FunctionCallInfo fcinfo, int arg, const char *name)
{
	if (PG_ARGISNULL(arg))
		ereport(ERROR,
				(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				 errmsg("%s must not be null", name),
				 errhint("Nothing was done. Give a value, or skip the call.")));
}

char *
arg_text(FunctionCallInfo fcinfo, int arg, const char *name)
{
	arg_require(fcinfo, arg, name);
	return text_to_cstring(PG_GETARG_TEXT_PP(arg));
}

char *
arg_text_or_null(FunctionCallInfo fcinfo, int arg)
{
	return PG_ARGISNULL(arg) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(arg));
}

/* The name of a stream or consumer to create. */
char *
arg_new_name(FunctionCallInfo fcinfo, int arg, const char *name)
{
	char *text = arg_text(fcinfo, arg, name);
	size_t bytes = strlen(text);

	if (bytes == 0 || bytes >= NAMEDATALEN)
		ereport(
			ERROR,
			(errcode(bytes == 0 ? ERRCODE_INVALID_NAME : ERRCODE_NAME_TOO_LONG),
			 errmsg("%s name has %zu bytes", name, bytes),
			 errhint("Choose a name of 1 to %d bytes.", NAMEDATALEN - 1)));
	return text;
}

bool
arg_flag(FunctionCallInfo fcinfo, int arg)
{
	return !PG_ARGISNULL(arg) && PG_GETARG_BOOL(arg);
}

int64
arg_in_range(int64 value, const char *name, int64 min, int64 max)
{
	if (value < min || value > max)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("invalid value %lld for %s", (long long) value, name),
			 max == PG_INT64_MAX
				 ? errhint("Give a number of at least %lld.", (long long) min)
				 : errhint("Give a number from %lld to %lld.", (long long) min,
						   (long long) max)));
	return value;
}

int64
arg_limit(FunctionCallInfo fcinfo, int arg, const char *name, int64 if_null)
{
	return PG_ARGISNULL(arg)
			   ? if_null
			   : arg_in_range(PG_GETARG_INT64(arg), name, 1, PG_INT64_MAX);
}

/* An argument in seconds, as microseconds.  It is capped at MAX_SECONDS. */
int64
arg_usecs(FunctionCallInfo fcinfo, int arg, const char *name,
		  double min_seconds, double if_null)
{
	double seconds = PG_ARGISNULL(arg) ? if_null : PG_GETARG_FLOAT8(arg);

	if (isnan(seconds) || seconds < min_seconds)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("invalid value %g for %s", seconds, name),
						errhint("Give a number of at least %g.", min_seconds)));
	return (int64) (Min(seconds, MAX_SECONDS) * USECS_PER_SEC);
}

/* 0 for the first word, 1 for the second, and -1 for NULL. */
int
arg_choice(FunctionCallInfo fcinfo, int arg, const char *name,
		   const char *first, const char *second)
{
	char *word = arg_text_or_null(fcinfo, arg);

	if (word == NULL)
		return -1;
	if (pg_strcasecmp(word, first) != 0 && pg_strcasecmp(word, second) != 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("invalid value \"%s\" for %s", word, name),
						errhint("Choose %s or %s.", first, second)));
	return pg_strcasecmp(word, second) == 0;
}

/* Open the stream that the first argument names. */
void
arg_stream(FunctionCallInfo fcinfo, Stream *stream, StreamAccess access)
{
	stream_open(stream, arg_text(fcinfo, 0, "stream"), access);
}

void
result_begin_set(Output *result, FunctionCallInfo fcinfo)
{
	ReturnSetInfo *info = (ReturnSetInfo *) fcinfo->resultinfo;

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	result->store = info->setResult;
	result->desc = info->setDesc;
	result->columns = 0;
}

void
result_begin_row(Output *result, FunctionCallInfo fcinfo)
{
	ReturnSetInfo *info = (ReturnSetInfo *) fcinfo->resultinfo;

	/* In FROM the executor has worked the row type out already. */
	if (info != NULL && IsA(info, ReturnSetInfo) && info->expectedDesc != NULL)
		result->desc = CreateTupleDescCopy(info->expectedDesc);
	else if (get_call_result_type(fcinfo, NULL, &result->desc) !=
			 TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	BlessTupleDesc(result->desc);
	result->store = NULL;
	result->columns = 0;
}

void
result_text(Output *result, const char *text)
{
	result_add(result, text ? CStringGetTextDatum(text) : (Datum) 0,
			   text != NULL);
}

void
result_interval(Output *result, double usecs, bool present)
{
	Interval *interval = palloc0(sizeof(Interval));

	interval->time =
		present ? (int64) Max(0, Min(usecs, MAX_SECONDS * USECS_PER_SEC)) : 0;
	result_add(result, IntervalPGetDatum(interval), present);
}

/* Ends a row, and returns the Datum that the SQL function should return. */
Datum
result_end_row(Output *result)
{
	if (result->columns != result->desc->natts)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "the stream_ring library does not match the extension's SQL"),
			 errhint("Run ALTER EXTENSION stream_ring UPDATE.")));
	result->columns = 0;
	if (result->store == NULL)
		return HeapTupleGetDatum(
			heap_form_tuple(result->desc, result->values, result->nulls));
	tuplestore_putvalues(result->store, result->desc, result->values,
						 result->nulls);
	return (Datum) 0;
}
