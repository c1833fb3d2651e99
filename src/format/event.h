/*
 * event.h
 *	  The bytes of one event.  Needs no server.
 *
 * An event is up to four base-128 numbers, and then its key, headers and
 * payload.  The first number is twice the payload's length, plus one if the
 * second follows.  The second is the key's length, with flags above it that say
 * which of the others follow: the origin of a captured event (see origin.c),
 * and the length of the headers.  So an event pays only for the parts that it
 * has.
 *
 * An erased event must fit where the event was, however small.  So its mark is
 * a single byte: a zero that makes the second number longer than it need be, or
 * the first if there is no second.  Its payload is padding, but for the head
 * that a captured event keeps.
 */
#ifndef SR_FORMAT_EVENT_H
#define SR_FORMAT_EVENT_H

#define MAX_KEY_BYTES 65535
#define MAX_HEADERS_BYTES 8192
#define MAX_PAYLOAD_BYTES (256 * 1024 * 1024)
#define MAX_EVENT_PREFIX_BYTES 13
#define MAX_EVENT_BYTES \
	(MAX_EVENT_PREFIX_BYTES + MAX_KEY_BYTES + MAX_HEADERS_BYTES + \
	 MAX_PAYLOAD_BYTES)

/* The flags of the second number. */
#define EVENT_HAS_HEADERS 0x10000
#define EVENT_NO_KEY 0x20000
#define EVENT_HAS_ORIGIN 0x40000
#define EVENT_KNOWN_BITS 0x7FFFF

/* The origin has the operation in its low bits, and above them head_bytes. */
#define ORIGIN_OP_BITS 4

/* Enough for three names in which JSON escapes every character. */
#define MAX_HEAD_BYTES (80 + 3 * 6 * NAMEDATALEN)

/* What capture made an event for.  The numbers before OP_UNKNOWN are stored. */
typedef enum EventOp
{
	OP_PUBLISHED, /* capture did not make it */
	OP_INSERT,
	OP_UPDATE,
	OP_DELETE,
	OP_READ,
	OP_TRUNCATE,
	OP_ALTER,
	OP_DROP,
	OP_BACKFILL_START,
	OP_BACKFILL_END,
	OP_UNKNOWN /* an earlier release took it for a barrier; it has no head */
} EventOp;

typedef struct Event
{
	const char *key; /* NULL: none */
	uint32 key_bytes;
	const char *payload;
	uint32 payload_bytes;
	uint16 head_bytes; /* the start of the payload that names op and table */
	uint8 op;		   /* an EventOp */
	bool guessed; /* it is older than origins, so those two are not stored */
	const char
		*headers; /* a jsonb object without its length word; NULL: none */
	uint32 headers_bytes;
	bool erased; /* it has no headers left, and of its payload only the head */
} Event;

/* An event with what its commit gave it. */
typedef struct StoredEvent
{
	Event event;
	int64 seq; /* 0 while it is pending */
	int64 published_at;
	int64 txn; /* the seq of its transaction's first event in the stream */
	bool last_in_txn;
} StoredEvent;

/* What an event says, without the numbers before it. */
#define EventContentBytes(event) \
	((size_t) (event)->key_bytes + (event)->headers_bytes + \
	 (event)->payload_bytes)

static inline int
varint_encode(uint32 value, char *out)
{
	int bytes = 0;

	for (; value >= 0x80; value >>= 7)
		out[bytes++] = (char) (value | 0x80);
	out[bytes++] = (char) value;
	return bytes;
}

/*
 * Add a byte to the number that ends at that offset, without changing its
 * value.
 */
static inline int
varint_lengthen(char *out, int end)
{
	out[end - 1] |= (char) 0x80;
	out[end] = 0;
	return end + 1;
}

/* The number that is stored to say what made an event, or 0 if none is. */
static inline uint32
event_origin(const Event *event)
{
	if (event->op == OP_PUBLISHED || event->guessed)
		return 0;
	return (uint32) event->head_bytes << ORIGIN_OP_BITS | event->op;
}

/* Write the numbers that an event starts with.  Returns their bytes. */
static pg_attribute_always_inline int
event_prefix(const Event *event, char *prefix)
{
	uint32 origin = event_origin(event);
	uint32 flags = (event->headers ? EVENT_HAS_HEADERS : 0) |
				   (origin != 0 ? EVENT_HAS_ORIGIN : 0);
	bool second = event->key != NULL || flags != 0;
	int bytes = varint_encode(event->payload_bytes << 1 | second, prefix);

	if (second)
		bytes += varint_encode(
			flags | (event->key ? event->key_bytes : EVENT_NO_KEY),
			prefix + bytes);
	if (event->erased)
		bytes = varint_lengthen(prefix, bytes);
	if (origin != 0)
		bytes += varint_encode(origin, prefix + bytes);
	if (event->headers != NULL)
		bytes += varint_encode(event->headers_bytes, prefix + bytes);
	return bytes;
}

/* Write an event.  Returns its bytes. */
static inline int
event_encode(const Event *event, char *out)
{
	size_t bytes = event_prefix(event, out);

	if (event->key != NULL)
	{
		memcpy(out + bytes, event->key, event->key_bytes);
		bytes += event->key_bytes;
	}
	if (event->headers != NULL)
	{
		memcpy(out + bytes, event->headers, event->headers_bytes);
		bytes += event->headers_bytes;
	}
	memcpy(out + bytes, event->payload, event->payload_bytes);
	return (int) (bytes + event->payload_bytes);
}

/* What an event takes inside a batch that is not compressed. */
static pg_attribute_always_inline size_t
event_bytes(const Event *event)
{
	char prefix[2 * MAX_EVENT_PREFIX_BYTES];

	return (size_t) event_prefix(event, prefix) + EventContentBytes(event);
}

/* Read a base-128 number of at most five bytes.  NULL if there is none. */
static inline const char *
varint_decode(const char *p, const char *end, uint32 *value)
{
	if (likely(p < end && (uint8) *p < 0x80))
	{
		*value = (uint8) *p;
		return p + 1;
	}
	*value = 0;
	for (int shift = 0; shift < 35 && p < end; shift += 7)
	{
		uint8 byte = (uint8) *p++;

		*value |= (uint32) (byte & 0x7F) << shift;
		if (byte < 0x80)
			return p;
	}
	return NULL;
}

/*
 * Read the origin of an event with that many bytes of payload or padding.  NULL
 * if it is malformed.  Unless the event is erased, more follows its head.
 */
static inline const char *
event_decode_origin(const char *p, const char *end, uint32 bytes, Event *event)
{
	uint32 origin;

	p = varint_decode(p, end, &origin);
	event->op = origin & ((1 << ORIGIN_OP_BITS) - 1);
	event->head_bytes = (uint16) (origin >> ORIGIN_OP_BITS);
	if (event->op == OP_PUBLISHED || event->op >= OP_UNKNOWN ||
		origin >> ORIGIN_OP_BITS > MAX_HEAD_BYTES ||
		(uint32) event->head_bytes + !event->erased > bytes)
		return NULL;
	return p;
}

/*
 * Read the numbers that an event starts with, and point its parts at where
 * they would be.  Returns the event's bytes, which may pass end, or 0 if the
 * numbers are malformed.
 */
static pg_attribute_always_inline size_t
event_decode_prefix(const char *start, const char *end, Event *event)
{
	uint32 first;
	uint32 second = EVENT_NO_KEY;
	const char *p = varint_decode(start, end, &first);
	const char *marked = start;

	event->headers_bytes = 0;
	event->op = OP_PUBLISHED;
	event->head_bytes = 0;
	event->guessed = false;
	if (p != NULL && (first & 1))
		p = varint_decode(marked = p, end, &second);
	event->erased = p != NULL && p - marked > 1 && p[-1] == 0;
	if (p == NULL)
		return 0;

	/* Most events have a key and no flag. */
	if (second > MAX_KEY_BYTES)
	{
		if (second & EVENT_HAS_ORIGIN)
			p = event_decode_origin(p, end, first >> 1, event);
		if (p != NULL && (second & EVENT_HAS_HEADERS))
			p = varint_decode(p, end, &event->headers_bytes);
		if (p == NULL || second > EVENT_KNOWN_BITS ||
			event->headers_bytes > MAX_HEADERS_BYTES)
			return 0;
	}

	event->key = (second & EVENT_NO_KEY) ? NULL : p;
	event->key_bytes = (second & EVENT_NO_KEY) ? 0 : second & MAX_KEY_BYTES;
	event->headers = (second & EVENT_HAS_HEADERS) ? p + event->key_bytes : NULL;
	event->payload = p + event->key_bytes + event->headers_bytes;
	event->payload_bytes = event->erased ? event->head_bytes : first >> 1;
	return (size_t) (event->payload - start) + (first >> 1);
}

/* Parse the event at p.  Returns its end, or NULL if it does not fit. */
static inline const char *
event_decode(const char *p, const char *end, Event *event)
{
	size_t bytes = event_decode_prefix(p, end, event);

	return bytes == 0 || bytes > (size_t) (end - p) ? NULL : p + bytes;
}

#endif
