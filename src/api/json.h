/*
 * json.h
 *	  Deciding what a JSON stream accepts.
 */
#ifndef SR_JSON_H
#define SR_JSON_H

#include "port/pg_bitutils.h"
#include "storage/page.h"

#define MAX_JSON_DEPTH 1000

extern bool json_accepts(const char *json, size_t bytes, int depth);
extern void json_check(const char *json, size_t bytes, const char *stream);
extern bool json_is_array(const char *json, size_t bytes);
extern int json_split_array(const char *json, size_t bytes, const char *stream,
							Event **events);

#define EACH_BYTE(byte) (UINT64CONST(0x0101010101010101) * (byte))

/* Pass bytes that are not a quote, a backslash or a control, eight at a time.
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

#endif
