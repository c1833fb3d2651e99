/*
 * erase.c
 *	  Removing what some of a batch's events say.
 *
 * Every event keeps its place and its length, so that nothing else moves.
 */
#include "c.h"

#include "format/erase.h"

/* Is it one of the key's events, and has it anything left to say? */
bool
erase_applies(const Erasure *erasure, const Event *event)
{
	return erasure->key != NULL && event->key != NULL &&
		   event->key_bytes == erasure->key_bytes &&
		   event->payload_bytes + event->headers_bytes > 0 &&
		   memcmp(event->key, erasure->key, event->key_bytes) == 0 &&
		   (erasure->containing == NULL ||
			memmem(event->payload, event->payload_bytes, erasure->containing,
				   strlen(erasure->containing)) != NULL);
}

/*
 * Write an erased event with that key, and padding, over the bytes of the
 * event. The mark takes one byte, which its payload or headers leave.
 */
static void
overwrite(const Erasure *erasure, char *out, size_t bytes)
{
	char prefix[2 * MAX_EVENT_PREFIX_BYTES];
	char second[MAX_EVENT_PREFIX_BYTES];
	int second_bytes =
		varint_lengthen(second, varint_encode(erasure->key_bytes, second));
	size_t rest = bytes - second_bytes - erasure->key_bytes;
	int first_bytes = 1;
	int written;

	/* The first number gives the padding's length, and takes from it in turn.
	 */
	while ((written = varint_encode((uint32) (rest - first_bytes) << 1 | 1,
									prefix)) > first_bytes)
		first_bytes++;
	while (written < first_bytes)
		written = varint_lengthen(prefix, written);

	memset(out, 0, bytes);
	memcpy(out, prefix, first_bytes);
	memcpy(out + first_bytes, second, second_bytes);
	memcpy(out + first_bytes + second_bytes, erasure->key, erasure->key_bytes);
}

/* Returns whether any byte was not zero already. */
static bool
blank(char *from, const char *to)
{
	bool changed = false;

	for (; from < to; from++)
	{
		changed |= *from != 0;
		*from = 0;
	}
	return changed;
}

/* raw has the batch's events.  Returns how many changed, or -1 if they do not
 * parse. */
int
erase_events(const Erasure *erasure, const BatchHeader *header, char *raw)
{
	const char *end = raw + header->raw_bytes;
	int changed = 0;

	for (int64 seq = header->first_seq; seq < BatchEndSeq(header); seq++)
	{
		Event event;
		const char *next = event_decode(raw, end, &event);

		if (next == NULL)
			return -1;
		if (seq < erasure->before_seq)
			changed += blank(unconstify(char *, event.payload) -
								 event.headers_bytes - event.key_bytes,
							 next);
		else if (erase_applies(erasure, &event))
		{
			overwrite(erasure, raw, next - raw);
			changed++;
		}
		raw += next - raw;
	}
	return changed;
}
