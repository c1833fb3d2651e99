/*
 * consumer_leases.c
 *	  A shared consumer's leases, with those of open transactions.
 */
#include "postgres.h"

#include "access/subtrans.h"
#include "access/xlog.h"
#include "monitor/consumer_leases.h"
#include "storage/procarray.h"
#include "utils/hsearch.h"

typedef struct Leases
{
	HTAB *by_id;
	List *list;
} Leases;

/* Is a step in flight the work of a transaction that has still not ended? */
bool
leases_step_is_open(const StepRow *step)
{
	return step->kind != STEP_FREE && !step->folded &&
		   TransactionIdIsInProgress(step->head.xmin);
}

/*
 * The process whose open transaction wrote a step.  It is 0 if the transaction
 * has been prepared, since that process may now be doing anything.
 */
int
leases_step_pid(const StepRow *step)
{
	TransactionId xid = step->head.xmin;

	if (RecoveryInProgress())
		return step->pid;
	return BackendXidGetPid(SubTransGetTopmostTransaction(xid));
}

/* A lease's entry, which is made if there is none. */
static LeaseState *
find_lease(Leases *leases, int64 id)
{
	bool found;
	LeaseState *lease = hash_search(leases->by_id, &id, HASH_ENTER, &found);

	if (!found)
	{
		*lease = (LeaseState){.id = id};
		leases->list = lappend(leases->list, lease);
	}
	return lease;
}

/* Add an event that the worker got at that time. */
static void
add_event(LeaseState *lease, const StepEvent *event, TimestampTz since)
{
	if (lease->events++ == 0 || since < lease->oldest_since ||
		(since == lease->oldest_since && event->seq < lease->oldest.seq))
	{
		lease->oldest = *event;
		lease->oldest_since = since;
	}
}

/* Add a lease that has committed. */
static void
add_committed(Leases *leases, const LedgerLease *committed)
{
	LeaseState *lease = find_lease(leases, committed->id);

	lease->leased_at = committed->first->at;
	lease->until = committed->until;
	lease->worker = committed->latest->worker;
	lease->pid = committed->latest->pid;
	if (committed->heartbeat != NULL)
		lease->extended_at = committed->heartbeat->at;
}

/* Add what an open transaction has done with a lease. */
static void
add_in_flight(Leases *leases, const StepRow *step)
{
	LeaseState *lease = find_lease(leases, step->lease);
	StepEvent *events;
	int count;

	if (!lease->in_transaction)
		lease->pid = leases_step_pid(step);
	lease->in_transaction = true;
	if (lease->leased_at == 0)
		lease->leased_at = step->at;
	if (step->kind != STEP_GRANT)
		return;

	lease->until = Max(lease->until, step->until);
	if (step->worker != NULL)
		lease->worker = step->worker;
	events = step_events(step, &count);
	for (int i = 0; i < count; i++)
		if (events[i].seq != 0)
			add_event(lease, &events[i], step->at);
}

/*
 * A LeaseState for each lease that has not ended.  One that has expired is
 * listed while it has events, since its worker can still end them.
 */
List *
leases_list(const Ledger *ledger, TimestampTz now)
{
	HASHCTL control = {.keysize = sizeof(int64),
					   .entrysize = sizeof(LeaseState),
					   .hcxt = CurrentMemoryContext};
	Leases leases = {hash_create("stream_ring leases", 16, &control,
								 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT)};
	ListCell *cell;

	foreach(cell, ledger->leases)
	{
		const LedgerLease *lease = lfirst(cell);

		if (!lease->closed && (lease->events > 0 || lease->until > now))
			add_committed(&leases, lease);
	}
	foreach(cell, ledger->events)
	{
		const LedgerEvent *leased = lfirst(cell);

		if (!leased->lease->closed)
			add_event(find_lease(&leases, leased->lease->id), &leased->event,
					  leased->grant->at);
	}
	foreach(cell, ledger->in_flight)
	{
		const StepRow *step = lfirst(cell);

		if (step->lease != 0 && leases_step_is_open(step))
			add_in_flight(&leases, step);
	}
	return leases.list;
}
