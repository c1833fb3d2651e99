/*
 * store.h
 *	  Reading a stream's bytes from ring or journal, and finding a batch.
 */
#ifndef SR_STREAM_STORE_H
#define SR_STREAM_STORE_H

#include "stream/stream.h"

/* What store_seek looks for: the first batch that... */
typedef enum SeekKey
{
	SEEK_SEQ,	 /* has the number, or a later one */
	SEEK_TIME,	 /* was published at or after the time */
	SEEK_POS,	 /* starts at or after the position */
	SEEK_ORDINAL /* starts at or after the ordinal */
} SeekKey;

typedef struct Found
{
	Mark mark;
	TimestampTz last_time; /* no event before the mark is later */
	TimestampTz next_time; /* of the batch at the mark, if there is one */
} Found;

extern void store_copy_state(Stream *stream, StreamState *state);
extern int64 store_addressed_seq(Stream *stream, bool if_retained);
extern bool store_read(Stream *stream, const StreamState *state, uint64 pos,
					   size_t bytes, char *out, bool *from_journal);
extern bool store_read_page_header(Stream *stream, const StreamState *state,
								   uint64 number, StreamPageHeader *header);
extern bool store_read_header(Stream *stream, const StreamState *state,
							  uint64 pos, Batch *batch);
extern void store_decode_header(Stream *stream, const StreamState *state,
								const char *bytes, Batch *batch);
extern bool store_find_next_span(Stream *stream, const StreamState *state,
								 uint64 pos, uint64 *found);
extern const char *store_unpack(Stream *stream, const Batch *batch,
								const char *stored, bool from_journal,
								char *raw);
extern bool store_read_summary(Stream *stream, const StreamState *state,
							   uint64 pos, size_t stored_bytes, char *out);
extern bool store_seek(Stream *stream, const StreamState *state, SeekKey key,
					   int64 target, Found *found);
extern void store_report_corruption(Stream *stream, uint64 pos,
									const char *problem);
/* How much to read at pos, to be sure of having a batch's whole header. */
static inline size_t
store_header_reach(const StreamState *state, uint64 pos)
{
	return Min(LONG_HEADER_BYTES, state->hot.head.pos - pos);
}

#endif
