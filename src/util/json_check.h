/*
 * json_check.h
 *	  Deciding what a JSON stream accepts.
 */
#ifndef SR_UTIL_JSON_CHECK_H
#define SR_UTIL_JSON_CHECK_H

#include "format/event.h"

#define MAX_JSON_DEPTH 1000

extern bool json_accepts(const char *json, size_t bytes, int depth);
extern void json_check(const char *json, size_t bytes, const char *stream);
extern bool json_is_array(const char *json, size_t bytes);
extern int json_split_array(const char *json, size_t bytes, const char *name,
							const char *stream, Event **events);

#endif
