/*
 * row_json_text.h
 *	  The buffer that a row's JSON goes to, and how text gets into it.
 */
#ifndef SR_ROW_JSON_ROW_JSON_TEXT_H
#define SR_ROW_JSON_ROW_JSON_TEXT_H

#include "util/json_string.h"

/* Where values are written, and in which form. */
typedef struct JsonWriter
{
	StringInfoData buf; /* not terminated */

	/*
	 * Once buf is longer than this the caller has no use for it, so values may
	 * be cut short.  That keeps a huge row clear of the allocation limit.
	 */
	int max_bytes;

	bool bare; /* write a string as ->> returns it: no quotes, no escapes */
	bool utc;  /* for keys and headers: ignore the session's zone and rights */
	bool strict;	  /* write only what a JSON stream accepts */
	bool refused;	  /* strict was set, and a json value broke it */
	bool cast_failed; /* a cast to json could not convert a value */
	int depth;		  /* objects and arrays now open */
} JsonWriter;

static inline void
json_write_char(JsonWriter *out, char c)
{
	*json_reserve(&out->buf, 1) = c;
	out->buf.len++;
}

static inline void
json_write_bytes(JsonWriter *out, const char *data, int bytes)
{
	memcpy(json_reserve(&out->buf, bytes), data, bytes);
	out->buf.len += bytes;
}

static inline void
json_write_text(JsonWriter *out, const char *text)
{
	json_write_bytes(out, text, (int) strlen(text));
}

static inline void
json_open_level(JsonWriter *out, char bracket)
{
	json_write_char(out, bracket);
	out->depth++;
}

static inline void
json_close_level(JsonWriter *out, char bracket)
{
	json_write_char(out, bracket);
	out->depth--;
}

static inline bool
json_writer_overflowed(const JsonWriter *out)
{
	return out->buf.len > out->max_bytes;
}

extern void json_write_string(JsonWriter *out, const char *string,
							  size_t bytes);
extern void json_write_json(JsonWriter *out, const text *json);
extern void json_check_written(JsonWriter *out, int start);
extern void json_trim_fractions(JsonWriter *out, int start);

#endif
