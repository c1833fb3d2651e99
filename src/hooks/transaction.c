/*
 * transaction.c
 *	  Tying streams to the transaction.
 *
 * Whatever can fail happens at pre-commit.  The callbacks for commit and abort
 * raise no error and open nothing.
 */
#include "postgres.h"

#include "access/xact.h"
#include "stream/append.h"
#include "hooks/transaction.h"
#include "stream/ack_horizon.h"
#include "catalog/lifecycle.h"
#include "publish/pending.h"
#include "utils/resowner.h"

static void
end_transaction(bool commit)
{
	append_end_transaction(commit);
	pending_forget();
	ack_horizon_end_transaction();
	lifecycle_end_transaction(commit);
}

static void
transaction_callback(XactEvent event, void *arg)
{
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			pending_hand_over();
			break;
		case XACT_EVENT_PRE_PREPARE:
			pending_give_up_optional();
			if (pending_close() || lifecycle_has_changes())
				ereport(
					ERROR,
					(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					 errmsg(
						 "cannot PREPARE a transaction that has published to or changed a stream"),
					 errhint("Use COMMIT.")));
			break;
		case XACT_EVENT_COMMIT:
		case XACT_EVENT_PREPARE:
		case XACT_EVENT_PARALLEL_COMMIT:
			end_transaction(true);
			break;
		case XACT_EVENT_ABORT:
		case XACT_EVENT_PARALLEL_ABORT:
			end_transaction(false);
			break;
		case XACT_EVENT_PARALLEL_PRE_COMMIT:
			break;
	}
}

static void
subtransaction_callback(SubXactEvent event, SubTransactionId id,
						SubTransactionId parent, void *arg)
{
	if (event != SUBXACT_EVENT_COMMIT_SUB && event != SUBXACT_EVENT_ABORT_SUB)
		return;
	pending_end_subtransaction(event == SUBXACT_EVENT_COMMIT_SUB);
	if (event == SUBXACT_EVENT_ABORT_SUB)
		lifecycle_roll_back(id);
}

static void
release_callback(ResourceReleasePhase phase, bool commit, bool top_level,
				 void *arg)
{
	if (phase == RESOURCE_RELEASE_AFTER_LOCKS && top_level)
		ack_horizon_after_locks();
}

void
commit_register_callbacks(void)
{
	RegisterXactCallback(transaction_callback, NULL);
	RegisterSubXactCallback(subtransaction_callback, NULL);
	RegisterResourceReleaseCallback(release_callback, NULL);
}
