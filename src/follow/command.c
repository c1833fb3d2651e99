/*
 * command.c
 *	  What a utility command has touched that capture may care about.
 *
 * The object access hook names each object that a command reaches, by recursion
 * or by CASCADE too, but in the middle of things.  It only takes notes here.
 * Once the command is over, migration.c acts on them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "capture/catalog.h"
#include "capture/truncate.h"
#include "follow/command.h"
#include "follow/migration.h"
#include "follow/shape.h"
#include "follow/state.h"
#include "util/extension.h"

/* A command that is running.  Its notes are in TopTransactionContext. */
typedef struct Running
{
	Command command;
	const Node *statement; /* NULL for a function of the extension's */
	struct Running *outer;
} Running;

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

static Running *innermost;
static ProcessUtility_hook_type next_utility;
static object_access_hook_type next_object_access;

/* A partition's copy of a trigger comes and goes with the partition. */
static void
note_trigger(Command *command, ObjectAccessType access,
			 const CaptureTrigger *trigger)
{
	command->tables = lappend_oid(command->tables, trigger->relid);
	if (access != OAT_POST_ALTER && OidIsValid(trigger->parent) &&
		table_may_have_rows(trigger->relid))
		command->filled = lappend_oid(command->filled, trigger->relid);
}

/* A new relation has no trigger yet, and is noted when it gets one. */
static void
note_relation(Command *command, ObjectAccessType access, Oid relid, int attnum)
{
	if (access == OAT_POST_CREATE && attnum == 0)
		return;
	command->tables = lappend_oid(command->tables, relid);
	if (access == OAT_POST_ALTER && attnum > 0)
	{
		command->altered = lappend(command->altered, palloc(sizeof(Column)));
		*(Column *) llast(command->altered) = (Column){relid, attnum};
	}
}

static bool
renames_enum_value(const Node *statement)
{
	return statement != NULL && IsA(statement, AlterEnumStmt) &&
		   ((const AlterEnumStmt *) statement)->oldVal != NULL;
}

/* Takes note of an object that the innermost command has reached. */
static void
object_access(ObjectAccessType access, Oid class, Oid object, int column,
			  void *arg)
{
	CaptureTrigger *trigger = NULL;
	MemoryContext caller_context;
	Command *command;

	if (next_object_access)
		next_object_access(access, class, object, column, arg);
	if (innermost == NULL || (access != OAT_POST_CREATE &&
							  access != OAT_POST_ALTER && access != OAT_DROP))
		return;
	if (class == TriggerRelationId)
		trigger = capture_trigger_fetch(object, SnapshotSelf);

	command = &innermost->command;
	command->last = GetCurrentCommandId(false);
	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	if (trigger != NULL)
		note_trigger(command, access, trigger);
	else if (class == RelationRelationId)
		note_relation(command, access, object, column);
	else if (class == NamespaceRelationId && access == OAT_POST_ALTER)
		command->schemas = lappend_oid(command->schemas, object);
	else if (class == TypeRelationId &&
			 renames_enum_value(innermost->statement))
		command->types = lappend_oid(command->types, object);
	MemoryContextSwitchTo(caller_context);
}

/*
 * Adding or dropping a primary key tells the hook of the index, not the table.
 * Nor would it know a capture trigger that another function's has replaced.
 */
static void
note_named_table(Running *running)
{
	const Node *statement = running->statement;
	Oid relid = InvalidOid;

	if (statement != NULL && IsA(statement, AlterTableStmt))
		relid = RangeVarGetRelid(((const AlterTableStmt *) statement)->relation,
								 NoLock, true);
	else if (statement != NULL && IsA(statement, CreateTrigStmt))
		relid = RangeVarGetRelid(((const CreateTrigStmt *) statement)->relation,
								 NoLock, true);
	if (OidIsValid(relid))
		running->command.tables = lappend_oid(running->command.tables, relid);
}

/* Does the work with the hook taking notes, and then acts on them. */
static void
run_watched(void (*work)(void *), void *arg, const Node *statement,
			bool deliberate)
{
	Running running = {{.first = GetCurrentCommandId(false),
						.last = GetCurrentCommandId(false),
						.deliberate = deliberate},
					   statement,
					   innermost};
	Command *command = &running.command;

	innermost = &running;
	PG_TRY();
	{
		work(arg);
	}
	PG_FINALLY();
	{
		innermost = running.outer;
	}
	PG_END_TRY();

	note_named_table(&running);
	if (command->tables != NIL || command->types != NIL ||
		command->schemas != NIL)
		migration_finish(command);
	list_free(command->tables);
	list_free_deep(command->altered);
}

/* For a function that changes triggers as a command would. */
void
command_run(void (*work)(void *), void *arg, bool deliberate)
{
	run_watched(work, arg, NULL, deliberate);
}

static void
run_utility(void *arg)
{
	Utility *u = arg;

	next_utility(u->planned, u->sql, u->read_only_tree, u->context, u->params,
				 u->environment, u->dest, u->completion);
}

/* Commands that can change a table, or a trigger, that exists already. */
static bool
may_migrate(const Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_AlterEnumStmt:
		case T_AlterObjectSchemaStmt:
		case T_AlterTableStmt:
		case T_CreateForeignTableStmt:
		case T_CreateSchemaStmt:
		case T_CreateStmt:
		case T_CreateTrigStmt:
		case T_DropOwnedStmt:
		case T_DropStmt:
		case T_RenameStmt:
			return true;
		default:
			return false;
	}
}

static bool
switches_all_triggers(const AlterTableCmd *command)
{
	return command->subtype == AT_DisableTrigAll ||
		   command->subtype == AT_EnableTrigAll;
}

/*
 * Only a superuser may disable an internal trigger, so the one for TRUNCATE
 * would fail an owner's DISABLE TRIGGER ALL.  It obeys the row trigger anyway,
 * so the command is made to leave it out.
 */
static void
spare_internal_triggers(Utility *utility)
{
	AlterTableStmt *alter = (AlterTableStmt *) utility->planned->utilityStmt;
	bool any = false;
	ListCell *cell;

	foreach(cell, alter->cmds)
		any |= switches_all_triggers(lfirst(cell));
	if (!any || superuser() ||
		!capture_has_the_only_internal_triggers(
			RangeVarGetRelid(alter->relation, NoLock, true)))
		return;

	utility->planned = copyObject(utility->planned);
	foreach(cell, ((AlterTableStmt *) utility->planned->utilityStmt)->cmds)
	{
		AlterTableCmd *command = lfirst(cell);

		if (switches_all_triggers(command))
			command->subtype = command->subtype == AT_DisableTrigAll
								   ? AT_DisableTrigUser
								   : AT_EnableTrigUser;
	}
}

/* A subcommand, such as the index of a new constraint, is part of its command.
 */
static void
process_utility(PlannedStmt *planned, const char *sql, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo params,
				QueryEnvironment *environment, DestReceiver *dest,
				QueryCompletion *completion)
{
	Utility utility = {planned, sql,		 read_only_tree, context,
					   params,	environment, dest,			 completion};

	if (IsA(planned->utilityStmt, AlterTableStmt))
		spare_internal_triggers(&utility);
	if (may_migrate(planned->utilityStmt) &&
		(context != PROCESS_UTILITY_SUBCOMMAND || innermost == NULL))
		run_watched(run_utility, &utility, planned->utilityStmt, false);
	else
		run_utility(&utility);
}

/* DETACH PARTITION CONCURRENTLY commits half way, and does its work afterwards.
 */
static void
transaction_callback(XactEvent event, void *arg)
{
	if (event != XACT_EVENT_COMMIT)
		return;
	for (Running *running = innermost; running != NULL;
		 running = running->outer)
		running->command = (Command){.first = FirstCommandId};
}

/* A LapseReporter.  A subscription truncates without any command. */
static void
partition_truncated(Oid stream, Oid table)
{
	if (!extension_is_outdated())
		state_note_missed_rows((Feed){stream, table},
							   "a partition was truncated");
}

void
command_install_hooks(void)
{
	truncate_report_lapses_to(partition_truncated);
	next_utility =
		ProcessUtility_hook ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = process_utility;
	next_object_access = object_access_hook;
	object_access_hook = object_access;
	RegisterXactCallback(transaction_callback, NULL);
}
