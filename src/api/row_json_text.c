/*
 * row_json_text.c
 *	  The buffer that a row's JSON goes to, and how text gets into it.
 *
 * Strings are escaped exactly as the server's escape_json does it, but need no
 * terminator and are copied in runs.  The text of a json value is copied as it
 * is, and marked if a JSON stream would refuse it.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "mb/pg_wchar.h"

#include "api/json.h"
#include "api/row_json_text.h"
#include "compat.h"

#define EACH_BYTE(byte) (UINT64CONST(0x0101010101010101) * (byte))

static inline bool
byte_needs_escape(unsigned char c)
{
	return c < ' ' || c == '"' || c == '\\';
}

/* Subtracting n from a byte under 0x80 sets its high bit only if it is below n.
 */
static inline bool
word_needs_escape(uint64 word)
{
	uint64 control = word - EACH_BYTE(' ');
	uint64 quote = (word ^ EACH_BYTE('"')) - EACH_BYTE(1);
	uint64 backslash = (word ^ EACH_BYTE('\\')) - EACH_BYTE(1);

	return ((control | quote | backslash) & ~word & EACH_BYTE(0x80)) != 0;
}

/* How many leading bytes need no escape. */
static size_t
plain_bytes(const char *string, size_t bytes)
{
	size_t plain = 0;

	for (; plain + sizeof(uint64) <= bytes; plain += sizeof(uint64))
	{
		uint64 word;

		memcpy(&word, string + plain, sizeof(word));
		if (word_needs_escape(word))
			break;
	}
	while (plain < bytes && !byte_needs_escape(string[plain]))
		plain++;
	return plain;
}

static void
write_escape(JsonWriter *out, unsigned char c)
{
	static const char short_forms['\\' + 1] = {
		['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r',
		['\t'] = 't', ['"'] = '"',	['\\'] = '\\'};

	if (short_forms[c] != '\0')
	{
		json_write_char(out, '\\');
		json_write_char(out, short_forms[c]);
	}
	else
		appendStringInfo(&out->buf, "\\u%04x", c);
}

/* Copies bytes, but no more than it takes to overflow. */
static void
write_bytes(JsonWriter *out, const char *data, size_t bytes)
{
	appendBinaryStringInfo(&out->buf, data,
						   (int) Min(bytes, (size_t) out->max_bytes + 1));
}

void
json_write_string(JsonWriter *out, const char *string, size_t bytes)
{
	if (out->bare)
	{
		write_bytes(out, string, bytes);
		return;
	}

	json_write_char(out, '"');
	while (bytes > 0 && !json_writer_overflowed(out))
	{
		size_t run = plain_bytes(string, bytes);

		if (run > 0)
			write_bytes(out, string, run);
		else
			write_escape(out, string[run++]);
		string += run;
		bytes -= run;
	}
	json_write_char(out, '"');
}

void
json_write_json(JsonWriter *out, const text *json)
{
	int start = out->buf.len;

	write_bytes(out, VARDATA_ANY(json), VARSIZE_ANY_EXHDR(json));
	json_check_written(out, start);
}

/* The value of the \u escape at p, or -1 if there is none. */
static int
unicode_escape_at(const char *p, const char *end)
{
	char digits[5] = {0};

	if (end - p < 6 || p[0] != '\\' || p[1] != 'u')
		return -1;
	memcpy(digits, p + 2, 4);
	return (int) strtol(digits, NULL, 16);
}

/* Whether the database's encoding has this character, as ->> needs it to. */
static bool
encoding_has(pg_wchar code)
{
	int encoding = GetDatabaseEncoding();
	unsigned char utf8[MAX_MULTIBYTE_CHAR_LEN + 1] = {0};
	unsigned char converted[MAX_MULTIBYTE_CHAR_LEN * MAX_CONVERSION_GROWTH + 1];
	Oid conversion;
	int bytes;

	if (code <= 0x7F || encoding == PG_UTF8)
		return true;
	conversion = FindDefaultConversionProc(PG_UTF8, encoding);
	if (!OidIsValid(conversion))
		return false;
	bytes = pg_utf_mblen(unicode_to_utf8(code, utf8));
	return pg_do_encoding_conversion_buf(conversion, PG_UTF8, encoding, utf8,
										 bytes, converted, sizeof(converted),
										 true) == bytes;
}

/* Passes all but the last byte of the escape at p, or returns NULL. */
static const char *
skip_accepted_escape(const char *p, const char *end)
{
	int code = unicode_escape_at(p, end);

	if (code < 0)
		return p + 1;
	if (code == 0 || is_utf16_surrogate_second(code))
		return NULL;
	if (is_utf16_surrogate_first(code))
	{
		int second = unicode_escape_at(p += 6, end);

		if (!is_utf16_surrogate_second(second))
			return NULL;
		code = (int) surrogate_pair_to_codepoint(code, second);
	}
	return encoding_has(code) ? p + 5 : NULL;
}

/* Whether a JSON stream takes this valid JSON, nested in depth levels. */
static bool
stream_accepts(const char *p, const char *end, int depth)
{
	bool in_string = false;

	for (; p < end; p++)
	{
		if (*p == '\\')
		{
			p = skip_accepted_escape(p, end);
			if (p == NULL)
				return false;
		}
		else if (*p == '"')
			in_string = !in_string;
		else if (in_string)
			continue;
		else if (*p == ']' || *p == '}')
			depth--;
		else if ((*p == '[' || *p == '{') && ++depth > MAX_JSON_DEPTH)
			return false;
	}
	return true;
}

/* Sets refused if the valid JSON written from start on breaks a stream's
 * limits. */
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
	if (!stream_accepts(json, json + bytes, out->depth))
		out->refused = true;
}
