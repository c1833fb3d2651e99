/*
 * row_json_text.c
 *	  The buffer that a row's JSON goes to, and how text gets into it.
 *
 * The text of a json value is copied as it is, and marked if a JSON stream
 * would refuse it.
 */
#include "postgres.h"

#include "row_json/row_json_text.h"
#include "util/compat.h"
#include "util/json_check.h"

/* Copies bytes, but only enough of a huge value to exceed max_bytes. */
static void
write_bytes(JsonWriter *out, const char *data, size_t bytes)
{
	json_write_bytes(out, data, (int) Min(bytes, (size_t) out->max_bytes + 1));
}

void
json_write_string(JsonWriter *out, const char *string, size_t bytes)
{
	if (out->bare)
		write_bytes(out, string, bytes);
	else
		json_append_string(&out->buf, string, bytes, out->max_bytes);
}

void
json_write_json(JsonWriter *out, const text *json)
{
	int start = out->buf.len;

	write_bytes(out, VARDATA_ANY(json), VARSIZE_ANY_EXHDR(json));
	json_check_written(out, start);
}

/* Sets out->refused if a stream would refuse the JSON from start on. */
void
json_check_written(JsonWriter *out, int start)
{
	const char *json = out->buf.data + start;
	int bytes = out->buf.len - start;

	if (!out->strict)
		return;
	if (out->depth + bytes / 2 <= MAX_JSON_DEPTH &&
		memchr(json, '\\', bytes) == NULL)
		return;
	if (!json_accepts(json, bytes, out->depth))
		out->refused = true;
}

/* In the text from start on, turns 1.50 into 1.5 and 1.00 into 1. */
void
json_trim_fractions(JsonWriter *out, int start)
{
	char *text = out->buf.data;
	int kept = start;
	int next = start;

	while (next < out->buf.len)
	{
		if ((text[kept++] = text[next++]) != '.')
			continue;
		while (next < out->buf.len && isdigit((unsigned char) text[next]))
			text[kept++] = text[next++];
		while (text[kept - 1] == '0')
			kept--;
		if (text[kept - 1] == '.')
			kept--;
	}
	out->buf.len = kept;
}
