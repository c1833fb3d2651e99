/*
 * page.h
 *	  The format of pages, batches and events.  Needs no server.
 *
 * A stream is one endless run of bytes, cut into numbered pages.  A position
 * counts those bytes without the page headers, so a batch, header included,
 * may cross a page boundary anywhere.  src/README.md describes the format.
 */
#ifndef SR_FORMAT_PAGE_H
#define SR_FORMAT_PAGE_H

#define FORMAT_VERSION 1

/* Far above any real number, and low enough that sums cannot overflow. */
#define MAX_SEQ ((int64) 1 << 56)

#define MAX_KEY_BYTES 65535
#define MAX_PAYLOAD_BYTES (256 * 1024 * 1024)
#define MAX_EVENT_PREFIX_BYTES 8

/* A batch closes at these limits; one larger event is a batch of its own. */
#define BATCH_TARGET_BYTES 65536
#define MAX_BATCH_EVENTS PG_UINT16_MAX

typedef struct StreamPageHeader
{
	uint64 standard[3]; /* PageHeaderData */
	uint16 version;
	uint16 check; /* of the fields that follow */

	/* The batch that holds the page's first byte of data. */
	uint32 batch_ordinal;
	uint64 number; /* of this page */
	uint64 batch_pos;
	int64 batch_seq;
	int64 batch_time;
} StreamPageHeader;

#define PAGE_HEADER_BYTES ((int) sizeof(StreamPageHeader))
#define PAGE_DATA_BYTES (BLCKSZ - PAGE_HEADER_BYTES)

#define PosPage(pos) ((uint64) (pos) / PAGE_DATA_BYTES)
#define PosOffset(pos) \
	(PAGE_HEADER_BYTES + (int) ((uint64) (pos) % PAGE_DATA_BYTES))
#define PageStartPos(number) ((uint64) PAGE_DATA_BYTES * (number))

/* Several bits apart, so that damage does not turn one into another. */
#define BATCH_OPEN 0x3C		 /* ask the transaction */
#define BATCH_COMMITTED 0xA5 /* a hint, set in the ring alone */
#define BATCH_VOID 0x5A		 /* the transaction failed inside COMMIT */

/*
 * The transaction had no id.  xid is the xmax of its last snapshot, and the
 * other flags count the transactions running in that.  Never on disk.
 */
#define BATCH_NO_XID 0x01
#define BATCH_RUNNING_SHIFT 1
#define BATCH_MAX_RUNNING (PG_UINT8_MAX >> BATCH_RUNNING_SHIFT)

typedef struct BatchHeader
{
	uint8 state; /* the only byte that changes once written */
	uint8 flags;
	uint16 check; /* of flags and the fields that follow */
	uint32 bytes; /* of the events */
	int64 first_seq;
	int64 published_at;
	uint32 xid;
	uint16 epoch;
	uint16 events;
	uint32 ordinal; /* events stored before this batch, modulo 2^32 */
	uint32 crc;		/* of the events; with BATCH_NO_XID, the publisher's pid */
} BatchHeader;

#define BATCH_HEADER_BYTES ((int) sizeof(BatchHeader))
#define BatchBytes(header) ((uint64) BATCH_HEADER_BYTES + (header)->bytes)
#define BatchEndSeq(header) ((header)->first_seq + (header)->events)

typedef struct Batch
{
	uint64 pos;
	BatchHeader header;
	const char *events;
} Batch;

#define BatchEndPos(batch) ((batch)->pos + BatchBytes(&(batch)->header))

typedef struct Event
{
	const char *key; /* NULL: none */
	uint32 key_bytes;
	const char *payload;
	uint32 payload_bytes;
	const char
		*headers; /* a jsonb object without its length word; NULL: none */
	uint32 headers_bytes;
} Event;

/* An event with what its commit gave it. */
typedef struct StoredEvent
{
	Event event;
	int64 seq;
	int64 published_at;
	int64 txn; /* the seq of its transaction's first event in the stream */
	bool last_in_txn;
} StoredEvent;

extern uint32 crc_of(const void *data, size_t bytes);

extern int64 page_framed_bytes(uint64 data_bytes);
extern uint64 page_data_capacity(int64 max_bytes);
extern void page_init(char *page, uint64 number, const Batch *batch);
extern void page_set_end(char *page, int end);
extern bool page_header_valid(const StreamPageHeader *header);
extern int page_write_batch(char *page, uint64 number, const Batch *batch);

extern void batch_seal(BatchHeader *header);
extern bool batch_header_valid(const BatchHeader *header);

static inline int
varint_encode(uint32 value, char *out)
{
	int bytes = 0;

	for (; value >= 0x80; value >>= 7)
		out[bytes++] = (char) (value | 0x80);
	out[bytes++] = (char) value;
	return bytes;
}

/* Write the lengths that precede an event's key and payload. */
static inline int
event_prefix(const Event *event, char *prefix)
{
	int bytes =
		varint_encode(event->payload_bytes << 1 | (event->key != NULL), prefix);

	if (event->key != NULL)
		bytes += varint_encode(event->key_bytes, prefix + bytes);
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
	memcpy(out + bytes, event->payload, event->payload_bytes);
	return (int) (bytes + event->payload_bytes);
}

/* What an event takes inside a batch. */
static inline size_t
event_bytes(const Event *event)
{
	char prefix[2 * MAX_EVENT_PREFIX_BYTES];

	return (size_t) event_prefix(event, prefix) +
		   (event->key ? event->key_bytes : 0) + event->payload_bytes;
}

/* Read a base-128 number of at most five bytes.  NULL if there is none. */
static inline const char *
varint_decode(const char *p, const char *end, uint32 *value)
{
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

/* Read an event's lengths.  Returns where its key or payload starts. */
static inline const char *
event_decode_prefix(const char *p, const char *end, Event *event)
{
	uint32 word;

	p = varint_decode(p, end, &word);
	event->key_bytes = 0;
	if (p != NULL && (word & 1))
		p = varint_decode(p, end, &event->key_bytes);
	event->key = (word & 1) ? p : NULL;
	event->payload_bytes = word >> 1;
	event->headers = NULL;
	event->headers_bytes = 0;
	return p;
}

/* Parse the event at p.  Returns its end, or NULL if it does not fit. */
static inline const char *
event_decode(const char *p, const char *end, Event *event)
{
	p = event_decode_prefix(p, end, event);
	if (p == NULL ||
		(uint64) event->key_bytes + event->payload_bytes > (uint64) (end - p))
		return NULL;
	event->payload = p + event->key_bytes;
	return event->payload + event->payload_bytes;
}

#endif
