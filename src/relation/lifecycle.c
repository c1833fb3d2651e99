/*
 * lifecycle.c
 *	  Making shared memory follow DDL when its transaction ends.
 *
 * Memory is claimed as soon as a command needs it, and given back only once
 * the outcome is certain.  The callbacks run before the transaction's locks
 * are released, so nobody else has a created or dropped stream open.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "log/reservation.h"
#include "log/dedupe.h"
#include "log/evict.h"
#include "relation/lifecycle.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

typedef enum ChangeKind
{
	CHANGE_CREATED,
	CHANGE_ALTERED,
	CHANGE_DROPPED,
	CHANGE_DATABASE_DROPPED
} ChangeKind;

typedef struct Change
{
	ChangeKind kind;
	Oid oid;
	SubTransactionId subtransaction;

	/* For CHANGE_ALTERED.  The relation is not open. */
	bool was_reserved;
	StreamSettings old_settings; /* the widest, as they were before it */
	Stream stream;
	bool shrinks_ids; /* known just before the commit */
} Change;

static List *changes;	/* oldest first, in TopTransactionContext */
static int kinds_noted; /* a bit per ChangeKind, to spare searches */

static Change *
note_change(ChangeKind kind, Oid oid)
{
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);
	Change *change = palloc0(sizeof(Change));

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

/* Call before changing a stream's options. */
void
lifecycle_altering(Stream *stream)
{
	Stream widest = lifecycle_widest(stream);
	Change *change = note_change(CHANGE_ALTERED, stream->relid);

	change->was_reserved = stream->shared->reserved_chunks >=
						   reservation_chunks(&stream->settings);
	change->old_settings = widest.settings;
	change->stream = *stream;
}

void
lifecycle_dropped(Oid relid)
{
	stream_keep_lock(relid, AccessExclusiveLock);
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
		const Change *change = list_nth(changes, i);

		if (change->kind == kind && change->oid == relid)
			return true;
	}
	return false;
}

/* If so, its settings may yet be rolled back, and must not cost an event. */
bool
lifecycle_is_altered(Oid relid)
{
	return has_change(CHANGE_ALTERED, relid);
}

/*
 * A copy of the stream to evict by: it keeps whatever the stream would keep
 * after either a commit or a rollback.  A durable stream's max_bytes goes
 * with its file, which a rollback replaces.
 */
Stream
lifecycle_widest(const Stream *stream)
{
	Stream widest = *stream;
	StreamSettings *settings = &widest.settings;
	ListCell *cell;

	foreach(cell, changes)
	{
		const Change *change = lfirst(cell);
		const StreamSettings *old = &change->old_settings;

		if (change->kind != CHANGE_ALTERED || change->oid != stream->relid)
			continue;
		settings->retention_seconds =
			Max(settings->retention_seconds, old->retention_seconds);
		settings->trimmed_through = old->trimmed_through;
		if (old->on_full == ON_FULL_REJECT)
			settings->on_full = ON_FULL_REJECT;

		/* One that the pool had no room for has nothing to keep. */
		if (!settings->durable && change->was_reserved)
		{
			settings->max_bytes = Max(settings->max_bytes, old->max_bytes);
			settings->dedupe_ids = Max(settings->dedupe_ids, old->dedupe_ids);
		}
		if (settings->max_events > 0)
			settings->max_events =
				old->max_events > 0 ? Max(settings->max_events, old->max_events)
									: 0;
		break;
	}
	return widest;
}

bool
lifecycle_is_dropped(Oid relid)
{
	return has_change(CHANGE_DROPPED, relid);
}

/* Learn the final settings of altered streams. */
void
lifecycle_pre_commit(void)
{
	ListCell *cell;

	foreach(cell, changes)
	{
		Change *change = lfirst(cell);
		Stream *stream = &change->stream;

		if (change->kind != CHANGE_ALTERED || lifecycle_is_dropped(change->oid))
			continue;
		stream_open_locked(stream, change->oid);
		if (!stream->settings.durable && reservation_claim(stream))
		{
			LWLockAcquire(&stream->shared->append_lock, LW_EXCLUSIVE);
			dedupe_prepare(stream, true);
			LWLockRelease(&stream->shared->append_lock);
			change->shrinks_ids =
				stream->settings.dedupe_ids < change->old_settings.dedupe_ids;
		}
		stream_close(stream);
	}
}

/* A memory-only stream must fit its new reservation; this reads only memory. */
static void
shrink(Change *change)
{
	Stream *stream = &change->stream;
	StreamShared *shared = stream->shared;

	if (!stream->settings.durable)
	{
		LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
		evict_for_space(stream, &shared->state, (Space){0, 0},
						GetCurrentTimestamp());
		if (change->shrinks_ids &&
			shared->state.cold.dedupe_ids > stream->settings.dedupe_ids)
			dedupe_shrink(stream);
		LWLockRelease(&shared->append_lock);
	}
	reservation_release(shared, &stream->settings);
}

/* Undo what the subtransaction, and those begun after it, have claimed. */
void
lifecycle_roll_back(SubTransactionId id)
{
	while (changes != NIL && ((Change *) llast(changes))->subtransaction >= id)
	{
		Change *change = llast(changes);

		if (change->kind == CHANGE_CREATED)
			registry_remove((StreamKey){MyDatabaseId, change->oid});
		else if (change->kind == CHANGE_ALTERED)
			reservation_release(change->stream.shared, &change->old_settings);
		changes = list_delete_last(changes);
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
		Change *change = lfirst(cell);

		if (change->kind == CHANGE_ALTERED &&
			!lifecycle_is_dropped(change->oid))
			shrink(change);
		else if (change->kind == CHANGE_DROPPED)
			registry_remove((StreamKey){MyDatabaseId, change->oid});
		else if (change->kind == CHANGE_DATABASE_DROPPED)
			registry_remove_database(change->oid);
	}
	changes = NIL;
	kinds_noted = 0;
}
