/*
 * stream.c
 *	  A stream's append lock, and its committed settings.
 *
 * alter_stream excludes no publisher and no reader, and a backend that already
 * has a lock on a relation does not notice a change to its catalog row.  So
 * the settings that count are those in shared memory.  They change only when
 * a transaction has committed, which is why no rollback has to undo an
 * eviction.  A standby has nothing to evict, and goes by the catalog.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "portability/instr_time.h"
#include "storage/spin.h"
#include "stream/shared.h"
#include "stream/stream.h"
#include "utils/builtins.h"
#include "utils/inval.h"

#define SPIN_USECS 20
#define SPINS_PER_TRY 16

/* Bring stream->settings up to date.  On a standby, hold no LWLock. */
void
stream_refresh_settings(Stream *stream)
{
	StreamShared *shared = stream->shared;

	if (stream->standby)
	{
		AcceptInvalidationMessages();
		stream->settings = settings_of_relation(stream->rel);
		return;
	}
	if (stream->settings_version ==
		pg_atomic_read_u32(&shared->settings_version))
		return;
	LWLockAcquire(&shared->state_lock, LW_SHARED);
	stream->settings = shared->settings;
	stream->settings_version = pg_atomic_read_u32(&shared->settings_version);
	LWLockRelease(&shared->state_lock);
}

/*
 * Other settings are about to be committed.  Loading under those would not
 * repeat what has been evicted under these, so that is saved from now on.
 */
void
stream_expect_settings(Stream *stream)
{
	stream_lock(stream);
	stream->shared->has_settings_in_flight = true;
	stream_save(stream);
	stream_unlock(stream);
}

/*
 * Put settings into force.  The caller has opened the stream in this
 * transaction, and still has its lock.  Cannot fail.
 */
void
stream_commit_settings(Oid relid, const StreamSettings *settings)
{
	StreamShared *shared = registry_find(relid);

	if (shared == NULL)
		return;
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	shared->settings = *settings;
	pg_atomic_fetch_add_u32(&shared->settings_version, 1);
	LWLockRelease(&shared->state_lock);

	/* A narrower bound may have opened a gap. */
	wake_all(shared->waiters);
}

/* Take the append lock, unless someone has it. */
bool
stream_try_lock(Stream *stream)
{
	Assert(!stream->standby && !LWLockHeldByMe(&stream->shared->append_lock));
	if (!LWLockConditionalAcquire(&stream->shared->append_lock, LW_EXCLUSIVE))
		return false;
	stream_refresh_settings(stream);
	return true;
}

/*
 * Take the append lock.  An append is usually over sooner than a process can
 * sleep and be woken, so try for that long first.
 */
void
stream_lock(Stream *stream)
{
	instr_time start;
	instr_time waited;

	if (stream_try_lock(stream))
		return;
	INSTR_TIME_SET_CURRENT(start);
	do
	{
		for (int i = 0; i < SPINS_PER_TRY; i++)
			pg_spin_delay();
		if (stream_try_lock(stream))
			return;
		INSTR_TIME_SET_CURRENT(waited);
		INSTR_TIME_SUBTRACT(waited, start);
	} while (INSTR_TIME_GET_MICROSEC(waited) < SPIN_USECS);
	LWLockAcquire(&stream->shared->append_lock, LW_EXCLUSIVE);
	stream_refresh_settings(stream);
}

/*
 * Take the append lock for a change that recovery could not work out again,
 * such as new numbering.  stream_unlock then writes the meta page, even of a
 * memory-only stream.  The transaction gets an id, since the commit of one
 * without an id would not flush that write.
 */
void
stream_lock_to_save(Stream *stream)
{
	GetTopTransactionId();
	stream_lock(stream);
	stream->saves_at_unlock = true;
}

void
stream_unlock(Stream *stream)
{
	StreamShared *shared = stream->shared;

	if (stream->saves_at_unlock)
	{
		stream->saves_at_unlock = false;
		journal_save(&shared->journal, stream->rel, &shared->state);
	}
	LWLockRelease(&shared->append_lock);
}

/* Write a durable stream's state to its meta page, if that has changed. */
void
stream_save(Stream *stream)
{
	AssertAppendLocked(stream->shared);
	if (stream->settings.durable)
		journal_save(&stream->shared->journal, stream->rel,
					 &stream->shared->state);
}

/*
 * The pages that hold events, for a caller that is about to write over other
 * blocks or cut them off.  A crash brings back the tail that the meta page
 * shows, so this saves the state first.
 */
LivePages
stream_pages_in_use(Stream *stream)
{
	stream_save(stream);
	return StateLivePages(&stream->shared->state);
}

/* Count events that were not stored. */
void
stream_count(Stream *stream, Counter counter, int64 events)
{
	stream_lock(stream);
	stream->shared->state.hot.counters[counter] += events;
	stream_unlock(stream);
}

/*
 * With synchronous_commit off, a crash could undo a commit that someone has
 * seen, and give its numbers to other events.  So whatever hands a number out
 * of this folder calls this first.
 */
void
stream_flush(Stream *stream)
{
	XLogRecPtr lsn;

	/* The commit was seen first; pairs with the barrier in append.c. */
	pg_read_barrier();
	lsn = pg_atomic_read_u64(&stream->shared->commit_lsn);
	if (!XLogRecPtrIsInvalid(lsn))
		XLogFlush(lsn);
}

/* Of the two streams of a move, at most one takes publishers and consumers. */
void
stream_require_in_service(const Stream *stream)
{
	if (stream->settings.following)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("stream \"%s\" is following one on another server",
					stream->name),
			 errhint(
				 "Use that one, or finish the move with stream_ring.take_over.")));
	if (stream->settings.moved)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("stream \"%s\" has moved to another server", stream->name),
			 errhint(
				 "Use that one. If the move was given up, run ALTER TABLE %s RESET (moved).",
				 quote_qualified_identifier(STREAM_SCHEMA, stream->name))));
}

/* Ask to be woken from wake_nap at the stream's next change. */
void
stream_watch(Stream *stream)
{
	wake_watch(stream->shared->waiters);
}

char *
format_bytes(int64 bytes)
{
	return TextDatumGetCString(
		DirectFunctionCall1(pg_size_pretty, Int64GetDatum(bytes)));
}
