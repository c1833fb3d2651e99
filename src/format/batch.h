/*
 * batch.h
 *	  The bytes of a batch: what one transaction published, or a part of that.
 */
#ifndef SR_FORMAT_BATCH_H
#define SR_FORMAT_BATCH_H

#include "format/codec.h"
#include "format/origin.h"
#include "format/summary.h"

/* Far above any real number, and low enough that sums cannot overflow. */
#define MAX_SEQ ((int64) 1 << 56)

/* JavaScript's integers end here, and so do the numbers of stored events. */
#define MAX_RESTORED_SEQ ((int64) 1 << 53)

/* A batch closes at these limits; one larger event is a batch of its own. */
#define BATCH_TARGET_BYTES 65536
#define MAX_BATCH_EVENTS PG_UINT16_MAX

/* Several bits apart, so that damage does not turn one into another. */
#define BATCH_OPEN 0x3C		 /* ask the transaction */
#define BATCH_COMMITTED 0xA5 /* a hint, set in the ring alone */
#define BATCH_VOID 0x5A		 /* the transaction failed inside COMMIT */

/* A header is long only if the short one cannot describe the batch. */
#define SHORT_HEADER_BYTES 40
#define LONG_HEADER_BYTES 60

/*
 * A batch is its header, the summary of the span before it, its own summary,
 * and its events.  Either summary may be missing; see summary.h.
 */
typedef struct BatchHeader
{
	uint8
		state; /* the first byte, and the only one that changes once written */
	bool is_long;
	uint16 events;
	uint32 ordinal; /* events stored before this batch, modulo 2^32 */
	int64 first_seq;
	int64 published_at;
	uint64 xid; /* the low 48 bits of the full transaction id */

	/* When it was stored, batches over 2^this bytes before it were settled. */
	uint8 unsettled_log2; /* 0: all were */

	int64 txn;			/* the first number that its transaction got */
	bool ends_txn;		/* it has the transaction's last event */
	bool unlabelled;	/* it is known that no event has a key or headers */
	bool lacks_origins; /* its events come from format 1 or 2 */

	uint16 span_bytes; /* of each summary, with its checksum */
	uint16 summary_bytes;
	Codec codec;
	uint32 stored_bytes; /* of the events, as they lie in the stream */
	uint32 padding;		 /* zeroes after compressed ones, as room for erasing */
	uint32 raw_bytes;	 /* and once decompressed */
	uint32 crc;			 /* of the stored events; may be 0 if memory-only */
} BatchHeader;

/* The largest unsettled_log2, which promises nothing. */
#define UNSETTLED_UNKNOWN 31

#define BatchHeaderBytes(header) \
	((header)->is_long ? LONG_HEADER_BYTES : SHORT_HEADER_BYTES)
#define BatchSummaryOffset(header) \
	((uint64) BatchHeaderBytes(header) + (header)->span_bytes)
#define BatchEventsOffset(header) \
	(BatchSummaryOffset(header) + (header)->summary_bytes)
#define BatchPaddedBytes(header) ((header)->stored_bytes + (header)->padding)
#define BatchBytes(header) \
	(BatchEventsOffset(header) + BatchPaddedBytes(header))
#define BatchEndSeq(header) ((header)->first_seq + (header)->events)

/* A batch and its place in the stream. */
typedef struct Batch
{
	uint64 pos;
	BatchHeader header;
	const char *events; /* raw; NULL until they have been read */
} Batch;

#define BatchEndPos(batch) ((batch)->pos + BatchBytes(&(batch)->header))

/* A batch as it is written: these runs of bytes, one after another. */
typedef struct BatchImage
{
	Batch batch;
	char header[LONG_HEADER_BYTES];
	const char *span;
	const char *summary;
	const char *stored;
} BatchImage;

/* As event_decode, for an event of that batch, whatever release stored it. */
static inline const char *
batch_decode_event(const BatchHeader *header, const char *p, const char *end,
				   Event *event)
{
	p = event_decode(p, end, event);
	if (unlikely(header->lacks_origins) && p != NULL)
		origin_guess_for_old_event(event);
	return p;
}

extern void batch_header_encode(const BatchHeader *header, char *out);
extern int batch_header_length(const char *short_header);
extern bool batch_header_decode(const char *in, BatchHeader *header);
extern uint8 batch_unsettled_log2(uint64 unsettled_bytes);
extern uint64 batch_settled_before(const Batch *batch);

#endif
