/*
 * json_numbers.c
 *	  Finding numbers that are small as jsonb and huge as text.
 *
 * The server stores 1e131071 in a few bytes, and writes all of its zeros out.
 * This runs for each event published, so it reads jsonb and numeric in their
 * stored forms, which pg_upgrade keeps fixed.
 */
#include "postgres.h"

#include "utils/jsonb.h"

#include "util/json_numbers.h"

/*
 * A numeric whose first bit is set has too small a scale and weight to matter.
 * Any other has the digits to show after the point, the power of 10,000 of its
 * first group, and then a group of four digits in every two bytes.
 */
static bool
is_padded(const char *number, int bytes)
{
	int16 words[2];
	int stored_digits = 2 * (bytes - VARHDRSZ - (int) sizeof(words));

	memcpy(&words[0], number + VARHDRSZ, sizeof(int16));
	if (words[0] < 0)
		return false;
	memcpy(&words[1], number + VARHDRSZ + sizeof(int16), sizeof(int16));
	return 4 * Max(0, words[1] + 1) + (words[0] & 0x3FFF) - stored_digits >
		   MAX_PADDING_ZEROS;
}

/*
 * Has a jsonb container a number that text would pad with more than
 * MAX_PADDING_ZEROS?  It need not be aligned, and must be of a few kB at most.
 */
bool
json_has_padded_number(const char *container)
{
	const char *entries = container + sizeof(uint32);
	uint32 offset = 0;
	uint32 header;
	size_t count;

	memcpy(&header, container, sizeof(header));
	count = (size_t) (header & JB_CMASK) * ((header & JB_FOBJECT) ? 2 : 1);
	for (size_t i = 0; i < count; i++)
	{
		uint32 start = INTALIGN(offset);
		const char *value = entries + count * sizeof(JEntry) + start;
		JEntry entry;

		memcpy(&entry, entries + i * sizeof(JEntry), sizeof(entry));
		JBE_ADVANCE_OFFSET(offset, entry);
		if ((JBE_ISCONTAINER(entry) && json_has_padded_number(value)) ||
			(JBE_ISNUMERIC(entry) && is_padded(value, (int) (offset - start))))
			return true;
	}
	return false;
}
