/*
 * row_json.h
 *	  Rows as JSON, from formats that are worked out once.
 */
#ifndef SR_ROW_JSON_ROW_JSON_H
#define SR_ROW_JSON_ROW_JSON_H

#include "access/tupdesc.h"
#include "nodes/pg_list.h"
#include "row_json/row_json_text.h"

/* How to write some of a row's columns, in a given order. */
typedef struct RowFormat RowFormat;

/* A row's columns, indexed by attribute number less one. */
typedef struct RowValues
{
	Datum *values;
	bool *nulls;
} RowValues;

typedef enum RowStyle
{
	ROW_AS_JSON, /* as to_json writes it */
	ROW_AS_TEXT, /* each value as a string, in its type's text form */
	ROW_AS_KEY	 /* as to_json, but equal values read the same */
} RowStyle;

extern RowFormat *row_format_create(TupleDesc desc, List *attnums,
									RowStyle style, List **relids);

extern void json_write_row(JsonWriter *out, RowFormat *format, RowValues row,
						   const bool *wanted, List **stringified);
extern bool json_write_key(JsonWriter *out, RowFormat *format, RowValues row);
extern struct varlena *row_to_flat_jsonb(RowFormat *format, RowValues row,
										 int max_bytes);

#endif
