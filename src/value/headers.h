/*
 * headers.h
 *	  Turning SQL values into headers, and into filters.
 */
#ifndef SR_VALUE_HEADERS_H
#define SR_VALUE_HEADERS_H

#include "read/filter.h"
#include "value/payload.h"

extern void headers_from_jsonb(const char *stream, Datum jsonb, Event *event);
extern void headers_from_dump(const char *stream, Datum jsonb, Event *event);
extern void headers_from_argument(const char *stream, FunctionCallInfo fcinfo,
								  int arg, Event *events, int count,
								  bool batch);
extern Jsonb *headers_wanted(const char *stream, FunctionCallInfo fcinfo,
							 int arg);
extern int headers_keys_wanted(const char *stream, FunctionCallInfo fcinfo,
							   int arg, FilterKey **keys);
extern Filter *headers_filter_from_arguments(const char *stream,
											 FunctionCallInfo fcinfo,
											 int keys_arg);

#endif
