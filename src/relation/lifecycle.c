/*
 * lifecycle.c
 *	  Making shared memory follow DDL when its transaction ends.
 *
 * Memory is set aside as soon as a command needs it, but settings take effect,
 * and memory is given back, only once the outcome is certain.  The callbacks
 *run before the transaction's locks are released, so nobody else has a created
 *or dropped stream open, or is altering an altered one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "log/reservation.h"
#include "relation/lifecycle.h"
#include "relation/visit.h"
#include "utils/memutils.h"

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

	/* For CHANGE_ALTERED. */
	StreamSettings settings;
	StreamSettings old_settings;
	Reservation old_promise;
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
		const Change *change = list_nth(changes, i);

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

/*
 * The stream is to have these settings when the transaction commits.  One that
 * it has created holds no committed event, and gets them at once.  False, with
 * nothing changed, if the pool has no room for them.
 */
bool
lifecycle_altered(Stream *stream, const StreamSettings *settings)
{
	Change *change = note_change(CHANGE_ALTERED, stream->relid);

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
	while (changes != NIL && ((Change *) llast(changes))->subtransaction >= id)
	{
		Change *change = llast(changes);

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
	const Change *change = list_nth(changes, index);

	while (++index < list_length(changes))
		if (((const Change *) list_nth(changes, index))->oid == change->oid)
			return false;
	return true;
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

		/* Settings that the transaction changed again must never be in force.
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
