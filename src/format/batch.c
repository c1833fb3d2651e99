/*
 * batch.c
 *	  Writing and checking the header of a batch.
 *
 * Format 1 had only the short header, with every flag clear.  That still means
 * what it meant: a whole transaction, not compressed, with no summary.  Format
 * 3 adds one bit, since a page may hold batches of several formats.  So all are
 * read by the same code.  src/README.md has the offsets.
 */
#include "c.h"

#include "format/batch.h"
#include "format/fields.h"
#include "port/pg_bitutils.h"

#define FLAG_LONG 0x01
#define FLAG_TXN_GOES_ON 0x02
#define FLAG_UNLABELLED 0x04
#define UNSETTLED_SHIFT 3

/* The flags have no bit to spare, and no batch's length reaches this one. */
#define LENGTH_HAS_ORIGINS 0x80000000

#define FLAGS_OFFSET 1
#define CHECK_OFFSET 2
#define CHECKED_OFFSET 4
#define PADDING_OFFSET 57

/* Covers all but the state, which changes in place. */
static uint16
header_check(const char *header)
{
	return (uint16) ((uint8) header[FLAGS_OFFSET] ^
					 crc_of(header + CHECKED_OFFSET,
							batch_header_length(header) - CHECKED_OFFSET));
}

/* How long a header is, given its first SHORT_HEADER_BYTES. */
int
batch_header_length(const char *short_header)
{
	return (short_header[FLAGS_OFFSET] & FLAG_LONG) ? LONG_HEADER_BYTES
													: SHORT_HEADER_BYTES;
}

void
batch_header_encode(const BatchHeader *header, char *out)
{
	uint32 rest_bytes = (uint32) (BatchBytes(header) - SHORT_HEADER_BYTES);
	uint32 xid = (uint32) header->xid;
	uint16 epoch = (uint16) (header->xid >> 32);
	uint16 check;

	Assert(header->is_long ||
		   (header->txn == header->first_seq && header->codec == CODEC_NONE &&
			header->span_bytes == 0 && header->summary_bytes == 0));
	if (!header->lacks_origins)
		rest_bytes |= LENGTH_HAS_ORIGINS;
	FIELD_PUT(out, 0, header->state);
	out[FLAGS_OFFSET] = (char) ((header->is_long ? FLAG_LONG : 0) |
								(header->ends_txn ? 0 : FLAG_TXN_GOES_ON) |
								(header->unlabelled ? FLAG_UNLABELLED : 0) |
								header->unsettled_log2 << UNSETTLED_SHIFT);
	FIELD_PUT(out, 4, rest_bytes);
	FIELD_PUT(out, 8, header->first_seq);
	FIELD_PUT(out, 16, header->published_at);
	FIELD_PUT(out, 24, xid);
	FIELD_PUT(out, 28, epoch);
	FIELD_PUT(out, 30, header->events);
	FIELD_PUT(out, 32, header->ordinal);
	FIELD_PUT(out, 36, header->crc);
	if (header->is_long)
	{
		FIELD_PUT(out, 40, header->txn);
		FIELD_PUT(out, 48, header->raw_bytes);
		FIELD_PUT(out, 52, header->span_bytes);
		FIELD_PUT(out, 54, header->summary_bytes);
		out[56] = (char) header->codec;
		for (int i = 0; i < LONG_HEADER_BYTES - PADDING_OFFSET; i++)
			out[PADDING_OFFSET + i] = (char) (header->padding >> 8 * i);
	}
	check = header_check(out);
	FIELD_PUT(out, CHECK_OFFSET, check);
}

static bool
header_is_sound(const BatchHeader *header)
{
	return (header->state == BATCH_OPEN || header->state == BATCH_COMMITTED ||
			header->state == BATCH_VOID) &&
		   header->events > 0 && header->raw_bytes >= header->events &&
		   header->first_seq < MAX_SEQ && header->txn > 0 &&
		   header->txn <= header->first_seq &&
		   summary_size_valid(header->span_bytes) &&
		   summary_size_valid(header->summary_bytes) &&
		   (header->codec == CODEC_NONE
				? header->raw_bytes == header->stored_bytes &&
					  header->raw_bytes <= MAX_EVENT_BYTES
				: header->codec < CODECS &&
					  header->stored_bytes < header->raw_bytes &&
					  header->raw_bytes <= MAX_COMPRESSED_RAW_BYTES);
}

/* in has batch_header_length bytes.  False if they are damaged. */
bool
batch_header_decode(const char *in, BatchHeader *header)
{
	uint8 flags = (uint8) in[FLAGS_OFFSET];
	uint32 rest_bytes;
	uint32 xid;
	uint16 epoch;
	uint16 check;

	FIELD_GET(in, 0, header->state);
	FIELD_GET(in, CHECK_OFFSET, check);
	FIELD_GET(in, 4, rest_bytes);
	FIELD_GET(in, 8, header->first_seq);
	FIELD_GET(in, 16, header->published_at);
	FIELD_GET(in, 24, xid);
	FIELD_GET(in, 28, epoch);
	FIELD_GET(in, 30, header->events);
	FIELD_GET(in, 32, header->ordinal);
	FIELD_GET(in, 36, header->crc);
	header->xid = (uint64) epoch << 32 | xid;
	header->is_long = (flags & FLAG_LONG) != 0;
	header->ends_txn = (flags & FLAG_TXN_GOES_ON) == 0;
	header->unlabelled = (flags & FLAG_UNLABELLED) != 0;
	header->unsettled_log2 = flags >> UNSETTLED_SHIFT;
	header->lacks_origins = (rest_bytes & LENGTH_HAS_ORIGINS) == 0;
	rest_bytes &= ~LENGTH_HAS_ORIGINS;

	header->txn = header->first_seq;
	header->raw_bytes = rest_bytes;
	header->span_bytes = header->summary_bytes = 0;
	header->codec = CODEC_NONE;
	header->padding = 0;
	if (header->is_long)
	{
		FIELD_GET(in, 40, header->txn);
		FIELD_GET(in, 48, header->raw_bytes);
		FIELD_GET(in, 52, header->span_bytes);
		FIELD_GET(in, 54, header->summary_bytes);
		header->codec = (Codec) (uint8) in[56];
		for (int i = 0; i < LONG_HEADER_BYTES - PADDING_OFFSET; i++)
			header->padding |= (uint32) (uint8) in[PADDING_OFFSET + i] << 8 * i;
	}
	/* If this wraps around, it is too large to be sound. */
	header->stored_bytes =
		rest_bytes - header->padding -
		(uint32) (BatchEventsOffset(header) - SHORT_HEADER_BYTES);
	return check == header_check(in) && header_is_sound(header);
}

/* For a batch that is stored that far beyond the settled point. */
uint8
batch_unsettled_log2(uint64 unsettled_bytes)
{
	if (unsettled_bytes == 0)
		return 0;
	return (uint8) Min(pg_leftmost_one_pos64(unsettled_bytes) + 1,
					   UNSETTLED_UNKNOWN);
}

/* Every batch before the position had settled when this one was stored. */
uint64
batch_settled_before(const Batch *batch)
{
	uint8 log2 = batch->header.unsettled_log2;

	if (log2 == UNSETTLED_UNKNOWN)
		return 0;
	return batch->pos -
		   (log2 == 0 ? 0 : Min(batch->pos, UINT64CONST(1) << log2));
}
