/*
 * summary.c
 *	  Sizing, sealing and checking the Bloom filters of summary.h.
 */
#include "c.h"

#include "format/summary.h"
#include "port/pg_bitutils.h"

/* With three probes, this lets under 2% of absent labels through. */
#define BITS_PER_LABEL 10

/* Below this share of set bits, half the size does as well as that. */
#define FOLD_BELOW_PERCENT 14

/* Past this share, it would let too many through to be worth its bytes. */
#define USELESS_PERCENT 70

/* How many bytes of bits to add that many labels to. */
size_t
summary_bits_for(int64 labels)
{
	return pg_nextpower2_32(
		(uint32) Max(MIN_SUMMARY_BITS_BYTES,
					 Min(labels * BITS_PER_LABEL / 8, MAX_SUMMARY_BITS_BYTES)));
}

static uint64
percent_set(const uint8 *bits, size_t bytes)
{
	return 100 * pg_popcount((const char *) bits, (int) bytes) /
		   (8 * Max(bytes, MIN_SUMMARY_BITS_BYTES));
}

/*
 * Turn bits into a stored summary, in place; there must be room for its
 * checksum.  Repeated labels leave the bits sparse, so it may be smaller.
 * Returns its bytes, or 0 if it would rule nothing out.
 */
int
summary_seal(uint8 *bits, size_t bytes)
{
	uint32 crc;

	while (bytes > MIN_SUMMARY_BITS_BYTES &&
		   percent_set(bits, bytes) < FOLD_BELOW_PERCENT)
	{
		bytes /= 2;
		for (size_t i = 0; i < bytes; i++)
			bits[i] |= bits[bytes + i];
	}
	if (percent_set(bits, bytes) > USELESS_PERCENT)
		return 0;
	crc = crc_of(bits, bytes);
	FIELD_PUT(bits, bytes, crc);
	return (int) bytes + SUMMARY_CRC_BYTES;
}

/* 0 stands for no summary. */
bool
summary_size_valid(size_t stored_bytes)
{
	size_t bytes = stored_bytes - SUMMARY_CRC_BYTES;

	return stored_bytes == 0 ||
		   (bytes >= MIN_SUMMARY_BITS_BYTES &&
			bytes <= MAX_SUMMARY_BITS_BYTES && (bytes & (bytes - 1)) == 0);
}

/* A damaged summary would hide events from a filter, in silence. */
bool
summary_is_intact(const char *stored, size_t stored_bytes)
{
	size_t bytes = stored_bytes - SUMMARY_CRC_BYTES;
	uint32 crc;

	FIELD_GET(stored, bytes, crc);
	return crc == crc_of(stored, bytes);
}
