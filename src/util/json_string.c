/*
 * json_string.c
 *	  Writing text as a JSON string.
 *
 * The result is that of the server's escape_json, which needs a terminator,
 * and before PostgreSQL 18 copies one byte at a time.
 */
#include "postgres.h"

#include "util/json_string.h"

#define MAX_ESCAPE_BYTES 6

static int
write_escape(unsigned char c, char *out)
{
	static const char short_forms['\\' + 1] = {
		['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r',
		['\t'] = 't', ['"'] = '"',	['\\'] = '\\'};

	if (short_forms[c] == '\0')
		return snprintf(out, MAX_ESCAPE_BYTES + 1, "\\u%04x", c);
	out[0] = '\\';
	out[1] = short_forms[c];
	return 2;
}

/*
 * Append a string, with its quotes but no terminator.  It may be cut short
 * once the buffer is longer than max_length.
 */
void
json_append_string(StringInfo json, const char *string, size_t bytes,
				   int max_length)
{
	const char *end = string + Min(bytes, (size_t) max_length + 1);

	*json_reserve(json, 2) = '"';
	json->len++;
	while (string < end && json->len <= max_length)
	{
		int run = (int) (json_skip_plain(string, end) - string);

		memcpy(json_reserve(json, run + MAX_ESCAPE_BYTES + 1), string, run);
		json->len += run;
		string += run;
		if (string < end)
			json->len += write_escape(*string++, json->data + json->len);
	}
	json->data[json->len++] = '"';
}
