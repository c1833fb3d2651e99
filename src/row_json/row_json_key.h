/*
 * row_json_key.h
 *	  One spelling for values that a key takes to be equal.
 */
#ifndef SR_ROW_JSON_ROW_JSON_KEY_H
#define SR_ROW_JSON_ROW_JSON_KEY_H

#include "row_json/row_json_scalar.h"

extern void key_spelling_init(ScalarFormat *format, int32 typmod,
							  Oid collation);
extern void json_write_key_scalar(JsonWriter *out, ScalarFormat *format,
								  Datum value);

#endif
