/*
 * event_rows.h
 *	  Events as rows.
 */
#ifndef SR_VALUE_EVENT_ROWS_H
#define SR_VALUE_EVENT_ROWS_H

#include "read/deliver.h"
#include "value/args.h"

/* Functions return "missed" between the leading and the trailing columns. */
#define LEADING_COLUMNS Anum_stream_payload
#define TRAILING_COLUMNS (Natts_stream - LEADING_COLUMNS)

/* Holds the key and payload of one row at a time. */
typedef struct RowSpace
{
	StringInfoData key;
	StringInfoData payload;
	StringInfoData headers;
} RowSpace;

/* A sink that returns events from a set-returning function. */
typedef struct EventRows
{
	Output result;
	RowSpace space;
	int leading; /* columns before the event's, which keep their values */
} EventRows;

extern void rows_init_space(RowSpace *space);
extern void rows_fill(RowSpace *space, const StoredEvent *stored, Datum *values,
					  bool *nulls);
extern void rows_fill_trailing(RowSpace *space, const StoredEvent *stored,
							   Datum *values, bool *nulls);
extern void rows_check_type(const Stream *stream, TupleDesc desc, int leading);
extern void rows_begin(EventRows *rows, FunctionCallInfo fcinfo,
					   const Stream *stream, int leading, Delivery *delivery);

#endif
