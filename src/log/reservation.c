/*
 * reservation.c
 *	  What a stream reserves of the pool, and when.
 *
 * A memory-only ring and a dedupe window are reserved in full, so that a
 * commit never finds the pool empty.  After a restart with a smaller pool a
 * stream may go without: it can be read, altered and dropped, but takes no
 * events.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "log/reservation.h"
#include "log/dedupe.h"
#include "relation/lifecycle.h"
#include "utils/builtins.h"

#define ChunkBytes(chunks) format_bytes((chunks) * (int64) CHUNK_BYTES)

static int64
ring_budget(const StreamSettings *settings)
{
	return settings->durable ? 0 : ring_chunks_for(settings->max_bytes);
}

int64
reservation_chunks(const StreamSettings *settings)
{
	return ring_budget(settings) + dedupe_chunks_for(settings->dedupe_ids);
}

/* A ring or a dedupe window grows before the commit, and shrinks after it. */
static int64
chunks_needed(const Stream *stream)
{
	Stream widest;

	if (stream->settings.durable || !lifecycle_is_altered(stream->relid))
		return reservation_chunks(&stream->settings);
	widest = lifecycle_widest(stream);
	return reservation_chunks(&widest.settings);
}

/* Raise the stream's reservation to what its settings need, if possible. */
bool
reservation_claim(Stream *stream)
{
	int64 chunks = chunks_needed(stream);

	return chunks <= stream->shared->reserved_chunks ||
		   registry_reserve(stream->shared, chunks);
}

/*
 * Lower a reservation to what settings need.  A transaction that failed under
 * wider ones may have left a larger ring or dedupe window, which stays reserved
 * until upkeep frees it.  The other of the two keeps its room to grow.
 */
void
reservation_release(StreamShared *shared, const StreamSettings *settings)
{
	int64 ids = pg_atomic_read_u32(&shared->ids.owner.chunks);
	int64 ring =
		settings->durable ? 0 : pg_atomic_read_u32(&shared->ring.owner.chunks);
	int64 chunks = Max(ring, ring_budget(settings)) +
				   Max(ids, dedupe_chunks_for(settings->dedupe_ids));

	if (chunks < shared->reserved_chunks)
		registry_reserve(shared, chunks);
}

void
reservation_require(Stream *stream)
{
	int64 reserved;
	int64 used;

	if (reservation_claim(stream))
		return;
	pool_usage(&reserved, &used);
	ereport(
		ERROR,
		(errcode(ERRCODE_POOL_EXHAUSTED),
		 errmsg("the memory pool has no room for stream \"%s\"", stream->name),
		 errdetail(
			 "It needs %s, and other streams have reserved %s of the pool's %s.",
			 ChunkBytes(chunks_needed(stream)),
			 ChunkBytes(reserved - stream->shared->reserved_chunks),
			 ChunkBytes(pool_total_chunks())),
		 errhint(
			 "Lower max_bytes or dedupe_ids, use a durable stream, or raise stream_ring.max_memory and restart the server.")));
}

/* After a stream was made or grown: has its owner more than its share? */
void
reservation_check_role(Stream *stream)
{
	Oid owner = stream->rel->rd_rel->relowner;
	int64 chunks;
	int streams;
	int64 chunk_share = pool_total_chunks() * registry_role_share_percent / 100;
	int64 stream_share =
		(int64) registry_max_streams * registry_role_share_percent / 100;

	if (superuser())
		return;
	registry_role_usage(owner, &chunks, &streams);
	if (streams > stream_share ||
		(chunks > chunk_share && reservation_chunks(&stream->settings) > 0))
		ereport(
			ERROR,
			(errcode(ERRCODE_POOL_EXHAUSTED),
			 errmsg(
				 "stream \"%s\" would take role \"%s\" past its share of the server",
				 stream->name, GetUserNameFromId(owner, false)),
			 errdetail(
				 "The role would have %d streams reserving %s. Its share is %lld streams and %s.",
				 streams, ChunkBytes(chunks), (long long) stream_share,
				 ChunkBytes(chunk_share)),
			 errhint(
				 "A superuser can run ALTER ROLE %s SET stream_ring.role_share_percent = 100.",
				 quote_identifier(GetUserNameFromId(owner, false)))));
}
