/*
 * roster.c
 *	  The server's handlers and their workers, in shared memory.
 *
 * The launcher is connected to no database, so it knows of a handler only from
 * the roster.  The transaction that stores a handler's definition enters it
 * here.  Each sampler enters those of its database too, which covers a restart,
 * a promotion and a copy of a database.
 *
 * An entry is only a hint that there may be work.  The worker that takes it
 * reads the definition, and reports if it has changed hands or is gone.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/visit.h"
#include "handler/roster.h"
#include "miscadmin.h"
#include "storage/shmem.h"
#include "stream/reservation.h"
#include "util/background.h"
#include "utils/lsyscache.h"

#define ROSTER_TRANCHE "StreamRingHandlers"

/* How many entries a role may have. */
typedef struct Share
{
	Oid payer;
	int entries;
} Share;

int roster_max_handlers;
Roster *roster;
LWLock *roster_lock;

static Size
shmem_bytes(void)
{
	return sizeof(Roster) + roster_max_handlers * sizeof(Handler) +
		   max_worker_processes * sizeof(Seat);
}

void
roster_request_shmem(void)
{
	RequestAddinShmemSpace(shmem_bytes());
	RequestNamedLWLockTranche(ROSTER_TRANCHE, 1);
}

void
roster_init_shmem(void)
{
	bool found;

	roster_lock = &GetNamedLWLockTranche(ROSTER_TRANCHE)->lock;
	roster = ShmemInitStruct("stream_ring handlers", shmem_bytes(), &found);
	if (found)
		return;
	memset(roster, 0, shmem_bytes());
	roster->handlers = (Handler *) (roster + 1);
	roster->seats = (Seat *) (roster->handlers + roster_max_handlers);
}

/* Release the lock after a change that the launcher should act on. */
void
roster_unlock_and_wake(void)
{
	Latch *launcher = roster->launcher;

	LWLockRelease(roster_lock);
	if (launcher != NULL)
		SetLatch(launcher);
}

static Handler *
find_handler(const Definition *definition)
{
	for (int i = 0; i < roster->handlers_used; i++)
	{
		Handler *handler = &roster->handlers[i];

		if (handler->database == MyDatabaseId &&
			handler->job.stream == definition->stream &&
			handler->job.consumer == definition->id)
			return handler;
	}
	return NULL;
}

/* Returns NULL if the roster is full, or the owner has used its share. */
static Handler *
add_handler(const Definition *definition, Share share)
{
	int vacant = roster->handlers_used;
	int owned = 0;
	Handler *handler;

	for (int i = roster->handlers_used - 1; i >= 0; i--)
	{
		if (!OidIsValid(roster->handlers[i].database))
			vacant = i;
		else if (roster->handlers[i].payer == share.payer)
			owned++;
	}
	if (vacant == roster_max_handlers || owned >= share.entries)
		return NULL;

	roster->handlers_used = Max(roster->handlers_used, vacant + 1);
	handler = &roster->handlers[vacant];
	*handler = (Handler){.database = MyDatabaseId,
						 .payer = share.payer,
						 .job = {.stream = definition->stream,
								 .consumer = definition->id,
								 .owner = definition->owner},
						 .last_turn = ++roster->turns};
	handler->owners_last_turn = handler->last_turn;
	strlcpy(handler->job.name, definition->name, sizeof(handler->job.name));
	portion_init(&handler->job.portion);
	return handler;
}

/* What pg_database_owner has counts as the database owner's. */
static Share
share_of(Oid role)
{
	if (role == ROLE_PG_DATABASE_OWNER)
		role = reservation_payer_of_copies();
	if (!OidIsValid(role) || superuser_arg(role))
		return (Share){role, roster_max_handlers};
	return (Share){role,
				   roster_max_handlers * registry_role_share_percent / 100};
}

static void
report_full(const Definition *definition, int level)
{
	ereport(
		level,
		(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
		 errmsg(
			 "no room to run the handler of consumer \"%s\" of stream \"%s\"",
			 definition->name, get_rel_name(definition->stream)),
		 errdetail(
			 "The server runs at most %d handlers, and role \"%s\" may own %d of them.",
			 roster_max_handlers, GetUserNameFromId(definition->owner, false),
			 share_of(definition->owner).entries),
		 errhint(
			 "Drop a consumer that has a handler, or raise stream_ring.max_handlers and restart the server.")));
}

/*
 * Answers definition_on_stored.  A restore keeps a consumer whose handler
 * finds no room, and a sampler enters it once there is some.
 */
void
roster_definition_stored(const Definition *definition, bool restored)
{
	TransactionId xid;
	Share share;
	Handler *handler;

	if (!OidIsValid(definition->handler))
		return;
	xid = GetTopTransactionId();
	share = share_of(definition->owner);

	LWLockAcquire(roster_lock, LW_EXCLUSIVE);
	handler = find_handler(definition);
	if (handler == NULL && (handler = add_handler(definition, share)) != NULL)
		handler->tentative = true;
	if (handler != NULL)
	{
		handler->changed_by = xid;
		handler->payer = share.payer;
	}
	roster_unlock_and_wake();

	if (handler == NULL)
		report_full(definition, restored ? WARNING : ERROR);
}

static bool
is_entered(const Definition *definition)
{
	bool entered;

	LWLockAcquire(roster_lock, LW_SHARED);
	entered = find_handler(definition) != NULL;
	LWLockRelease(roster_lock);
	return entered;
}

/* A stream can be watched only once it has been opened, as it is here. */
static void
enter_visited(Stream *stream, void *arg)
{
	const Definition *definition = arg;
	Share share = share_of(definition->owner);
	bool entered;

	LWLockAcquire(roster_lock, LW_EXCLUSIVE);
	entered = find_handler(definition) != NULL ||
			  add_handler(definition, share) != NULL;
	roster_unlock_and_wake();
	if (!entered)
		report_full(definition, WARNING);
}

/* Enter those of this database's handlers that are missing. */
void
roster_discover(void)
{
	ListCell *cell;

	foreach(cell, definition_list(InvalidOid, NULL))
	{
		Definition *definition = lfirst(cell);

		if (OidIsValid(definition->handler) && !is_entered(definition))
			visit_stream(definition->stream, true, enter_visited, definition);
	}
}

/* Free the entry of a handler that is not running. */
void
roster_forget(Handler *handler)
{
	Assert(LWLockHeldByMeInMode(roster_lock, LW_EXCLUSIVE));
	Assert(!handler->running);

	handler->database = InvalidOid;
	while (roster->handlers_used > 0 &&
		   !OidIsValid(roster->handlers[roster->handlers_used - 1].database))
		roster->handlers_used--;
}

/* Take a busy seat's handler back, with the job as its worker has left it. */
void
roster_end_turn(Seat *seat, const Job *job, Outcome outcome)
{
	Handler *handler = seat->handler;
	int64 now = background_clock_ms();

	Assert(LWLockHeldByMeInMode(roster_lock, LW_EXCLUSIVE));
	Assert(seat->state == SEAT_BUSY);

	seat->state = seat->preempted ? SEAT_LEAVING : SEAT_IDLE;
	seat->handler = NULL;
	handler->running = false;
	handler->slow = now - seat->turn_began >= QUICK_TURN_MS;
	handler->rests_until = now + outcome.rest_ms;
	if (outcome.again_ms != NEVER)
		handler->due_at = Min(handler->due_at, now + outcome.again_ms);

	/* What was stored during the turn is news to its worker, and stands. */
	if (job != NULL)
		handler->job = *job;
	if (TransactionIdIsValid(handler->changed_by))
		handler->tentative = outcome.gone;
	else if (outcome.gone)
		roster_forget(handler);
}
