/*
 * read.h
 *	  The SQL functions that read by position.
 */
#ifndef SR_READ_H
#define SR_READ_H

#include "api/rows.h"

#define READ_ARGUMENTS 6

/* A call of read or read_batch.  The caller sets the delivery's sink. */
typedef struct ReadCall
{
	Stream stream;
	View view;
	Delivery delivery;
	DeliveryCursor cursor;
} ReadCall;

extern PGDLLEXPORT Datum sr_read(PG_FUNCTION_ARGS);
extern PGDLLEXPORT Datum sr_read_batch(PG_FUNCTION_ARGS);

extern void read_begin(ReadCall *call, FunctionCallInfo fcinfo);
extern void read_batch_columns(FunctionCallInfo fcinfo, Output *result);

#endif
