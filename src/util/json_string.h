/*
 * json_string.h
 *	  The characters of JSON strings.
 */
#ifndef SR_UTIL_JSON_STRING_H
#define SR_UTIL_JSON_STRING_H

#include "lib/stringinfo.h"
#include "port/pg_bitutils.h"

extern void json_append_string(StringInfo json, const char *string,
							   size_t bytes, int max_length);

/* Make room at the end of a buffer; the caller adds what it uses to len. */
static inline char *
json_reserve(StringInfo json, int bytes)
{
	if (unlikely(json->maxlen - json->len <= bytes))
		enlargeStringInfo(json, bytes);
	return json->data + json->len;
}

#define EACH_BYTE(byte) (UINT64CONST(0x0101010101010101) * (byte))

/*
 * Pass bytes that are not a quote, a backslash or a control, eight at a time.
 */
static inline const char *
json_skip_plain(const char *p, const char *end)
{
#ifndef WORDS_BIGENDIAN
	for (; end - p >= 8; p += 8)
	{
		uint64 word;
		uint64 special;

		memcpy(&word, p, sizeof(word));
		/*
		 * Flipping bit 1 turns a quote into 0x20 and keeps controls below it.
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

#endif
