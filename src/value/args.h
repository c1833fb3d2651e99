/*
 * args.h
 *	  Checking the arguments of SQL functions, and building their results.
 */
#ifndef SR_VALUE_ARGS_H
#define SR_VALUE_ARGS_H

#include "catalog/open.h"
#include "fmgr.h"
#include "utils/tuplestore.h"

#define MAX_RESULT_COLUMNS 64

/* Rows being returned, each built from left to right. */
typedef struct Output
{
	Tuplestorestate *store; /* NULL if the function returns one row */
	TupleDesc desc;
	int columns;
	Datum values[MAX_RESULT_COLUMNS];
	bool nulls[MAX_RESULT_COLUMNS];
} Output;

extern void arg_require(FunctionCallInfo fcinfo, int arg, const char *name);
extern char *arg_text(FunctionCallInfo fcinfo, int arg, const char *name);
extern char *arg_text_or_null(FunctionCallInfo fcinfo, int arg);
extern char *arg_new_name(FunctionCallInfo fcinfo, int arg, const char *name);
extern bool arg_flag(FunctionCallInfo fcinfo, int arg);
extern int64 arg_in_range(int64 value, const char *name, int64 min, int64 max);
extern int64 arg_limit(FunctionCallInfo fcinfo, int arg, const char *name,
					   int64 if_null);
extern int64 arg_usecs(FunctionCallInfo fcinfo, int arg, const char *name,
					   double min_seconds, double if_null);
extern int arg_choice(FunctionCallInfo fcinfo, int arg, const char *name,
					  const char *first, const char *second);
extern void arg_stream(FunctionCallInfo fcinfo, Stream *stream,
					   StreamAccess access);

extern void result_begin_set(Output *result, FunctionCallInfo fcinfo);
extern void result_begin_row(Output *result, FunctionCallInfo fcinfo);
extern void result_text(Output *result, const char *text);
extern void result_interval(Output *result, double usecs, bool present);
extern Datum result_end_row(Output *result);

static inline void
result_add(Output *result, Datum value, bool present)
{
	Assert(result->columns < MAX_RESULT_COLUMNS);
	result->values[result->columns] = value;
	result->nulls[result->columns++] = !present;
}

static inline void
result_int64(Output *result, int64 value)
{
	result_add(result, Int64GetDatum(value), true);
}

/* Zero stands for NULL.  Also takes timestamps. */
static inline void
result_nonzero(Output *result, int64 value)
{
	result_add(result, Int64GetDatum(value), value != 0);
}

#endif
