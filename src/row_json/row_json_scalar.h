/*
 * row_json_scalar.h
 *	  JSON for values that have no parts.
 */
#ifndef SR_ROW_JSON_ROW_JSON_SCALAR_H
#define SR_ROW_JSON_ROW_JSON_SCALAR_H

#include "fmgr.h"
#include "row_json/row_json_text.h"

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
	SCALAR_CAST,  /* through the type's cast to json */
	SCALAR_OUTPUT /* through its output function */
} ScalarKind;

#define ScalarKindIsNumber(kind) \
	((kind) >= SCALAR_INT2 && (kind) <= SCALAR_NUMERIC)

/* What makes equal values read the same in a key; see row_json_key.c. */
typedef enum KeySpelling
{
	SPELL_AS_IS,
	SPELL_TRIMMED, /* no zeros at the end of a fraction */
	SPELL_JSONB,   /* each number inside is trimmed */
	SPELL_UNPADDED,
	SPELL_LOWER,
	SPELL_UNSIGNED_ZERO,
	SPELL_JUSTIFIED,
	SPELL_HASH
} KeySpelling;

typedef struct ScalarFormat
{
	ScalarKind kind;
	Oid type;
	FmgrInfo output; /* for SCALAR_OUTPUT and SCALAR_CAST */
	FmgrInfo cast;
	int settings; /* the SETTINGS_ groups that those may consult */
	KeySpelling spelling;
	Oid collation; /* for SPELL_HASH */
} ScalarFormat;

extern void scalar_format_init(ScalarFormat *format, Oid base_type);
extern void scalar_format_init_text(ScalarFormat *format, Oid type);
extern void json_write_scalar(JsonWriter *out, ScalarFormat *format,
							  Datum value);

#endif
