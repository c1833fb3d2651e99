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
		   event->key_bytes == erasure->key_bytes && !event->erased &&
		   event->payload_bytes + event->headers_bytes > 0 &&
		   memcmp(event->key, erasure->key, event->key_bytes) == 0 &&
		   (erasure->containing == NULL ||
			memmem(event->payload, event->payload_bytes, erasure->containing,
				   strlen(erasure->containing)) != NULL);
}

/*
 * What erasing leaves of an event.  A head stays only if capture is known to
 * have written it, since a publisher may have put anything there.
 */
Event
erase_event(const Event *event)
{
	Event erased = {.key = event->key,
					.key_bytes = event->key_bytes,
					.payload = event->payload,
					.erased = true};

	if (event_origin(event) != 0)
	{
		erased.op = event->op;
		erased.payload_bytes = erased.head_bytes = event->head_bytes;
	}
	return erased;
}

/*
 * Write an erased event, with its key, any head, and padding, over the bytes of
 * the event.  The mark takes one byte, which its payload or headers leave.
 */
static void
overwrite(const Erasure *erasure, const Event *event, char *out, size_t bytes)
{
	Event erased = erase_event(event);
	char first[2 * MAX_EVENT_PREFIX_BYTES];
	char prefix[2 * MAX_EVENT_PREFIX_BYTES];
	int replaced_bytes = varint_encode(erased.payload_bytes << 1 | 1, first);
	int later_bytes = event_prefix(&erased, prefix) - replaced_bytes;
	size_t rest = bytes - later_bytes - erased.key_bytes;
	int first_bytes = 1;
	int written;
	char *head;

	/*
	 * The first number gives the padding's length, and takes from it in turn.
	 */
	while ((written = varint_encode((uint32) (rest - first_bytes) << 1 | 1,
									first)) > first_bytes)
		first_bytes++;
	while (written < first_bytes)
		written = varint_lengthen(first, written);

	head = out + first_bytes + later_bytes + erased.key_bytes;
	memmove(head, event->payload, erased.head_bytes);
	memset(head + erased.head_bytes, 0, rest - first_bytes - erased.head_bytes);
	memcpy(out, first, first_bytes);
	memcpy(out + first_bytes, prefix + replaced_bytes, later_bytes);
	memcpy(head - erased.key_bytes, erasure->key, erased.key_bytes);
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

/*
 * raw has the batch's events.  Returns how many changed, or -1 if they do not
 * parse.
 */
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
			overwrite(erasure, &event, raw, next - raw);
			changed++;
		}
		raw += next - raw;
	}
	return changed;
}

/*
 * Take the padding out of a batch's erased events.  Returns the bytes that are
 * left.
 */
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
