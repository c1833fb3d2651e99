/*
 * restore.h
 *	  Giving a stream the numbers that it had elsewhere, or before.
 */
#ifndef SR_STREAM_RESTORE_H
#define SR_STREAM_RESTORE_H

#include "stream/stream.h"

extern void restore_numbering(Stream *stream, const StreamState *saved);
extern void restore_after_dropped(Stream *stream, int64 last_seq);
extern bool restore_last_seq_of(Oid relid, int64 *last_seq);
extern bool restore_last_batch(Stream *stream, Batch *batch);
extern int64 restore_resume_following(Stream *stream);
extern void restore_distrust_copy(Stream *stream);
extern void restore_note_left_behind(Stream *stream);

/* For this folder alone, under the append lock. */
extern Space restore_room_for_replacement(Stream *stream);
extern void restore_continue(Stream *stream, const BatchHeader *first);
extern void restore_replace_last(Stream *stream, BatchImage *image,
								 TimestampTz now);

#endif
