/*
 * erase.c
 *	  Removing what some of a batch's events say.
 *
 * A batch keeps its place and its length, so that nothing else moves.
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

/* Encode events into that room, by whatever means fits.  Returns the bytes, or
 * 0. */
static size_t
pack(BatchHeader *header, const char *raw, char *out, size_t room)
{
	size_t bytes;

	if (header->raw_bytes <= room)
	{
		header->codec = CODEC_NONE;
		memcpy(out, raw, header->raw_bytes);
		return header->raw_bytes;
	}
	if ((bytes = codec_compress(header->codec, raw, header->raw_bytes, out,
								room, false)) > 0)
		return bytes;
	for (int codec = CODEC_LZ4; codec < CODECS; codec++)
		for (int hard = false; hard <= true; hard++)
			if ((bytes = codec_compress((Codec) codec, raw, header->raw_bytes,
										out, room, hard)) > 0)
			{
				header->codec = (Codec) codec;
				return bytes;
			}
	return 0;
}

/*
 * Put the changed events of a compressed batch back among its bytes, and update
 * its header.  scratch takes raw_bytes.
 *
 * An erased event can compress worse than it did, if it repeated its
 * neighbours. So this tries harder if need be, and then gives up the batch's
 * summary, which only saves time.  False if even that leaves too little room.
 */
bool
erase_compress_again(BatchHeader *header, const char *raw, char *scratch,
					 char *batch)
{
	uint64 end = BatchBytes(header);
	size_t bytes;

	header->raw_bytes = squeeze(header, raw, scratch);
	bytes = pack(header, scratch, batch + BatchEventsOffset(header),
				 end - BatchEventsOffset(header));
	if (bytes == 0)
	{
		header->summary_bytes = 0;
		bytes = pack(header, scratch, batch + BatchEventsOffset(header),
					 end - BatchEventsOffset(header));
	}
	header->stored_bytes = (uint32) bytes;
	header->padding = (uint32) (end - BatchEventsOffset(header) - bytes);
	memset(batch + end - header->padding, 0, header->padding);
	return bytes > 0;
}
