/*
 * chores.c
 *	  What consumers need that no caller has asked for.
 *
 * A chore keeps other transactions from its line until its own has ended, and a
 * fold keeps them from folding.  A worker's transaction may stay open for as
 * long as the work takes, so it leaves both until it is about to commit.  If
 * the workers are away, the sampler does what keeps the bounds.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/restoring.h"
#include "common/pg_prng.h"
#include "consumer/chores.h"
#include "consumer/hold.h"
#include "consumer/plain.h"
#include "consumer/selection.h"
#include "consumer/tend.h"
#include "consumer/work.h"
#include "miscadmin.h"
#include "util/compat.h"
#include "utils/snapmgr.h"

/* One upkeep must not fill the lock table; the next goes on. */
#define MAX_UPKEEP_CONSUMERS 256

/* A consumer with more slots may have steps that nobody has come to fold. */
#define MANY_SLOTS 256

/* Do what this transaction has left for a consumer, if it still has that. */
static void
finish_consumer(Oid id)
{
	Definition named;
	Definition def;
	Consumer consumer;
	Stream stream;
	LOCKTAG use;
	Work work;

	if (!definition_find_by_id(id, &named) ||
		!definition_find(named.stream, named.name, &def))
		return;

	/* A rollback to a savepoint has released the locks. */
	use = definition_lock_tag(&def, LOCK_USE);
	if (!compat_holds_lock(&use, ShareLock))
		return;
	stream_open_locked(&stream, def.stream);
	consumer_attach(&consumer, &stream, &def);
	if (consumer.row.run != 0 && def.partitions > 0 &&
		work_begin(&work, &consumer, WORK_WRITE))
	{
		if (change_monopolist(work.board) == NULL)
		{
			tend_chores(&work, FEW_CHORES);
			steps_write(&work);
			steps_fold_if_due(&work);
		}
		work_end(&work);
	}
	consumer_close(&consumer);
	stream_close(&stream);
}

/* This may send dead letters, so it comes before events are appended. */
void
chores_before_commit(void)
{
	List *leftovers = work_take_leftovers();
	Oid user;
	int security;
	ListCell *cell;

	if (leftovers == NIL || !consumer_may_write())
		return;
	PushActiveSnapshot(GetTransactionSnapshot());
	GetUserIdAndSecContext(&user, &security);
	foreach(cell, leftovers)
	{
		const Leftover *leftover = lfirst(cell);

		SetUserIdAndSecContext(leftover->user,
							   security | SECURITY_LOCAL_USERID_CHANGE);
		finish_consumer(leftover->consumer);
	}
	SetUserIdAndSecContext(user, security);
	PopActiveSnapshot();
}

/* Forget what a transaction has left. */
void
chores_end_transaction(void)
{
	work_take_leftovers();
}

/* Might a shared consumer need anything while its workers are away? */
static bool
needs_upkeep(Consumer *consumer)
{
	HeldRow pattern = {rows_head(consumer)};
	const StreamSettings *settings = &consumer->stream->settings;

	return consumer->row.run != 0 && !settings->following && !settings->moved &&
		   (selection_is_partial(consumer) ||
			ledger_slot_count(consumer) > MANY_SLOTS ||
			row_first(&consumer->tables,
					  (RowQuery){&held_table, NULL, &pattern, 2, true}));
}

/* Expire copies, pass unwanted events and fold.  True if it has written. */
static bool
keep_up(Consumer *consumer)
{
	dlist_mutable_iter iter;
	Definition def;
	Work work;
	bool wrote;

	/* The consumer may have been moved or replaced before the lock. */
	if (!definition_find(consumer->def.stream, consumer->def.name, &def) ||
		def.id != consumer->def.id ||
		!row_fetch(&consumer->tables, &consumer_table, &consumer->row) ||
		!work_begin(&work, consumer, WORK_UPKEEP))
		return false;
	if (change_monopolist(work.board) == NULL && !work.is_behind)
	{
		while (work.filter != NULL && work.board->ready.members == 0 &&
			   intake_read(&work))
			;
		tend_prune(&work);
		work.chores_left = PG_INT32_MAX;
		dlist_foreach_modify(iter, &work.board->lines)
		{
			Line *line = dlist_container(Line, in_board, iter.cur);

			if (!line_is_foreign(line, change_own_writer(work.board)))
				tend_expire_copies(&work, line);
		}
		steps_write(&work);
		steps_fold_if_due(&work);
	}
	wrote = change_own_writer(work.board) != NULL;
	work_end(&work);
	return wrote;
}

/*
 * Keep the bounds of consumers whose workers are away.  Waits for nobody, and
 * keeps the lock only of a consumer that it has changed.
 */
void
consumers_upkeep(Stream *stream)
{
	int left = MAX_UPKEEP_CONSUMERS;
	bool any_addressed = store_addressed_seq(stream, true) > 0;
	List *definitions;
	uint64 start = pg_prng_uint32(&pg_global_prng_state);

	if (!consumer_may_write())
		return;
	definitions = definition_list(stream->relid, NULL);

	/* There may be too many for one transaction, so it starts at any. */
	for (int i = 0; i < list_length(definitions) && left > 0; i++)
	{
		const Definition *def = list_nth(
			definitions, (int) ((start + i) % list_length(definitions)));
		Consumer consumer;
		bool wrote = false;

		if (def->filter != NULL || any_addressed
				? restoring_state(stream->relid) == RESTORE_RUNNING
				: def->partitions == 0)
			continue;
		consumer_attach(&consumer, stream, def);
		if (def->partitions == 0)
			wrote = plain_pass_unwanted(&consumer);
		else if (needs_upkeep(&consumer) &&
				 definition_lock(def, LOCK_USE, ShareLock, false) &&
				 !(wrote = keep_up(&consumer)))
			definition_unlock(def, LOCK_USE, ShareLock);
		consumer_close(&consumer);

		/* A reset must wait for the commit, as for a worker's. */
		if (wrote)
			stream_keep_lock(stream->relid, AccessShareLock);
		left -= wrote;
	}
}
