/*
 * row_json.h
 *	  Rows as JSON, from formats that are worked out once.
 */
#ifndef SR_CAPTURE_ROW_JSON_H
#define SR_CAPTURE_ROW_JSON_H

#include "access/tupdesc.h"
#include "nodes/pg_list.h"

#include "capture/row_json_text.h"

/* How to write some of a row's columns, in a given order. */
typedef struct RowFormat RowFormat;

/* A row's columns, indexed by attribute number less one. */
typedef struct RowValues
{
	Datum *values;
	bool *nulls;
} RowValues;

extern RowFormat *row_format_create(TupleDesc desc, List *attnums,
									List **relids);

extern void json_write_row(JsonWriter *out, RowFormat *format, RowValues row,
						   List **stringified);
extern bool json_write_key(JsonWriter *out, RowFormat *format, RowValues row);

#endif
