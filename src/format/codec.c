/*
 * codec.c
 *	  Compressing a batch's events, with the libraries that the server has.
 *
 * Nothing here raises an error.  Zstandard's two contexts take a few hundred
 * kilobytes, from malloc, and last as long as the process.
 */
#include "c.h"

#ifdef USE_LZ4
#include <lz4.h>
#include <lz4hc.h>
#endif
#ifdef USE_ZSTD
#include <zstd.h>
#endif

#include "format/codec.h"

/* Higher levels take twice the time for a few percent. */
#define ZSTD_LEVEL 1
#define ZSTD_HARD_LEVEL 19

const char *const codec_names[CODECS] = {"none", "lz4", "zstd"};

bool
codec_is_available(Codec codec)
{
#ifdef USE_LZ4
	if (codec == CODEC_LZ4)
		return true;
#endif
#ifdef USE_ZSTD
	if (codec == CODEC_ZSTD)
		return true;
#endif
	return codec == CODEC_NONE;
}

/* Returns the bytes written, or 0 if too many.  hard is slow, but smaller. */
size_t
codec_compress(Codec codec, const char *raw, size_t raw_bytes, char *out,
			   size_t space, bool hard)
{
#ifdef USE_LZ4
	if (codec == CODEC_LZ4)
		return hard ? LZ4_compress_HC(raw, out, (int) raw_bytes, (int) space,
									  LZ4HC_CLEVEL_MAX)
					: LZ4_compress_default(raw, out, (int) raw_bytes,
										   (int) space);
#endif
#ifdef USE_ZSTD
	if (codec == CODEC_ZSTD)
	{
		static ZSTD_CCtx *context;
		size_t bytes;

		if (context == NULL && (context = ZSTD_createCCtx()) == NULL)
			return 0;
		bytes = ZSTD_compressCCtx(context, out, space, raw, raw_bytes,
								  hard ? ZSTD_HARD_LEVEL : ZSTD_LEVEL);
		return ZSTD_isError(bytes) ? 0 : bytes;
	}
#endif
	return 0;
}

/* False unless the input gives exactly raw_bytes.  Writes no more than that. */
bool
codec_decompress(Codec codec, const char *stored, size_t stored_bytes,
				 char *out, size_t raw_bytes)
{
#ifdef USE_LZ4
	if (codec == CODEC_LZ4)
		return LZ4_decompress_safe(stored, out, (int) stored_bytes,
								   (int) raw_bytes) == (int) raw_bytes;
#endif
#ifdef USE_ZSTD
	if (codec == CODEC_ZSTD)
	{
		static ZSTD_DCtx *context;

		return (context != NULL || (context = ZSTD_createDCtx()) != NULL) &&
			   ZSTD_decompressDCtx(context, out, raw_bytes, stored,
								   stored_bytes) == raw_bytes;
	}
#endif
	return false;
}
