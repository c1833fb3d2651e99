/*
 * read.h
 *	  The SQL functions that read by position.
 */
#ifndef SR_FUNCTIONS_READ_H
#define SR_FUNCTIONS_READ_H

#include "value/event_rows.h"

#define READ_ARGUMENTS 10

/* A call of read or read_batch.  The caller sets the delivery's sink. */
typedef struct ReadCall
{
	Stream stream;
	ReadStart start;
	bool skip_gaps;
	StateCopy copy;
	Delivery delivery;
	DeliveryCursor cursor;
} ReadCall;

extern PGDLLEXPORT Datum sr_read(PG_FUNCTION_ARGS);
extern PGDLLEXPORT Datum sr_read_batch(PG_FUNCTION_ARGS);

/* caller is the function call, or the plan node that stands in for it. */
extern void read_open(ReadCall *call, FunctionCallInfo fcinfo,
					  const Node *caller);
extern void read_begin(ReadCall *call);
extern void read_batch_columns(FunctionCallInfo fcinfo, const Node *caller,
							   Output *result);

#endif
