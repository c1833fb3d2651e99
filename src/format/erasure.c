/*
 * erasure.c
 *	  Removing what some of a batch's events say.
 *
 * An event that is not compressed keeps its place and its length.  Compressed
 * ones may need more room than they had; see stream/scrub.c.
 */
#include "c.h"

#include "format/erasure.h"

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

/* Take the padding out of a batch's erased events.  Returns the bytes that are
 * left. */
static uint32
squeeze(const BatchHeader *header, const char *raw, char *out)
{
	const char *end = raw + header->raw_bytes;
	uint32 bytes = 0;
	Event event;

	while (raw < end && (raw = event_decode(raw, end, &event)) != NULL)
		bytes += event_encode(&event, out + bytes);
	return bytes;
}

/*
 * Compress a batch's events again, and update its header.  out takes raw_bytes,
 * and scratch twice that.  If they do not fit the room, they are made as small
 * as can be.
 */
void
erase_compress_again(BatchHeader *header, const char *raw, int64 room,
					 char *scratch, char *out)
{
	Codec first = header->codec;

	header->stored_bytes = header->raw_bytes = squeeze(header, raw, scratch);
	header->codec = CODEC_NONE;
	memcpy(out, scratch, header->raw_bytes);

	/* The batch's own codec comes first, and the slow ways last. */
	for (int way = 0; way < 2 * CODECS && header->stored_bytes > room; way++)
	{
		Codec codec = (Codec) ((first + way) % CODECS);
		char *trial = scratch + header->raw_bytes;
		size_t bytes = codec_compress(codec, scratch, header->raw_bytes, trial,
									  header->raw_bytes, way >= CODECS);

		if (bytes == 0 || bytes >= header->stored_bytes)
			continue;
		header->codec = codec;
		header->stored_bytes = (uint32) bytes;
		memcpy(out, trial, bytes);
	}
}
