/*
 * json_numbers.h
 *	  Finding numbers that are small as jsonb and huge as text.
 */
#ifndef SR_UTIL_JSON_NUMBERS_H
#define SR_UTIL_JSON_NUMBERS_H

/* Enough for any double precision value. */
#define MAX_PADDING_ZEROS 400

extern bool json_has_padded_number(const char *container);

#endif
