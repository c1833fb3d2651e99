/*
 * row_json_numeric.h
 *	  Values of type numeric, and of type jsonb, which holds them.
 */
#ifndef SR_ROW_JSON_ROW_JSON_NUMERIC_H
#define SR_ROW_JSON_ROW_JSON_NUMERIC_H

#include "row_json/row_json_text.h"
#include "utils/jsonb.h"

extern void json_write_numeric(JsonWriter *out, const struct varlena *number,
							   bool trim);
extern void json_write_jsonb(JsonWriter *out, JsonbContainer *container,
							 bool trim);

#endif
