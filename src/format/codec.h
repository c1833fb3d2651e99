/*
 * codec.h
 *	  Compressing a batch's events.  Needs no server.
 */
#ifndef SR_FORMAT_CODEC_H
#define SR_FORMAT_CODEC_H

/* The numbers are part of the format. */
typedef enum Codec
{
	CODEC_NONE,
	CODEC_LZ4,
	CODEC_ZSTD,
	CODECS
} Codec;

/*
 * A batch with a larger event is stored as it is.  So this is also the most
 * that a header, damaged or not, can make a reader allocate for decompressing.
 */
#define MAX_COMPRESSED_RAW_BYTES (16 * 1024 * 1024)

extern const char *const codec_names[CODECS];

extern bool codec_is_available(Codec codec);
extern size_t codec_compress(Codec codec, const char *raw, size_t raw_bytes,
							 char *out, size_t space, bool hard);
extern bool codec_decompress(Codec codec, const char *stored,
							 size_t stored_bytes, char *out, size_t raw_bytes);

#endif
