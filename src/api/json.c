/*
 * json.c
 *	  Deciding what a JSON stream accepts.
 *
 * That is whatever the server's parser accepts when it unescapes strings, as
 * ->> does, up to a fixed depth.  The parser costs several times more than
 * all the rest of a publish, so a scanner that builds nothing goes first.
 * Whatever it does not pass goes to the parser, which has the last word and
 * writes the error.  A seeded test holds the two together.
 */
#include "postgres.h"

#include <ctype.h>

#include "api/json.h"
#include "common/jsonapi.h"
#include "mb/pg_wchar.h"
#include "port/pg_bitutils.h"
#include "utils/jsonfuncs.h"

#include "compat.h"

#define EACH_BYTE(byte) (UINT64CONST(0x0101010101010101) * (byte))

typedef struct Scanner
{
	const char *end;
	bool too_deep;
	bool needs_conversion; /* has an escape that only the parser can judge */
} Scanner;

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

static pg_noinline const char *
skip_escape(const char *p, Scanner *scanner)
{
	int code;

	if (scanner->end - p >= 2 && p[1] != '\0' &&
		strchr("\"\\/bfnrt", p[1]) != NULL)
		return p + 2;
	code = unicode_escape(p, scanner->end);
	if (code <= 0 || is_utf16_surrogate_second(code))
		return NULL;
	scanner->needs_conversion |=
		code > 0x7F && GetDatabaseEncoding() != PG_UTF8;
	if (!is_utf16_surrogate_first(code))
		return p + 6;
	return is_utf16_surrogate_second(unicode_escape(p + 6, scanner->end))
			   ? p + 12
			   : NULL;
}

/* Pass bytes that are not a quote, a backslash or a control, eight at a time.
 */
static inline const char *
skip_plain(const char *p, const char *end)
{
#ifndef WORDS_BIGENDIAN
	for (; end - p >= 8; p += 8)
	{
		uint64 word;
		uint64 special;

		memcpy(&word, p, sizeof(word));
		/* Flipping bit 1 turns a quote into 0x20 and keeps controls below it.
		 */
		special = (((word ^ EACH_BYTE(0x02)) - EACH_BYTE(0x21)) |
				   ((word ^ EACH_BYTE('\\')) - EACH_BYTE(0x01))) &
				  ~word & EACH_BYTE(0x80);
		if (special != 0)
			return p + pg_rightmost_one_pos64(special) / 8;
	}
#endif
	while (p < end && (uint8) *p >= ' ' && *p != '"' && *p != '\\')
		p++;
	return p;
}

/* p is after the opening quote.  These all return NULL for bad input. */
static inline const char *
skip_string(const char *p, Scanner *scanner)
{
	while (p != NULL && (p = skip_plain(p, scanner->end)) < scanner->end)
	{
		if (*p == '"')
			return p + 1;
		p = *p == '\\' ? skip_escape(p, scanner) : NULL;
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
skip_scalar(const char *p, Scanner *scanner)
{
	if (*p == '"')
		return skip_string(p + 1, scanner);
	if (*p <= '9')
		return skip_number(p, scanner->end);
	if (*p == 'f')
		return skip_word(p, scanner->end, "false", 5);
	return skip_word(p, scanner->end, *p == 't' ? "true" : "null", 4);
}

/* Pass a member's name and its colon. */
static inline const char *
skip_name(const char *p, Scanner *scanner)
{
	p = skip_space(p, scanner->end);
	if (p == scanner->end || *p != '"' ||
		(p = skip_string(p + 1, scanner)) == NULL)
		return NULL;
	p = skip_space(p, scanner->end);
	return p < scanner->end && *p == ':' ? p + 1 : NULL;
}

static const char *
skip_value(const char *p, Scanner *scanner)
{
	const char *end = scanner->end;
	char closers[MAX_JSON_DEPTH];
	int depth = 0;

	while (p != NULL && (p = skip_space(p, end)) < end)
	{
		if (*p == '{' || *p == '[')
		{
			if ((scanner->too_deep = depth == MAX_JSON_DEPTH))
				return NULL;
			closers[depth++] = *p == '{' ? '}' : ']';
			p = skip_space(p + 1, end);
			if (p == end || *p != closers[depth - 1])
			{
				p = closers[depth - 1] == '}' ? skip_name(p, scanner) : p;
				continue;
			}
		}
		else if ((p = skip_scalar(p, scanner)) == NULL)
			return NULL;

		for (; depth > 0 && (p = skip_space(p, end)) < end &&
			   *p == closers[depth - 1];
			 depth--)
			p++;
		if (depth == 0)
			return p;
		if (p == end || *p != ',')
			return NULL;
		p = closers[depth - 1] == '}' ? skip_name(p + 1, scanner) : p + 1;
	}
	return NULL;
}

static void
name_stream(void *stream)
{
	errcontext("payload for stream \"%s\"", (const char *) stream);
}

/* Returns only if the scanner passed it and the parser does too. */
static void
ask_parser(const char *json, size_t bytes, const char *stream,
		   const Scanner *scanner, bool passed)
{
	ErrorContextCallback context = {error_context_stack, name_stream,
									unconstify(char *, stream)};

	if (scanner->too_deep)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg("payload for stream \"%s\" is nested too deeply", stream),
			 errhint("Nest JSON at most %d deep, or use a text stream.",
					 MAX_JSON_DEPTH)));
	if (bytes >= 3 && memcmp(json, "\xEF\xBB\xBF", 3) == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
			 errmsg("payload for stream \"%s\" starts with a byte order mark",
					stream),
			 errhint(
				 "JSON does not allow one. Save or send the text without it.")));

	error_context_stack = &context;
	pg_parse_json_or_ereport(
		compat_json_lexer(pnstrdup(json, bytes), (int) bytes), &nullSemAction);
	error_context_stack = context.previous;
	if (!passed)
		elog(ERROR,
			 "the JSON scanner refused a payload that the parser accepts");
}

void
json_check(const char *json, size_t bytes, const char *stream)
{
	Scanner scanner = {.end = json + bytes};
	const char *p = skip_value(json, &scanner);
	bool passed = p != NULL && skip_space(p, scanner.end) == scanner.end;

	if (!passed || scanner.needs_conversion)
		ask_parser(json, bytes, stream, &scanner, passed);
}

bool
json_is_array(const char *json, size_t bytes)
{
	const char *p = skip_space(json, json + bytes);

	return p < json + bytes && *p == '[';
}

/* Check an array, and point one event at each element.  Returns how many. */
int
json_split_array(const char *json, size_t bytes, const char *stream,
				 Event **events)
{
	Scanner scanner = {.end = json + bytes};
	const char *end = scanner.end;
	const char *p = skip_space(skip_space(json, end) + 1, end);
	size_t space = 128;
	int count = 0;
	bool passed;

	*events = palloc(space * sizeof(Event));
	for (bool more = p < end && *p != ']'; more;)
	{
		const char *start = skip_space(p, end);

		if ((p = skip_value(start, &scanner)) == NULL)
			break;
		if (count == space)
			*events = repalloc_huge(*events, (space *= 2) * sizeof(Event));
		(*events)[count++] =
			(Event){.payload = start, .payload_bytes = (uint32) (p - start)};
		p = skip_space(p, end);
		more = p < end && *p == ',';
		p += more;
	}

	passed = p != NULL && p < end && *p == ']' && skip_space(p + 1, end) == end;
	if (!passed || scanner.needs_conversion)
		ask_parser(json, bytes, stream, &scanner, passed);
	return count;
}
