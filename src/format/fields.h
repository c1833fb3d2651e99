/*
 * fields.h
 *	  Integers at given offsets, and checksums.  Needs no server.
 */
#ifndef SR_FORMAT_FIELDS_H
#define SR_FORMAT_FIELDS_H

#include "port/pg_crc32c.h"

/*
 * Whatever is stored is written one field at a time, in the machine's byte
 * order like the rest of a data directory.  No struct is part of the format.
 */
#define FIELD_PUT(bytes, offset, field) \
	memcpy((bytes) + (offset), &(field), sizeof(field))
#define FIELD_GET(bytes, offset, field) \
	memcpy(&(field), (bytes) + (offset), sizeof(field))

static inline uint32
crc_of(const void *data, size_t bytes)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, data, bytes);
	FIN_CRC32C(crc);
	return crc;
}

#endif
