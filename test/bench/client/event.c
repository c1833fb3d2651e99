/*
 * event.c
 *	  The JSON events that every system is given.
 *
 * An event is an order record of an exact size: as many fields as fit, with
 * strings, numbers, an escape, nesting and a boolean, then a filler string.
 * The values differ from event to event and repeat from run to run.
 */
#include "event.h"

#include <stdio.h>
#include <string.h>

#define FILLER_OPEN "\"ref\":\""
#define FILLER_CLOSE "\"}"

/*
 * Each takes one random number, below its modulus.  Large events repeat them.
 */
static const struct
{
	const char *format;
	unsigned modulus;
} members[] = {
	{"\"order_id\":%u,", 1000000000},
	{"\"type\":\"order.paid.v%u\",", 3},
	{"\"at\":\"2025-03-14T09:26:53.%06uZ\",", 1000000},
	{"\"customer\":{\"id\":%u,\"vip\":false},", 100000},
	{"\"items\":[{\"sku\":\"A-%05u\",\"qty\":2}],", 100000},
	{"\"total\":%u.95,", 1000},
	{"\"note\":\"gate %u\\nring twice\",", 100},
};

static uint64_t
next_random(void)
{
	static uint64_t draws;

	return scramble(draws++);
}

/* Append a new event of at least 16 bytes.  Not for concurrent use. */
void
event_append(Buffer *buffer, int64_t bytes)
{
	static const char alphabet[] = "0123456789abcdefghijklmnopqrstuvwxyz";
	size_t filler_end = buffer->length + (size_t) bytes - strlen(FILLER_CLOSE);

	buffer_append(buffer, "{", 1);
	for (size_t i = 0;; i = (i + 1) % lengthof(members))
	{
		char member[64];
		size_t length =
			(size_t) snprintf(member, sizeof(member), members[i].format,
							  (unsigned) (next_random() % members[i].modulus));

		if (buffer->length + length + strlen(FILLER_OPEN) > filler_end)
			break;
		buffer_append(buffer, member, length);
	}
	buffer_append(buffer, FILLER_OPEN, strlen(FILLER_OPEN));
	while (buffer->length < filler_end)
		buffer_append(buffer, &alphabet[next_random() % strlen(alphabet)], 1);
	buffer_append(buffer, FILLER_CLOSE, strlen(FILLER_CLOSE));
}
