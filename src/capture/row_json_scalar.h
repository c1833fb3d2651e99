/*
 * row_json_scalar.h
 *	  JSON for values that have no parts.
 */
#ifndef SR_CAPTURE_ROW_JSON_SCALAR_H
#define SR_CAPTURE_ROW_JSON_SCALAR_H

#include "fmgr.h"

#include "capture/row_json_text.h"

typedef enum ScalarKind
{
	SCALAR_BOOL,
	SCALAR_INT2,
	SCALAR_INT4,
	SCALAR_INT8,
	SCALAR_FLOAT4,
	SCALAR_FLOAT8,
	SCALAR_NUMERIC,
	SCALAR_MONEY,
	SCALAR_TEXT,
	SCALAR_BYTEA,
	SCALAR_UUID,
	SCALAR_DATETIME,
	SCALAR_JSON,
	SCALAR_JSONB,
	SCALAR_CAST,  /* function is a cast to json */
	SCALAR_OUTPUT /* function is the type's output function */
} ScalarKind;

typedef struct ScalarFormat
{
	ScalarKind kind;
	Oid type;
	FmgrInfo function;
	int settings; /* the SETTINGS_ groups that function may consult */
} ScalarFormat;

extern void scalar_format_init(ScalarFormat *format, Oid base_type);
extern void json_write_scalar(JsonWriter *out, ScalarFormat *format,
							  Datum value);

#endif
