/*
 * summary.h
 *	  Bloom filters of the keys and header members of some events.
 *
 * A key, or one member of an event's headers, is a label, and is known here by
 * a hash.  A summary says for certain that a label is not among its events.
 * A batch of several events has a summary of its own.  Batches of one event
 * are too many to look at, so a run of them shares the summary of their span,
 * which the first batch of the next span carries.  Needs no server.
 */
#ifndef SR_FORMAT_SUMMARY_H
#define SR_FORMAT_SUMMARY_H

#include "format/fields.h"

/* Stored, a summary is a power of two of bytes, and their CRC-32C. */
#define MIN_SUMMARY_BITS_BYTES 8
#define MAX_SUMMARY_BITS_BYTES 1024
#define SUMMARY_CRC_BYTES 4
#define MAX_SUMMARY_BYTES (MAX_SUMMARY_BITS_BYTES + SUMMARY_CRC_BYTES)

#define SUMMARY_PROBES 3

/* Of a key.  A CRC alone would leave similar keys with related bits. */
static inline uint32
summary_hash(const char *label, size_t bytes)
{
	return (uint32) (crc_of(label, bytes) * UINT64CONST(0x9E3779B97F4A7C15) >>
					 32);
}

/*
 * The bit that a probe tests.  Only a mask depends on the size, so a summary
 * can be folded in half and still have every label.
 */
static inline uint32
summary_bit(uint32 hash, int probe, size_t bytes)
{
	return (hash + probe * (hash >> 16 | 1)) & (uint32) (8 * bytes - 1);
}

static inline void
summary_add(uint8 *bits, size_t bytes, uint32 hash)
{
	for (int probe = 0; probe < SUMMARY_PROBES; probe++)
	{
		uint32 bit = summary_bit(hash, probe, bytes);

		bits[bit / 8] |= 1 << (bit % 8);
	}
}

static inline bool
summary_may_have(const uint8 *bits, size_t bytes, uint32 hash)
{
	for (int probe = 0; probe < SUMMARY_PROBES; probe++)
	{
		uint32 bit = summary_bit(hash, probe, bytes);

		if ((bits[bit / 8] & 1 << (bit % 8)) == 0)
			return false;
	}
	return true;
}

extern size_t summary_bits_for(int64 labels);
extern int summary_seal(uint8 *bits, size_t bytes);
extern bool summary_size_valid(size_t stored_bytes);
extern bool summary_is_intact(const char *stored, size_t stored_bytes);

#endif
