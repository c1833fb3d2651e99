/*
 * row_json_time.h
 *	  Dates and timestamps as to_json writes them.
 */
#ifndef SR_ROW_JSON_ROW_JSON_TIME_H
#define SR_ROW_JSON_ROW_JSON_TIME_H

#include "row_json/row_json_text.h"

extern void json_write_time(JsonWriter *out, Datum value, Oid type);

#endif
