/*
 * reservation.c
 *	  What a stream reserves of the pool, and when.
 *
 * A memory-only ring and a dedupe window are reserved in full, so that a
 * commit never finds the pool empty.  There is one rule: each of the two has
 * the most of what the committed settings need, what an uncommitted
 * alter_stream was promised, and what it still holds from before a shrink.
 *
 * After a restart with a smaller pool a stream may go without.  It can then be
 * read, altered and dropped, but takes no events.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "stream/reservation.h"
#include "stream/shared.h"
#include "utils/builtins.h"
#include "utils/syscache.h"

#define ChunkBytes(chunks) format_bytes((chunks) * (int64) CHUNK_BYTES)
#define Total(reservation) ((reservation).ring + (reservation).ids)

static Reservation
needed_by(const StreamSettings *settings)
{
	return (Reservation){
		settings->durable ? 0 : ring_chunks_for(settings->max_bytes),
		id_index_chunks_for(settings->dedupe_ids), settings->dedupe_ids};
}

static Reservation
larger(Reservation a, Reservation b)
{
	return (Reservation){Max(a.ring, b.ring), Max(a.ids, b.ids),
						 Max(a.dedupe_ids, b.dedupe_ids)};
}

static int64
share_of(int64 whole)
{
	return whole * registry_role_share_percent / 100;
}

/* Apply the rule, as if the ring held that many more chunks. */
static bool
adjust(StreamShared *shared, int64 more)
{
	Reservation held = {shared->ring.owner.cache
							? 0
							: pg_atomic_read_u32(&shared->ring.owner.chunks) +
								  more,
						pg_atomic_read_u32(&shared->ids.owner.chunks)};
	Reservation needed;

	AssertAppendLocked(shared);
	LWLockAcquire(&shared->state_lock, LW_SHARED);
	needed = needed_by(&shared->settings);
	LWLockRelease(&shared->state_lock);
	needed = larger(larger(needed, held), shared->promised);
	return Total(needed) == shared->reserved_chunks ||
		   registry_reserve(shared, Total(needed));
}

/* Apply the rule.  Only a rise can fail, and it then changes nothing. */
bool
reservation_adjust(StreamShared *shared)
{
	return adjust(shared, 0);
}

/* Before a memory-only ring takes more chunks without evicting for them. */
void
reservation_require_more(Stream *stream, int64 chunks)
{
	if (!adjust(stream->shared, chunks))
		ereport(
			ERROR,
			(errcode(ERRCODE_POOL_EXHAUSTED),
			 errmsg("the memory pool has no room for stream \"%s\"",
					stream->name),
			 errdetail("It is full, and must grow by %s.", ChunkBytes(chunks)),
			 errhint("Trim the stream, or raise stream_ring.max_memory.")));
}

/*
 * CREATE DATABASE copies streams without any check of shares.  So a copy
 * counts against the owner of its database.  Invalid if that is a superuser.
 */
Oid
reservation_payer_of_copies(void)
{
	HeapTuple tuple =
		SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
	Oid owner = ((Form_pg_database) GETSTRUCT(tuple))->datdba;

	heap_freetuple(tuple);
	return superuser_arg(owner) ? InvalidOid : owner;
}

/* May the role open one more stream? */
bool
reservation_role_has_slot(Oid role)
{
	int64 chunks;
	int streams = registry_count();

	if (streams >= share_of(registry_max_streams))
		registry_role_usage(role, &chunks, &streams);
	return streams < share_of(registry_max_streams);
}

static bool
copy_would_pass_share(Stream *stream, int64 more_chunks)
{
	Oid payer = stream->shared->state.cold.is_copy
					? reservation_payer_of_copies()
					: InvalidOid;
	int64 chunks;
	int streams;

	if (!OidIsValid(payer))
		return false;
	registry_role_usage(payer, &chunks, &streams);
	return chunks + more_chunks > share_of(pool_total_chunks());
}

/* Raise the stream's reservation to what its settings need, if possible. */
bool
reservation_claim(Stream *stream)
{
	int64 lacking =
		Total(needed_by(&stream->settings)) - stream->shared->reserved_chunks;
	bool granted;

	if (lacking <= 0)
		return true;
	if (copy_would_pass_share(stream, lacking))
		return false;
	stream_lock(stream);
	granted = reservation_adjust(stream->shared);
	stream_unlock(stream);
	return granted;
}

void
reservation_report_no_room(Stream *stream, const StreamSettings *settings)
{
	int64 needed = Total(needed_by(settings));
	int64 reserved;
	int64 used;

	pool_usage(&reserved, &used);
	ereport(
		ERROR,
		(errcode(ERRCODE_POOL_EXHAUSTED),
		 errmsg("the memory pool has no room for stream \"%s\"", stream->name),
		 copy_would_pass_share(stream, needed - stream->shared->reserved_chunks)
			 ? errdetail(
				   "It needs %s, and was copied with its database, whose owner has no such share of the pool left.",
				   ChunkBytes(needed))
			 : errdetail(
				   "It needs %s, and other streams have reserved %s of the pool's %s.",
				   ChunkBytes(needed),
				   ChunkBytes(reserved - stream->shared->reserved_chunks),
				   ChunkBytes(pool_total_chunks())),
		 errhint(
			 "Lower max_bytes or dedupe_ids, use a durable stream, or raise stream_ring.max_memory and restart the server.")));
}

void
reservation_require(Stream *stream)
{
	if (!reservation_claim(stream))
		reservation_report_no_room(stream, &stream->settings);
}

/*
 * Must memory be set aside before wanted replaces current?  Not if a stream
 * that goes without its reservation is being made smaller on the whole: a
 * promise would come on top of the old size, which the pool cannot give.  Such
 * a stream claims its memory at its next publish.
 */
static bool
needs_promise(const StreamShared *shared, Reservation current,
			  Reservation wanted)
{
	if (shared->reserved_chunks < Total(current) &&
		Total(wanted) <= Total(current))
		return false;
	return wanted.ring > current.ring || wanted.dedupe_ids > current.dedupe_ids;
}

/*
 * Set aside what settings will need once they commit, if they need more.
 * *before is what a rollback passes to reservation_reset_promise.
 */
bool
reservation_promise(Stream *stream, const StreamSettings *settings,
					Reservation *before)
{
	StreamShared *shared = stream->shared;
	Reservation wanted = needed_by(settings);
	bool granted = true;

	stream_lock(stream);
	*before = shared->promised;
	if (needs_promise(shared, needed_by(&stream->settings), wanted))
	{
		shared->promised = larger(*before, wanted);
		if (!(granted = reservation_adjust(shared)))
			shared->promised = *before;
	}
	stream_unlock(stream);
	return granted;
}

/* For the end of the transaction that got the promise.  Cannot fail. */
void
reservation_reset_promise(Oid relid, Reservation promised)
{
	StreamShared *shared = registry_find(relid);

	if (shared == NULL)
		return;
	LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	shared->promised = promised;
	shared->has_settings_in_flight = false;
	reservation_adjust(shared);
	LWLockRelease(&shared->append_lock);
}

/* After a stream was made or grown: has its owner more than its share? */
void
reservation_check_role(Stream *stream, const StreamSettings *settings)
{
	Oid owner = stream->shared->owner;
	int64 chunks;
	int streams;
	int64 chunk_share = share_of(pool_total_chunks());
	int64 stream_share = share_of(registry_max_streams);

	if (superuser())
		return;
	registry_role_usage(owner, &chunks, &streams);
	if (streams > stream_share ||
		(chunks > chunk_share && Total(needed_by(settings)) > 0))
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
