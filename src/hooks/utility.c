/*
 * utility.c
 *	  What happens around each utility command.
 */
#include "postgres.h"

#include "capture/restore_order.h"
#include "capture/shard.h"
#include "catalog/restoring.h"
#include "hooks/hooks.h"
#include "hooks/utility.h"
#include "migration/command.h"
#include "stream/prepared.h"
#include "tcop/utility.h"
#include "transfer/upgrade.h"
#include "worker/make_way.h"

/* The arguments of ProcessUtility. */
typedef struct Utility
{
	PlannedStmt *planned;
	const char *sql;
	bool read_only_tree;
	ProcessUtilityContext context;
	ParamListInfo params;
	QueryEnvironment *environment;
	DestReceiver *dest;
	QueryCompletion *completion;
} Utility;

CommandNotes *utility_notes;

static ProcessUtility_hook_type next_utility;

/*
 * Run a command with its effects on streams and consumers.  A CALL that commits
 * may free its statement, so the steps after the server's go by their notes.
 */
static void
run_command(void *arg)
{
	const Utility *u = arg;
	CommandNotes *outer = utility_notes;
	CommandNotes notes = {0};

	utility_notes = &notes;
	PG_TRY();
	{
		PlannedStmt *planned = u->planned;

		planned = consumer_ddl_before(&notes.consumers, planned);
		planned = replication_before(&notes.replication, planned);
		planned = upgrade_complete_grant(planned);
		planned = shard_place_trigger(planned,
									  u->context == PROCESS_UTILITY_TOPLEVEL);
		planned = guard_before(&notes.streams, planned);
		next_utility(planned, u->sql, u->read_only_tree, u->context, u->params,
					 u->environment, u->dest, u->completion);
	}
	PG_FINALLY();
	{
		utility_notes = outer;
	}
	PG_END_TRY();
	guard_after(&notes.streams);
	replication_after(&notes.replication);
	consumer_ddl_after(&notes.consumers);
}

static bool
ends_prepared_transaction(const Node *statement)
{
	const TransactionStmt *command = (const TransactionStmt *) statement;

	return IsA(statement, TransactionStmt) &&
		   (command->kind == TRANS_STMT_COMMIT_PREPARED ||
			command->kind == TRANS_STMT_ROLLBACK_PREPARED);
}

/* A migration is announced last, when all that the command does is done. */
static void
process_utility(PlannedStmt *planned, const char *sql, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo params,
				QueryEnvironment *environment, DestReceiver *dest,
				QueryCompletion *completion)
{
	const Node *statement = planned->utilityStmt;
	Utility utility = {planned, sql,		 read_only_tree, context,
					   params,	environment, dest,			 completion};
	bool refreshes = IsA(statement, RefreshMatViewStmt);
	bool ends_prepared = ends_prepared_transaction(statement);

	if (restoring_is_end_of_dump(statement))
	{
		restoring_end_of_dump();
		return;
	}
	make_way_for(statement);
	restore_order_before(statement);
	utility.planned = command_spare_internal_triggers(planned);
	if (command_may_migrate(statement, context == PROCESS_UTILITY_SUBCOMMAND))
		command_run(run_command, &utility, statement);
	else
		run_command(&utility);
	if (refreshes)
		restoring_view_refreshed();
	if (ends_prepared)
		prepared_announce();
}

void
utility_install_hook(void)
{
	next_utility =
		ProcessUtility_hook ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = process_utility;
}
