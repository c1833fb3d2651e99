/*
 * erasure.c
 *	  Removing what some of a batch's events say.
 *
 * An event that is not compressed keeps its place and its length.  Compressed
 * ones may need more room than they had; see stream/batch_rewrite.c.
 */
#include "c.h"

#include "format/erasure.h"

/* An event of this size has room for any numbers that erasing gives it. */
#define ROOMY_BYTES 16

/* Order two int64s, for qsort and bsearch. */
int
erase_compare(const void *a, const void *b)
{
	int64 x = *(const int64 *) a;
	int64 y = *(const int64 *) b;

	return (x > y) - (x < y);
}

/* How many of the erasure's numbers are below that one. */
static int64
rank_of(const Erasure *erasure, int64 seq)
{
	int64 low = 0;
	int64 high = erasure->count;

	while (low < high)
	{
		int64 middle = low + (high - low) / 2;

		if (erasure->seqs[middle] < seq)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Is the event one of those to be erased? */
bool
erase_names(const Erasure *erasure, int64 seq)
{
	int64 rank = rank_of(erasure, seq);

	return rank < erasure->count && erasure->seqs[rank] == seq;
}

/* Has the event anything left to remove? */
bool
erase_would_change(const Event *event, bool keep_key)
{
	return (!keep_key && event->key != NULL) ||
		   (!event->erased && event->payload_bytes + event->headers_bytes > 0);
}

/*
 * What erasing leaves of an event.  A head stays only if capture is known to
 * have written it, since a publisher may have put anything there.
 */
Event
erase_event(const Event *event, bool keep_key)
{
	Event erased = {.key = keep_key ? event->key : NULL,
					.key_bytes = keep_key ? event->key_bytes : 0,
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
 * Write the numbers of an erased event that is to take that many bytes, padding
 * included.  Returns their bytes.
 */
static int
padded_prefix(const Event *erased, size_t bytes, char *out)
{
	char plain[2 * MAX_EVENT_PREFIX_BYTES];
	int later_bytes = event_prefix(erased, plain);
	bool second = plain[0] & 1;
	const char *later = plain;
	int first_bytes = 1;
	int written;

	if (second)
	{
		later += varint_encode(erased->payload_bytes << 1, out);
		later_bytes -= (int) (later - plain);
	}
	else if (bytes >= ROOMY_BYTES)
	{
		/* The first number may be as long as any can be, with no mark. */
		later_bytes =
			varint_lengthen(plain, varint_encode(EVENT_NO_KEY, plain));
		second = true;
	}
	else
	{
		later_bytes = 0;
		first_bytes++;
	}

	/*
	 * The first number gives the padding's length, and takes from it in turn.
	 */
	bytes -= later_bytes + erased->key_bytes;
	while (
		(written = varint_encode((uint32) (bytes - first_bytes) << 1 | second,
								 out)) > first_bytes)
		first_bytes++;
	while (written < first_bytes)
		written = varint_lengthen(out, written);
	memcpy(out + written, later, later_bytes);
	return written + later_bytes;
}

/*
 * Write an erased event, with any key and head, and padding, over the bytes of
 * the event that it points into.  The mark takes one byte, which the parts that
 * go leave.
 */
static void
overwrite(Event erased, char *out, size_t bytes)
{
	char prefix[2 * MAX_EVENT_PREFIX_BYTES];
	int prefix_bytes = padded_prefix(&erased, bytes, prefix);
	char *key = out + prefix_bytes;
	char *head = key + erased.key_bytes;
	char *padding = head + erased.head_bytes;
	char kept_head[MAX_HEAD_BYTES];

	memcpy(kept_head, erased.payload, erased.head_bytes);
	if (erased.key != NULL)
		memmove(key, erased.key, erased.key_bytes);
	memcpy(out, prefix, prefix_bytes);
	memcpy(head, kept_head, erased.head_bytes);
	memset(padding, 0, out + bytes - padding);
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
	int64 rank = rank_of(erasure, header->first_seq);
	int changed = 0;

	for (int64 seq = header->first_seq; seq < BatchEndSeq(header); seq++)
	{
		Event event;
		const char *next = event_decode(raw, end, &event);
		bool named = rank < erasure->count && erasure->seqs[rank] == seq;

		if (next == NULL)
			return -1;
		rank += named;
		if (seq < erasure->before_seq)
			changed += blank(unconstify(char *, event.payload) -
								 event.headers_bytes - event.key_bytes,
							 next);
		else if (named && erase_would_change(&event, erasure->keep_key))
		{
			overwrite(erase_event(&event, erasure->keep_key), raw, next - raw);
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
