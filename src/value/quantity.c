/*
 * quantity.c
 *	  Sizes, counts and durations as people type them.
 *
 * These are the input functions of three types that are int8 and float8 in all
 * else.  So a function that takes one reads a plain number, and a number that a
 * driver sends is not parsed at all.  The parsers are the server's own.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/numeric.h"

PG_FUNCTION_INFO_V1(sr_bytes_in);
PG_FUNCTION_INFO_V1(sr_count_in);
PG_FUNCTION_INFO_V1(sr_seconds_in);

static Datum
parse_as(PGFunction input, const char *text)
{
	return DirectFunctionCall3(input, CStringGetDatum(text),
							   ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1));
}

/* 65536, 1e6 or 64MB. */
Datum
sr_bytes_in(PG_FUNCTION_ARGS)
{
	return DirectFunctionCall1(pg_size_bytes,
							   CStringGetTextDatum(PG_GETARG_CSTRING(0)));
}

/* The server's own error would name the type numeric, and give no advice. */
static Datum
parse_count(const char *text)
{
	char *end;

	(void) strtod(text, &end);
	if (end == text || end[strspn(end, " \t\n\r")] != '\0')
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
			 errmsg("invalid count \"%s\"", text),
			 errhint(
				 "Write it as in 10000 or 1e4. To remove a stream's bound, use alter_stream with reset => '{max_events}'.")));
	return parse_as(numeric_in, text);
}

/* 1000 or 1e6. */
Datum
sr_count_in(PG_FUNCTION_ARGS)
{
	Datum number = parse_count(PG_GETARG_CSTRING(0));
	Datum whole = DirectFunctionCall1(numeric_int8, number);

	if (!DatumGetBool(DirectFunctionCall2(
			numeric_eq, number,
			NumericGetDatum(int64_to_numeric(DatumGetInt64(whole))))))
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("count \"%s\" is not a whole number",
							   PG_GETARG_CSTRING(0)),
						errhint("Round it, for example with ceil().")));
	return whole;
}

/* A number of seconds, or an interval, in which a month has 30 days. */
Datum
sr_seconds_in(PG_FUNCTION_ARGS)
{
	const char *text = PG_GETARG_CSTRING(0);
	double seconds;

	if (parse_real(text, &seconds, 0, NULL) || pg_strcasecmp(text, "NaN") == 0)
		return parse_as(float8in, text);
	return DirectFunctionCall2(interval_part, CStringGetTextDatum("epoch"),
							   parse_as(interval_in, text));
}
