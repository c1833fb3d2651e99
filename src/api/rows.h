/*
 * rows.h
 *	  Events as rows.
 */
#ifndef SR_ROWS_H
#define SR_ROWS_H

#include "api/args.h"
#include "stream/claim.h"

/* Holds the key and payload of one row at a time. */
typedef struct RowSpace
{
	StringInfoData key;
	StringInfoData payload;
} RowSpace;

/* A sink that returns events from a set-returning function. */
typedef struct EventRows
{
	Output result;
	RowSpace space;
	const Lease *lease; /* if given, two more columns come first */
} EventRows;

extern void rows_init_space(RowSpace *space);
extern void rows_fill(RowSpace *space, const Reader *reader, Datum *values,
					  bool *nulls);
extern void rows_check_type(const Stream *stream, TupleDesc desc);
extern void rows_begin(EventRows *rows, FunctionCallInfo fcinfo,
					   const Stream *stream, const Lease *lease,
					   Delivery *delivery);

#endif
