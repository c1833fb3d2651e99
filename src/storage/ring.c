/*
 * ring.c
 *	  One stream's pages in shared memory.
 *
 * Page n is in chunk n / CHUNK_PAGES.  A memory-only ring has every retained
 * page.  A durable ring is a cache of its journal, and any chunk of it may be
 * missing.  Bytes below the stream's head never change, but for a batch's
 * state, so a reader copies without a lock and then asks the pool whether the
 * chunk was still the ring's.  For the one exception, see ring_splice.
 */
#include "postgres.h"

#include "storage/ring.h"

#define PREFETCH_BYTES 512

#define ChunkOfPage(number) ((int64) ((number) / CHUNK_PAGES))
#define OffsetOfPage(number) ((int) ((number) % CHUNK_PAGES) * BLCKSZ)

/* The most chunks that max_bytes of pages can touch. */
int64
ring_chunks_for(int64 max_bytes)
{
	return (max_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES + 1;
}

void
ring_init(Ring *ring)
{
	pool_init_owner(&ring->owner);
	pg_atomic_init_u64(&ring->scrubbed_pos, 0);
	ring->oldest_chunk = 0;
	ring->head_chunk = -1;
}

/* Pin the chunk to write a page in.  A new chunk starts at a page's start. */
static bool
ring_pin(Ring *ring, uint64 number, bool starts_page)
{
	int64 chunk = ChunkOfPage(number);

	if (chunk == ring->head_chunk && pool_pin(&ring->head))
		return true;
	if (!starts_page ||
		!pool_acquire(&ring->owner, chunk, OffsetOfPage(number), &ring->head))
		return false;
	if (ring->head_chunk < 0)
		ring->oldest_chunk = chunk;
	ring->head_chunk = chunk;
	return true;
}

/*
 * Write a batch at the head.  Returns whether the ring has all of it; one
 * that is no cache always does, given its reservation.
 */
bool
ring_append(Ring *ring, const BatchImage *image)
{
	const Batch *batch = &image->batch;
	uint64 last = PosPage(BatchEndPos(batch) - 1);
	uint64 number = PosPage(batch->pos);
	bool whole = true;

	while (number <= last)
	{
		uint64 through =
			Min(last, number - number % CHUNK_PAGES + CHUNK_PAGES - 1);

		if (!ring_pin(ring, number, batch->pos <= PageStartPos(number)))
		{
			whole = false;
			number++;
			continue;
		}
		for (; number <= through; number++)
			page_write_batch(pool_data(&ring->head) + OffsetOfPage(number),
							 number, image);
		pool_unpin(&ring->head);
	}

	/*
	 * A full ring's next bytes are in no cache, and a small batch would wait.
	 */
	for (int ahead = 0; whole && ahead < PREFETCH_BYTES; ahead += 64)
		__builtin_prefetch(pool_data(&ring->head) + OffsetOfPage(last) +
							   PosOffset(BatchEndPos(batch) - 1) + ahead,
						   1);
	return whole;
}

/* Give back the chunks that lie wholly before the tail, or all of them. */
void
ring_release(Ring *ring, uint64 tail_pos, bool empty)
{
	int64 keep =
		empty ? ring->head_chunk + 1
			  : Min(ChunkOfPage(PosPage(tail_pos)), ring->head_chunk + 1);

	for (; ring->oldest_chunk < keep; ring->oldest_chunk++)
		pool_release(&ring->owner, ring->oldest_chunk);
	if (ring->oldest_chunk > ring->head_chunk)
	{
		ring->oldest_chunk = 0;
		ring->head_chunk = -1;
		pg_atomic_write_u64(&ring->scrubbed_pos, 0);
	}
}

/* Move the head back to a position.  Nobody may be reading the ring. */
void
ring_rewind(Ring *ring, uint64 pos)
{
	int64 chunk = ChunkOfPage(PosPage(pos));

	for (; ring->head_chunk > chunk && ring->head_chunk >= ring->oldest_chunk;
		 ring->head_chunk--)
		pool_release(&ring->owner, ring->head_chunk);
	if (!pool_find(&ring->owner, ring->head_chunk, OffsetOfPage(PosPage(pos)),
				   &ring->head))
		ring_release(ring, 0, true);
}

/*
 * Were the bytes just copied from pos on the ring's, and not blanked?  The
 * chunk is looked at last, since scrubbed_pos is reset once all are given back.
 */
static bool
was_intact(Ring *ring, const ChunkRef *ref, uint64 pos)
{
	/* Pairs with the exchange in ring_scrub. */
	pg_read_barrier();
	return pos >= pg_atomic_read_u64(&ring->scrubbed_pos) &&
		   pool_still_valid(ref);
}

/* Copy data up to the end of its chunk.  Returns the bytes copied, or 0. */
size_t
ring_read(Ring *ring, uint64 pos, size_t bytes, char *out)
{
	int64 chunk = ChunkOfPage(PosPage(pos));
	ChunkRef ref;
	size_t done = 0;

	if (!pool_find(&ring->owner, chunk, OffsetOfPage(PosPage(pos)), &ref))
		return 0;
	while (done < bytes && ChunkOfPage(PosPage(pos + done)) == chunk)
	{
		int offset = PosOffset(pos + done);
		size_t part = Min(bytes - done, (size_t) (BLCKSZ - offset));

		/* GCC would inline memcpy as a string move, which is slower. */
		memmove(out + done,
				pool_data(&ref) + OffsetOfPage(PosPage(pos + done)) + offset,
				part);
		done += part;
	}
	return was_intact(ring, &ref, pos) ? done : 0;
}

/* out takes PAGE_HEADER_BYTES. */
bool
ring_read_page_header(Ring *ring, uint64 number, char *out)
{
	ChunkRef ref;

	if (!pool_find(&ring->owner, ChunkOfPage(number), OffsetOfPage(number),
				   &ref))
		return false;
	memcpy(out, pool_data(&ref) + OffsetOfPage(number), PAGE_HEADER_BYTES);
	return was_intact(ring, &ref, PageStartPos(number));
}

void
ring_prefetch(Ring *ring, uint64 pos)
{
	int offset = OffsetOfPage(PosPage(pos));
	ChunkRef ref;

	if (pool_find(&ring->owner, ChunkOfPage(PosPage(pos)), offset, &ref))
		__builtin_prefetch(pool_data(&ref) + offset + PosOffset(pos));
}

/* Change a batch's state, if the ring has it.  Needs no lock; cannot fail. */
void
ring_set_state(Ring *ring, uint64 batch_pos, uint8 state)
{
	uint64 number = PosPage(batch_pos);

	pool_set_byte(&ring->owner, ChunkOfPage(number),
				  OffsetOfPage(number) + PosOffset(batch_pos), state);
}

/* Start an empty page after the head, in a ring that has reserved it. */
void
ring_add_page(Ring *ring, uint64 number)
{
	if (!ring_pin(ring, number, true))
		elog(ERROR, "the memory pool lacks a chunk that was reserved");
	page_init(pool_data(&ring->head) + OffsetOfPage(number), number, NULL);
	pool_unpin(&ring->head);
}

/*
 * As page_splice, if the ring has the page.  The caller must see to it that
 * readers discard what they copy meanwhile.
 */
void
ring_splice(Ring *ring, uint64 number, const char *anew, uint64 from, uint64 to)
{
	ChunkRef ref;

	if (!pool_find(&ring->owner, ChunkOfPage(number), OffsetOfPage(number),
				   &ref) ||
		!pool_pin(&ref))
		return;
	page_splice(pool_data(&ref) + OffsetOfPage(number), number, anew, from, to);
	pool_unpin(&ref);
}

/* Blank part of a chunk, if the ring has it. */
static void
blank(Ring *ring, int64 chunk, int from, int to)
{
	ChunkRef ref;

	if (pool_find(&ring->owner, chunk, CHUNK_BYTES, &ref) && pool_pin(&ref))
	{
		memset(pool_data(&ref) + from, 0, to - from);
		pool_unpin(&ref);
	}
}

/*
 * Blank what the ring's chunks have before the tail, and after the head, where
 * they still have the bytes of their last owner.  The tail's page keeps its
 * header.
 */
void
ring_scrub(Ring *ring, uint64 tail_pos, uint64 head_pos)
{
	int tail_page = OffsetOfPage(PosPage(tail_pos));
	int64 tail_chunk = ChunkOfPage(PosPage(tail_pos));

	/* A full barrier, which pairs with the one in was_intact. */
	pg_atomic_exchange_u64(&ring->scrubbed_pos, tail_pos);
	blank(ring, tail_chunk, 0, tail_page);
	blank(ring, tail_chunk, tail_page + PAGE_HEADER_BYTES,
		  tail_page + PosOffset(tail_pos));
	blank(ring, ChunkOfPage(PosPage(head_pos - 1)),
		  OffsetOfPage(PosPage(head_pos - 1)) + PosOffset(head_pos - 1) + 1,
		  CHUNK_BYTES);
}
