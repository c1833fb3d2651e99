/*
 * recovery.c
 *	  Bringing a stream's window from its meta page into shared memory.
 *
 * Whoever first opens a stream after a start or a promotion does this.  It
 * reads the meta page, so it takes no longer for a large stream.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "common/pg_prng.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "log/dedupe.h"
#include "log/recovery.h"
#include "log/settle.h"
#include "utils/timestamp.h"

#include "util/compat.h"
#include "util/fault.h"

/* A lease covers about this long at the recent rate, and no less than this. */
#define LEASE_SECONDS 5
#define MIN_LEASE_NUMBERS 1024

/* A memory-only stream has lost everything that it may have numbered. */
static void
forget_events(StreamState *state)
{
	StateHot *hot = &state->hot;
	TimestampTz now = GetCurrentTimestamp();
	Mark end = {0, Max(hot->head.seq, state->cold.reserved_seq + 1), 0};

	if (StateIsEmpty(state))
		hot->tail_time = hot->head_time;
	hot->tail.ordinal = 0;
	state_evict(state, &end, LOSS_RESTART, now, 0, now);
	hot->head = end;
	hot->settled_pos = 0;
	hot->settled_seq = end.seq;
	hot->ids = (IdWindow){0};
	memset(hot->counters, 0, sizeof(hot->counters));
}

/* Recovery keeps the label of the base backup that it started from. */
static int64
backup_id(void)
{
	char label[MAXPGPATH];
	FILE *file = AllocateFile(BACKUP_LABEL_OLD, PG_BINARY_R);
	size_t bytes;

	if (file == NULL)
		return 0;
	bytes = fread(label, 1, sizeof(label), file);
	FreeFile(file);
	return (int64) crc_of(label, bytes) + 1;
}

/* The same dump or backup may be restored twice, and the two must land apart.
 */
static int64
random_distance(void)
{
	return (int64) pg_prng_uint64_range(&pg_global_prng_state, 0,
										FORK_STRIDE / 2);
}

static void
fork_history(StreamState *state, int64 distance)
{
	state_fork(state,
			   Max(state_position(state, state->hot.head.seq - 1),
				   state->cold.restored_seq),
			   distance);
}

/*
 * After a promotion or the start of a backup, the history left behind may
 * have given out numbers that this one has not, and committed batches that
 * are void here.  Timelines only grow, so sibling histories land apart.
 */
static void
follow_history(Stream *stream)
{
	StreamState *state = &stream->shared->state;
	StateCold *cold = &state->cold;
	int64 timeline = GetWALInsertionTimeLine();
	int64 backup = backup_id();
	bool from_backup = backup != 0 && backup != cold->backup_id;

	/* pg_upgrade starts the timelines afresh under a new system identifier. */
	if (cold->system_id != GetSystemIdentifier())
		cold->timeline = 1;
	if (cold->system_id != 0 && (timeline > cold->timeline || from_backup))
	{
		settle_batches(stream, &cold->forks);
		fork_history(state, Max(1, timeline - cold->timeline) * FORK_STRIDE +
								(from_backup ? random_distance() : 0));
	}
	cold->system_id = GetSystemIdentifier();
	cold->timeline = timeline;
	cold->backup_id = backup;
}

/* Before a restored stream's first new event.  Needs the append lock. */
void
recovery_end_restore(Stream *stream)
{
	LWLockAcquire(&stream->shared->state_lock, LW_EXCLUSIVE);
	fork_history(&stream->shared->state, FORK_STRIDE + random_distance());
	LWLockRelease(&stream->shared->state_lock);
}

static void
load_state(Stream *stream)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;
	const StreamSettings *settings = &stream->settings;

	ring_release(&shared->ring, 0, true);
	registry_drop_ids(shared, 0);
	shared->ring.owner.cache = settings->durable;
	shared->horizon.horizon = (AckHorizon){.holds = true};
	pg_atomic_fetch_add_u64(&shared->horizon.changes, 1);

	if (!journal_load(stream->rel, state))
	{
		state_init(state);
		journal_plan(&state->cold, settings->durable ? settings->max_bytes : 0,
					 settings->dedupe_ids);
		state->hot.head_time = settings->durable ? 0 : GetCurrentTimestamp();
	}
	else if (!settings->durable)
		forget_events(state);

	FAULT_POINT("recovery");
	follow_history(stream);
	pg_atomic_write_u64(&shared->committed_seq,
						Max(state_position(state, state->hot.head.seq - 1),
							state->cold.restored_seq));
}

/*
 * Load the window unless that is done.  A rewrite, or its rollback, gives the
 * relation another file: a durable stream then loads again, and a memory-only
 * one keeps its ring and leases its numbers in that file too.
 */
void
recovery_load(Stream *stream)
{
	StreamShared *shared = stream->shared;
	uint64 file = RelationFileId(stream->rel);

	if (pg_atomic_read_u64(&shared->file) == file)
	{
		/* Pairs with the barrier below. */
		pg_read_barrier();
		return;
	}

	LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	if (pg_atomic_read_u64(&shared->file) != file)
	{
		XLogRecPtr lsn;

		if (pg_atomic_read_u64(&shared->file) == 0 || stream->settings.durable)
		{
			pg_atomic_write_u64(&shared->file, 0);
			load_state(stream);
		}
		lsn = journal_open(&shared->journal, stream->rel, &shared->state);
		if (!stream->settings.durable && shared->state.cold.reserved_seq > 0)
			XLogFlush(lsn);
		pg_write_barrier();
		pg_atomic_write_u64(&shared->file, file);
	}
	LWLockRelease(&shared->append_lock);
}

/* Settle, and write a durable stream's window.  Needs the append lock. */
void
recovery_save(Stream *stream)
{
	settle_batches(stream, NULL);
	if (!stream->skip_ids)
		dedupe_settle(stream);
	if (stream->settings.durable)
		journal_save(&stream->shared->journal, stream->rel,
					 &stream->shared->state);
}

/*
 * Give a new stream the numbering of a dumped one.  This does not roll back,
 * but the stream's creation does.
 */
void
recovery_restore(Stream *stream, const StreamState *saved)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;
	StateCold *cold = &state->cold;

	/* Without an id, the commit would not flush what this logs. */
	GetTopTransactionId();
	LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	if (state->hot.head.seq > 1 && !cold->restoring)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot restore into stream \"%s\", which has had events",
					stream->name),
			 errhint("Restore into a new stream.")));

	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	for (int i = 0; i < COUNTERS && cold->restored_seq < 0; i++)
		if (i != COUNT_PUBLISHED_BYTES && i != COUNT_PUBLISHED_BATCHES)
			state->hot.counters[i] += saved->hot.counters[i];
	cold->restoring = true;
	cold->restored_seq = saved->cold.restored_seq;
	cold->holes = saved->cold.holes;
	cold->forks = saved->cold.forks;
	cold->evictions = saved->cold.evictions;
	cold->drops = saved->cold.drops;
	LWLockRelease(&shared->state_lock);
	atomic_raise(&shared->committed_seq, cold->restored_seq);

	journal_save(&shared->journal, stream->rel, state);
	LWLockRelease(&shared->append_lock);
}

/*
 * Before a memory-only stream gives out numbers up to last_seq, make sure
 * that a restart would resume above them.  Needs the append lock.
 */
void
recovery_reserve_seq(Stream *stream, int64 last_seq)
{
	StreamShared *shared = stream->shared;
	StreamState state;
	double events;
	double bytes;

	if (stream->settings.durable || last_seq <= shared->state.cold.reserved_seq)
		return;

	stats_rates(&shared->stats.traffic, GetCurrentTimestamp(), &events, &bytes);
	state = shared->state;
	state.cold.reserved_seq =
		last_seq + Max(MIN_LEASE_NUMBERS, (int64) (events * LEASE_SECONDS));
	FAULT_POINT("lease");
	XLogFlush(journal_save(&shared->journal, stream->rel, &state));
	shared->state.cold.reserved_seq = state.cold.reserved_seq;
}
