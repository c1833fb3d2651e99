/*
 * json_check.c
 *	  Deciding what a JSON stream accepts.
 *
 * That is whatever the server's parser accepts when it unescapes strings, as
 * ->> does, up to a fixed depth.  The parser costs several times more than
 * all the rest of a publish, so a scanner that builds nothing goes first.
 * Whatever it does not pass goes to the parser, which
 * writes the error.  A seeded test holds the two together.
 */
#include "postgres.h"

#include <ctype.h>

#include "catalog/namespace.h"
#include "common/jsonapi.h"
#include "mb/pg_wchar.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "util/json_string.h"
#include "utils/jsonfuncs.h"

static inline bool
is_digit(const char *p, const char *end)
{
	return p < end && *p >= '0' && *p <= '9';
}

static inline const char *
skip_space(const char *p, const char *end)
{
	while (p < end && (uint8) *p <= ' ' &&
		   (*p == ' ' || *p == '\n' || *p == '\t' || *p == '\r'))
		p++;
	return p;
}

/* The value of the \uXXXX at p, or -1. */
static int
unicode_escape(const char *p, const char *end)
{
	int code = 0;

	if (end - p < 6 || p[0] != '\\' || p[1] != 'u')
		return -1;
	for (int i = 2; i < 6; i++)
	{
		if (!isxdigit((unsigned char) p[i]))
			return -1;
		code =
			code * 16 + (p[i] <= '9' ? p[i] - '0' : (p[i] | 0x20) - 'a' + 10);
	}
	return code;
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

static pg_noinline const char *
skip_escape(const char *p, const char *end)
{
	int code;

	if (end - p >= 2 && p[1] != '\0' && strchr("\"\\/bfnrt", p[1]) != NULL)
		return p + 2;
	code = unicode_escape(p, end);
	if (code <= 0 || is_utf16_surrogate_second(code))
		return NULL;
	if (is_utf16_surrogate_first(code))
	{
		int second = unicode_escape(p += 6, end);

		if (!is_utf16_surrogate_second(second))
			return NULL;
		code = (int) surrogate_pair_to_codepoint(code, second);
	}
	return encoding_has(code) ? p + 6 : NULL;
}

/* p is after the opening quote.  These all return NULL for bad input. */
static inline const char *
skip_string(const char *p, const char *end)
{
	while (p != NULL && (p = json_skip_plain(p, end)) < end)
	{
		if (*p == '"')
			return p + 1;
		p = *p == '\\' ? skip_escape(p, end) : NULL;
	}
	return NULL;
}

static inline const char *
skip_digits(const char *p, const char *end)
{
	if (!is_digit(p, end))
		return NULL;
	while (is_digit(++p, end))
		;
	return p;
}

static inline const char *
skip_number(const char *p, const char *end)
{
	p += *p == '-';
	p = p < end && *p == '0' ? p + 1 : skip_digits(p, end);
	if (p != NULL && p < end && *p == '.')
		p = skip_digits(p + 1, end);
	if (p != NULL && p < end && (*p | 0x20) == 'e')
		p = skip_digits(p + 1 + (end - p > 1 && (p[1] == '+' || p[1] == '-')),
						end);
	return p;
}

static inline const char *
skip_word(const char *p, const char *end, const char *word, int bytes)
{
	return end - p >= bytes && memcmp(p, word, bytes) == 0 ? p + bytes : NULL;
}

static inline const char *
skip_scalar(const char *p, const char *end)
{
	if (*p == '"')
		return skip_string(p + 1, end);
	if (*p <= '9')
		return skip_number(p, end);
	if (*p == 'f')
		return skip_word(p, end, "false", 5);
	return skip_word(p, end, *p == 't' ? "true" : "null", 4);
}

/* Pass a member's name and its colon. */
static inline const char *
skip_name(const char *p, const char *end)
{
	p = skip_space(p, end);
	if (p == end || *p != '"' || (p = skip_string(p + 1, end)) == NULL)
		return NULL;
	p = skip_space(p, end);
	return p < end && *p == ':' ? p + 1 : NULL;
}

static const char *
skip_value(const char *p, const char *end, int max_depth, bool *too_deep)
{
	char closers[MAX_JSON_DEPTH];
	int depth = 0;

	while (p != NULL && (p = skip_space(p, end)) < end)
	{
		if (*p == '{' || *p == '[')
		{
			if ((*too_deep = depth >= max_depth))
				return NULL;
			closers[depth++] = *p == '{' ? '}' : ']';
			p = skip_space(p + 1, end);
			if (p == end || *p != closers[depth - 1])
			{
				p = closers[depth - 1] == '}' ? skip_name(p, end) : p;
				continue;
			}
		}
		else if ((p = skip_scalar(p, end)) == NULL)
			return NULL;

		for (; depth > 0 && (p = skip_space(p, end)) < end &&
			   *p == closers[depth - 1];
			 depth--)
			p++;
		if (depth == 0)
			return p;
		if (p == end || *p != ',')
			return NULL;
		p = closers[depth - 1] == '}' ? skip_name(p + 1, end) : p + 1;
	}
	return NULL;
}

static void
name_subject(void *subject)
{
	errcontext("%s", (const char *) subject);
}

static void
report_refused(const char *json, size_t bytes, const char *name,
			   const char *stream, bool too_deep)
{
	char *subject = psprintf("%s for stream \"%s\"", name, stream);
	ErrorContextCallback context = {error_context_stack, name_subject, subject};

	if (too_deep)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("%s is nested too deeply", subject),
				 errhint("Nest JSON at most %d deep, or use a text stream.",
						 MAX_JSON_DEPTH)));
	if (bytes >= 3 && memcmp(json, "\xEF\xBB\xBF", 3) == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
			 errmsg("%s starts with a byte order mark", subject),
			 errhint(
				 "JSON does not allow one. Save or send the text without it.")));

	error_context_stack = &context;
	pg_parse_json_or_ereport(
		compat_json_lexer(pnstrdup(json, bytes), (int) bytes), &nullSemAction);
	error_context_stack = context.previous;
	elog(ERROR, "the JSON scanner refused a payload that the parser accepts");
}

static bool
is_document(const char *json, const char *end, int max_depth, bool *too_deep)
{
	const char *p = skip_value(json, end, max_depth, too_deep);

	return p != NULL && skip_space(p, end) == end;
}

/* Would a stream take this as a value inside that many levels? */
bool
json_accepts(const char *json, size_t bytes, int depth)
{
	bool too_deep;

	return is_document(json, json + bytes, MAX_JSON_DEPTH - depth, &too_deep);
}

void
json_check(const char *json, size_t bytes, const char *stream)
{
	bool too_deep = false;

	if (!is_document(json, json + bytes, MAX_JSON_DEPTH, &too_deep))
		report_refused(json, bytes, "payload", stream, too_deep);
}

bool
json_is_array(const char *json, size_t bytes)
{
	const char *p = skip_space(json, json + bytes);

	return p < json + bytes && *p == '[';
}

/* Check an array, and point one event at each element.  Returns how many. */
int
json_split_array(const char *json, size_t bytes, const char *name,
				 const char *stream, Event **events)
{
	const char *end = json + bytes;
	const char *p = skip_space(skip_space(json, end) + 1, end);
	size_t space = 128;
	int count = 0;
	bool too_deep = false;

	*events = palloc(space * sizeof(Event));
	for (bool more = p < end && *p != ']'; more;)
	{
		const char *start = skip_space(p, end);

		if ((p = skip_value(start, end, MAX_JSON_DEPTH, &too_deep)) == NULL)
			break;
		if (count == space)
		{
			/* Each later element takes at least a comma and a digit. */
			space += Min(space, 1 + (size_t) (end - p) / 2);
			*events = repalloc_huge(*events, space * sizeof(Event));
		}
		(*events)[count++] =
			(Event){.payload = start, .payload_bytes = (uint32) (p - start)};
		p = skip_space(p, end);
		more = p < end && *p == ',';
		p += more;
	}

	if (p == NULL || p == end || *p != ']' || skip_space(p + 1, end) != end)
		report_refused(json, bytes, name, stream, too_deep);
	return count;
}
