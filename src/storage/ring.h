/*
 * ring.h
 *	  One stream's pages in shared memory.
 */
#ifndef SR_RING_H
#define SR_RING_H

#include "format/page.h"
#include "storage/pool.h"

/* Changed only by the holder of the stream's append lock. */
typedef struct Ring
{
	ChunkOwner owner;
	int64 oldest_chunk; /* the ring owns no chunk outside these two */
	int64 head_chunk;
	ChunkRef head; /* of head_chunk; the pool may have taken it back */
	pg_atomic_uint64 scrubbed_pos; /* a reader must not trust earlier bytes */
} Ring;

extern int64 ring_chunks_for(int64 max_bytes);
extern void ring_init(Ring *ring);
extern bool ring_append(Ring *ring, const BatchImage *image);
extern void ring_release(Ring *ring, uint64 tail_pos, bool empty);
extern void ring_rewind(Ring *ring, uint64 pos);
extern size_t ring_read(Ring *ring, uint64 pos, size_t bytes, char *out);
extern bool ring_read_page_header(Ring *ring, uint64 number, char *out);
extern void ring_prefetch(Ring *ring, uint64 pos);
extern void ring_set_state(Ring *ring, uint64 batch_pos, uint8 state);
extern void ring_add_page(Ring *ring, uint64 number);
extern void ring_splice(Ring *ring, uint64 number, const char *anew,
						uint64 from, uint64 to);
extern void ring_scrub(Ring *ring, uint64 tail_pos, uint64 head_pos);

#endif
