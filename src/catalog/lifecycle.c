/*
 * lifecycle.c
 *	  Making shared memory follow DDL when its transaction ends.
 *
 * Memory is set aside as soon as a command needs it, but settings take effect,
 * and memory is given back, only once the outcome is certain.  The callbacks
 * run before the transaction's locks are released, so nobody else has a created
 * or dropped stream open, or is altering an altered one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/lifecycle.h"
#include "catalog/tidy.h"
#include "catalog/visit.h"
#include "miscadmin.h"
#include "storage/origin_mark.h"
#include "storage/pool.h"
#include "stream/ack_horizon.h"
#include "stream/batch_rewrite.h"
#include "stream/dedupe.h"
#include "stream/evict.h"
#include "stream/measure.h"
#include "stream/reservation.h"
#include "stream/upkeep.h"
#include "utils/memutils.h"

typedef enum ChangeKind
{
	CHANGE_CREATED,
	CHANGE_ALTERED,
	CHANGE_ERASED,
	CHANGE_RESET,
	CHANGE_TAKEN_OVER,
	CHANGE_DROPPED,
	CHANGE_DATABASE_DROPPED
} ChangeKind;

typedef struct LifecycleChange
{
	ChangeKind kind;
	Oid oid;
	SubTransactionId subtransaction;

	/* For CHANGE_ALTERED. */
	StreamSettings settings;
	StreamSettings old_settings;
	Reservation old_promise;

	Erasure erasure;  /* for CHANGE_ERASED */
	int64 needed_seq; /* for CHANGE_TAKEN_OVER */
} LifecycleChange;

static List *changes;	/* oldest first, in TopTransactionContext */
static int kinds_noted; /* a bit per ChangeKind, to spare searches */

static LifecycleChange *
note_change(ChangeKind kind, Oid oid)
{
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);
	LifecycleChange *change = palloc0(sizeof(LifecycleChange));

	change->kind = kind;
	change->oid = oid;
	change->subtransaction = GetCurrentSubTransactionId();
	changes = lappend(changes, change);
	kinds_noted |= 1 << kind;
	MemoryContextSwitchTo(old);
	return change;
}

void
lifecycle_created(Oid relid)
{
	stream_keep_lock(relid, AccessExclusiveLock);
	note_change(CHANGE_CREATED, relid);
}

static void
do_nothing(Stream *stream, void *arg)
{
}

/* Loads the stream if it can, so that its last number outlasts its file. */
void
lifecycle_dropped(Oid relid)
{
	stream_keep_lock(relid, AccessExclusiveLock);
	if (registry_available() && registry_find(relid) == NULL)
		visit_stream(relid, false, do_nothing, NULL);
	note_change(CHANGE_DROPPED, relid);
}

void
lifecycle_database_dropped(Oid database)
{
	note_change(CHANGE_DATABASE_DROPPED, database);
}

bool
lifecycle_has_changes(void)
{
	return changes != NIL;
}

static bool
has_change(ChangeKind kind, Oid relid)
{
	for (int i = list_length(changes) - 1;
		 i >= 0 && (kinds_noted & (1 << kind)); i--)
	{
		const LifecycleChange *change = list_nth(changes, i);

		if (change->kind == kind && change->oid == relid)
			return true;
	}
	return false;
}

bool
lifecycle_is_dropped(Oid relid)
{
	return has_change(CHANGE_DROPPED, relid);
}

/* Shrinking a stream under reject must not cost an unacknowledged event. */
static void
check_unacknowledged_fit(Stream *stream, const StreamSettings *settings)
{
	StateCopy copy;
	Lag lag;
	const char *slowest = ack_horizon_slowest(stream, &lag);

	copy_take_for_reading(&copy, stream);
	if (space_fits((Space){0, 0}, evict_room(settings, &copy.state,
											 &(AckHorizon){true, lag.batch})))
		return;
	ereport(
		ERROR,
		(errcode(ERRCODE_STREAM_FULL),
		 errmsg(
			 "stream \"%s\" has too many unacknowledged events for these bounds",
			 stream->name),
		 errdetail(
			 "%lld events (%s) are unacknowledged, and reject discards none.",
			 (long long) lag.events, format_bytes(lag.bytes)),
		 slowest
			 ? errhint(
				   "Let consumer \"%s\" catch up, or use stream_ring.trim_stream first.",
				   slowest)
			 : errhint("Use stream_ring.trim_stream first.")));
}

/*
 * Could these settings leave a stream under reject with more than it may hold?
 */
static bool
narrows_reject(const StreamSettings *old, const StreamSettings *settings)
{
	return settings->on_full == ON_FULL_REJECT &&
		   (old->on_full != ON_FULL_REJECT ||
			!space_fits(evict_capacity(old), evict_capacity(settings)));
}

/*
 * The stream is to have these settings when the transaction commits.  One that
 * it has created holds no committed event, and gets them at once.  False, with
 * nothing changed, if the pool has no room for them.
 */
bool
lifecycle_altered(Stream *stream, const StreamSettings *settings)
{
	LifecycleChange *change;

	if (narrows_reject(&stream->settings, settings))
		check_unacknowledged_fit(stream, settings);
	change = note_change(CHANGE_ALTERED, stream->relid);
	change->settings = *settings;
	change->old_settings = stream->settings;
	if (!reservation_promise(stream, settings, &change->old_promise))
	{
		changes = list_delete_last(changes);
		return false;
	}
	if (has_change(CHANGE_CREATED, stream->relid))
		stream_commit_settings(stream->relid, settings);
	return true;
}

/* Undo what the subtransaction, and those begun after it, have claimed. */
void
lifecycle_roll_back(SubTransactionId id)
{
	while (changes != NIL &&
		   ((LifecycleChange *) llast(changes))->subtransaction >= id)
	{
		LifecycleChange *change = llast(changes);

		if (change->kind == CHANGE_CREATED)
			registry_remove((StreamKey){MyDatabaseId, change->oid});
		else if (change->kind == CHANGE_ALTERED)
		{
			if (has_change(CHANGE_CREATED, change->oid))
				stream_commit_settings(change->oid, &change->old_settings);
			reservation_reset_promise(change->oid, change->old_promise);
		}
		changes = list_delete_last(changes);
	}
}

/* Is this the transaction's last change to the settings of its stream? */
static bool
is_final(int index)
{
	const LifecycleChange *change = list_nth(changes, index);

	while (++index < list_length(changes))
	{
		const LifecycleChange *later = list_nth(changes, index);

		if (later->oid == change->oid && later->kind == CHANGE_ALTERED)
			return false;
	}
	return true;
}

/* The erasure waits for the commit, since nothing can undo it. */
void
lifecycle_erased(Stream *stream, const Erasure *erasure)
{
	Size bytes = erasure->count * sizeof(int64);
	Erasure kept = *erasure;

	if (bytes > 0)
		kept.seqs = memcpy(MemoryContextAllocHuge(TopTransactionContext, bytes),
						   erasure->seqs, bytes);
	note_change(CHANGE_ERASED, stream->relid)->erasure = kept;
}

/* Make an event of a stream what this transaction's commit will leave of it. */
void
lifecycle_apply_erasures(Oid relid, StoredEvent *stored)
{
	ListCell *cell;

	foreach(cell, kinds_noted & (1 << CHANGE_ERASED) ? changes : NIL)
	{
		const LifecycleChange *change = lfirst(cell);

		if (change->kind == CHANGE_ERASED && change->oid == relid &&
			erase_names(&change->erasure, stored->seq))
		{
			stored->event =
				erase_event(&stored->event, change->erasure.keep_key);
			origin_show(&stored->event);
		}
	}
}

/*
 * Likewise, the stream is to forget its dedupe ids and the gaps that readers
 * met.
 */
void
lifecycle_reset(Stream *stream)
{
	note_change(CHANGE_RESET, stream->relid);
}

bool
lifecycle_is_reset(Oid relid)
{
	return has_change(CHANGE_RESET, relid);
}

/*
 * The commit is to fail unless a follower then has the events from that one on.
 */
void
lifecycle_taken_over(Stream *stream, int64 needed_seq)
{
	note_change(CHANGE_TAKEN_OVER, stream->relid)->needed_seq = needed_seq;
}

/* A copy can take a little more room than its source, or have had less. */
static void
check_copy_is_whole(Stream *stream, int64 needed_seq)
{
	StateCopy copy;

	copy_take(&copy, stream, NULL);
	if (copy.state.hot.tail.seq > needed_seq)
		ereport(
			ERROR,
			(errcode(ERRCODE_STREAM_FULL),
			 errmsg(
				 "cannot take over stream \"%s\", because its unacknowledged events do not fit the copy",
				 stream->name),
			 errdetail(
				 "Its consumers need event %lld, and the copy starts at %lld.",
				 (long long) needed_seq, (long long) copy.state.hot.tail.seq),
			 errhint(
				 "Raise max_bytes on both servers, and run stream_ring.start_following again.")));
}

static void
apply_before_events(Stream *stream, const LifecycleChange *change)
{
	if (change->kind == CHANGE_RESET)
	{
		dedupe_forget_all(stream);
		measure_forget_readers(stream);
		return;
	}

	/* Without an id, the commit would not flush what the erasure logs. */
	GetTopTransactionId();
	ForceSyncCommit();

	/* Expired events are still in the file, too. */
	upkeep_stream(stream, true);
	batch_rewrite_erase(stream, &change->erasure);
	tidy_stream(stream, TIDY_BLANKING);
	pool_scrub();
}

/* The call did all this too, but the transaction may have gone on for long. */
static void
prepare_settings(Stream *stream, const StreamSettings *settings)
{
	if (narrows_reject(&stream->settings, settings))
		check_unacknowledged_fit(stream, settings);
	if (settings->retention_seconds > stream->settings.retention_seconds ||
		settings->on_full != stream->settings.on_full)
		upkeep_evict(stream);
	stream_expect_settings(stream);
}

/* Has the change anything to do at this stage of the commit? */
static bool
is_due(int index, bool events_stored)
{
	ChangeKind kind =
		((const LifecycleChange *) list_nth(changes, index))->kind;

	if (!events_stored)
		return kind == CHANGE_ERASED || kind == CHANGE_RESET;
	return kind == CHANGE_TAKEN_OVER ||
		   (kind == CHANGE_ALTERED && is_final(index));
}

/*
 * Just before the commit.  Erasures and resets come before the transaction's
 * own events are stored, and spare them.  Bounds are judged after, with those
 * events and any that others have added since the call.
 */
void
lifecycle_pre_commit(bool events_stored)
{
	ListCell *cell;

	foreach(cell, changes)
	{
		const LifecycleChange *change = lfirst(cell);
		Stream stream;

		if (!is_due(foreach_current_index(cell), events_stored) ||
			lifecycle_is_dropped(change->oid))
			continue;
		stream_open_locked(&stream, change->oid);
		if (!events_stored)
			apply_before_events(&stream, change);
		else if (change->kind == CHANGE_TAKEN_OVER)
			check_copy_is_whole(&stream, change->needed_seq);
		else
			prepare_settings(&stream, &change->settings);
		stream_close(&stream);
	}
}

void
lifecycle_end_transaction(bool commit)
{
	ListCell *cell;

	if (!commit)
		lifecycle_roll_back(TopSubTransactionId);
	foreach(cell, changes)
	{
		LifecycleChange *change = lfirst(cell);

		/*
		 * Settings that the transaction changed again must never be in force.
		 */
		if (change->kind == CHANGE_ALTERED &&
			is_final(foreach_current_index(cell)))
		{
			stream_commit_settings(change->oid, &change->settings);
			reservation_reset_promise(change->oid, (Reservation){0});
		}
		else if (change->kind == CHANGE_DROPPED)
			registry_remove((StreamKey){MyDatabaseId, change->oid});
		else if (change->kind == CHANGE_DATABASE_DROPPED)
			registry_remove_database(change->oid);
	}
	changes = NIL;
	kinds_noted = 0;
}
