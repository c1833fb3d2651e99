/*
 * transaction.c
 *	  What happens when a transaction or a subtransaction ends.
 *
 * Whatever can fail happens at pre-commit.  The steps after a commit or an
 * abort raise no error and open nothing.
 */
#include "postgres.h"

#include "access/xact.h"
#include "capture/gate.h"
#include "capture/order.h"
#include "capture/statement.h"
#include "capture/truncate.h"
#include "catalog/lifecycle.h"
#include "consumer/chores.h"
#include "consumer/plain.h"
#include "ddl/unloaded.h"
#include "functions/early_stop.h"
#include "hooks/hooks.h"
#include "migration/command.h"
#include "migration/errands.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "stream/ack_horizon.h"
#include "stream/append.h"
#include "stream/prepared.h"
#include "timer/timers.h"
#include "utils/resowner.h"

static void
pre_commit(void)
{
	/* An apply worker ends prepared transactions with no command. */
	if (MyBackendType == B_BG_WORKER)
		prepared_announce();
	early_stop_pre_commit();
	chores_before_commit();

	/*
	 * Captured changes are sorted, and wait for backfills, before being stored.
	 */
	order_pre_commit(false);
	pending_hand_over();

	/* Writers need not wait for a backfill's commit to reach the disk. */
	gate_open();

	/*
	 * This asks whether anything else was logged, so it follows all that logs.
	 */
	plain_commit_notes_lazily();
	if (!registry_available())
		unloaded_pre_commit();
}

static void
pre_prepare(void)
{
	early_stop_pre_commit();
	pending_check_prepare();
	order_pre_commit(true);
	pending_hand_over();

	/* These leave word for whoever ends the transaction. */
	append_pre_prepare();
	ack_horizon_pre_prepare();
	timers_pre_prepare();
	if (!registry_available())
		unloaded_pre_commit();
}

static void
end_transaction(bool commit, bool prepared)
{
	/* Waiters are woken first.  A dropped stream's slot is freed last. */
	append_end_transaction(commit, prepared);
	pending_forget();
	ack_horizon_end_transaction();
	lifecycle_end_transaction(commit);
	alarm_end_transaction(commit, prepared);
	errands_end_transaction(commit && !prepared);

	/* These only forget what they knew of the transaction. */
	early_stop_end_transaction();
	gate_end_transaction();
	order_end_transaction();
	plain_end_transaction();
	chores_end_transaction();
	statement_end_transaction();
	truncate_end_transaction();
	unloaded_end_transaction();
}

static void
transaction_callback(XactEvent event, void *arg)
{
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			pre_commit();
			break;
		case XACT_EVENT_PRE_PREPARE:
			pre_prepare();
			break;
		case XACT_EVENT_COMMIT:
			end_transaction(true, false);
			command_committed();
			break;
		case XACT_EVENT_PREPARE:
		case XACT_EVENT_PARALLEL_COMMIT:
			end_transaction(true, event == XACT_EVENT_PREPARE);
			break;
		case XACT_EVENT_ABORT:
		case XACT_EVENT_PARALLEL_ABORT:
			end_transaction(false, false);
			break;
		case XACT_EVENT_PARALLEL_PRE_COMMIT:
			break;
	}
}

static void
subtransaction_callback(SubXactEvent event, SubTransactionId id,
						SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_COMMIT_SUB)
		pending_end_subtransaction(true);
	else if (event == SUBXACT_EVENT_ABORT_SUB)
	{
		early_stop_roll_back(id);
		order_roll_back(id);
		pending_end_subtransaction(false);
		lifecycle_roll_back(id);
		alarm_roll_back(id);
	}
}

static void
release_callback(ResourceReleasePhase phase, bool commit, bool top_level,
				 void *arg)
{
	if (phase == RESOURCE_RELEASE_AFTER_LOCKS && top_level)
		ack_horizon_after_locks();
}

void
transaction_install_hooks(void)
{
	RegisterXactCallback(transaction_callback, NULL);
	RegisterSubXactCallback(subtransaction_callback, NULL);
	RegisterResourceReleaseCallback(release_callback, NULL);
}
