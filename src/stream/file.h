/*
 * file.h
 *	  The size of a stream's file.
 */
#ifndef SR_STREAM_FILE_H
#define SR_STREAM_FILE_H

#include "format/layout.h"
#include "stream/stream.h"

extern int64 file_limit_bytes(const Stream *stream);
extern bool file_is_oversized(Stream *stream);
extern bool file_compact(Stream *stream);
extern bool file_can_truncate(Stream *stream);
extern void file_truncate(Stream *stream);
extern void file_rewrite(Stream *stream, Relation to);

/* For this folder alone, under the append lock. */
extern void file_place_batch(Stream *stream, const Batch *batch);
extern int64 file_turn_to_copies(Stream *stream, LivePages run, int64 end_page);

#endif
