/*
 * recovery.c
 *	  Bringing a stream's state from its meta page into shared memory.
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
#include "storage/shutdown_state.h"
#include "stream/batch_rewrite.h"
#include "stream/prepared.h"
#include "stream/recovery.h"
#include "stream/reservation.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/upkeep.h"
#include "util/compat.h"
#include "util/fault.h"
#include "utils/inval.h"
#include "utils/timestamp.h"

/* A memory-only stream reserves numbers for this long at its recent rate. */
#define RESERVED_SECONDS 5
#define MIN_RESERVED_NUMBERS 1024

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
	hot->stored_bytes = 0;
	state->cold.layout.dedupe_ids = state->cold.clock_steps = 0;
	state->cold.is_follower = false;
	state->cold.joined_xid = state->cold.doubt_count = 0;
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

/*
 * Skip the numbers that another history may use.  One state can be carried on
 * twice, as by restoring a dump twice or promoting two copies of a standby, so
 * chance must take a part in where each lands.
 */
void
recovery_fork(Stream *stream, int64 strides)
{
	StreamState *state = shared_begin_change(stream->shared);

	state_fork(state,
			   Max(state_position(state, state->hot.head.seq - 1),
				   state->cold.restored_seq),
			   strides * FORK_STRIDE +
				   (int64) pg_prng_uint64_range(&pg_global_prng_state, 0,
												FORK_STRIDE / 2));
	shared_end_change(stream->shared);
}

static bool
was_copied(const StreamState *state)
{
	return state->cold.database != InvalidOid &&
		   state->cold.database != MyDatabaseId;
}

/*
 * After a promotion, the start of a backup or a copy of the database, the
 * history left behind may have given out numbers that this one has not, and
 * committed batches that are void here.
 */
static void
follow_history(Stream *stream)
{
	StreamState *state = &stream->shared->state;
	StateCold *cold = &state->cold;
	int64 timeline = GetWALInsertionTimeLine();
	int64 backup = backup_id();

	/* pg_upgrade starts the timelines afresh under a new system identifier. */
	if (cold->system_id != GetSystemIdentifier())
		cold->timeline = 1;

	/* A stream that follows another gives out no numbers of its own. */
	if (cold->system_id != 0 && !stream->settings.following &&
		(timeline > cold->timeline ||
		 (backup != 0 && backup != cold->backup_id) ||
		 (was_copied(state) && !state_is_new(state))))
	{
		upkeep_settle(stream, &cold->forks);
		recovery_fork(stream, Max(1, timeline - cold->timeline));
	}
	cold->system_id = GetSystemIdentifier();
	cold->timeline = timeline;
	cold->backup_id = backup;
	cold->is_copy |= was_copied(state);
	cold->database = MyDatabaseId;
}

/* Nobody else can use the state until shared->file is set. */
static void
load_state(Stream *stream)
{
	StreamShared *shared = stream->shared;
	const StreamState *state = &shared->state;
	const StreamSettings *settings = &stream->settings;
	StreamState loaded = {0};

	pg_atomic_write_u64(&shared->file, 0);
	ring_release(&shared->ring, 0, true);
	id_index_drop(&shared->ids, 0);
	shared->ring.owner.cache = settings->durable;
	shared->span.known = false;
	shared->last_batch_pos = 0;

	if (!journal_load(stream->rel, &loaded))
	{
		state_init(&loaded);
		loaded.hot.head_time = settings->durable ? 0 : GetCurrentTimestamp();
	}
	else if (!settings->durable)
	{
		shutdown_state_take(stream->relid, journal_meta_lsn(stream->rel),
							&loaded);
		forget_events(&loaded);
	}
	shared_replace_state(shared, &loaded);

	FAULT_POINT("recovery");
	follow_history(stream);
	upkeep_settle_doubts(stream, NULL);
	pg_atomic_write_u64(&shared->committed_seq,
						Max(state_position(state, state->hot.head.seq - 1),
							state->cold.restored_seq));
	prepared_recover(stream->relid);
}

/*
 * Only the first load after a start takes the settings from the catalog.  No
 * transaction can have altered them by then, since it would have loaded first.
 */
static void
load_settings(Stream *stream, const StreamSettings *settings)
{
	StreamShared *shared = stream->shared;

	if (pg_atomic_read_u32(&shared->settings_version) != 0)
		return;
	shared_begin_change(shared);
	shared->settings = *settings;
	pg_atomic_write_u32(&shared->settings_version, 1);
	shared_end_change(shared);
	stream_refresh_settings(stream);
}

/*
 * VACUUM FULL and SET TABLESPACE, or their rollback, give the relation another
 * file.  A durable stream then loads again.  A memory-only one keeps its ring,
 * and reserves its numbers in that file too.
 */
static void
load(Stream *stream, uint64 file)
{
	StreamShared *shared = stream->shared;
	StreamSettings settings;
	XLogRecPtr lsn;

	/* The caller's lock may date from before a promotion. */
	AcceptInvalidationMessages();
	settings = settings_of_relation(stream->rel);

	stream_lock(stream);
	if (pg_atomic_read_u64(&shared->file) != file)
	{
		load_settings(stream, &settings);
		if (pg_atomic_read_u64(&shared->file) == 0 || settings.durable)
			load_state(stream);
		lsn = journal_open(&shared->journal, stream->rel, &shared->state);
		if (!settings.durable && shared->state.cold.reserved_seq > 0)
			XLogFlush(lsn);
		pg_write_barrier();
		pg_atomic_write_u64(&shared->file, file);
	}
	stream_unlock(stream);
}

/* Load the state unless that is done, and learn the committed settings. */
void
recovery_load(Stream *stream)
{
	uint64 file = RelationFileId(stream->rel);

	if (pg_atomic_read_u64(&stream->shared->file) != file)
		load(stream, file);

	/* Pairs with the barrier in load. */
	pg_read_barrier();
	stream_refresh_settings(stream);
	batch_rewrite_failed_join(stream);
}

/*
 * Find the stream's slot, or give it one.  NULL if the server has none left,
 * or if the stream is a copy and its payer has used up its share.
 */
StreamShared *
recovery_find_slot(Relation rel)
{
	Oid relid = RelationGetRelid(rel);
	Oid payer =
		registry_find(relid) ? InvalidOid : reservation_payer_of_copies();
	StreamState state;

	if (!OidIsValid(payer) || !journal_load(rel, &state) ||
		!(state.cold.is_copy || was_copied(&state)))
		return registry_enter(relid, rel->rd_rel->relowner);
	return reservation_role_has_slot(payer) ? registry_enter(relid, payer)
											: NULL;
}

/*
 * Before a memory-only stream gives out numbers up to last_seq, make sure
 * that a restart would resume above them.
 */
void
recovery_reserve_seq(Stream *stream, int64 last_seq)
{
	StreamShared *shared = stream->shared;
	StreamState state;
	double events;
	double bytes;

	AssertAppendLocked(shared);
	if (stream->settings.durable || last_seq <= shared->state.cold.reserved_seq)
		return;

	stats_rates(&shared->stats.traffic, GetCurrentTimestamp(), &events, &bytes);
	state = shared->state;
	state.cold.reserved_seq =
		last_seq +
		Max(MIN_RESERVED_NUMBERS, (int64) (events * RESERVED_SECONDS));
	FAULT_POINT("lease");
	XLogFlush(journal_save(&shared->journal, stream->rel, &state));
	shared_begin_change(shared)->cold.reserved_seq = state.cold.reserved_seq;
	shared_end_change(shared);
}
