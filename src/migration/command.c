/*
 * command.c
 *	  What a utility command has touched that capture may care about.
 *
 * The server reports each object that a command reaches, by recursion or by
 * CASCADE too, but in the middle of things.  So only notes are taken here. Once
 * the command is over, migration.c acts on them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "capture/catalog.h"
#include "catalog/namespace.h"
#include "catalog/objectaddress.h"
#include "catalog/open.h"
#include "catalog/pg_cast.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "migration/command.h"
#include "migration/migration.h"
#include "migration/table_shape.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/* A command that is running.  Its notes are in TopTransactionContext. */
typedef struct Running
{
	Command command;
	const Node *statement; /* NULL for a function of the extension's */
	struct Running *outer;
} Running;

static Running *innermost;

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
		command->altered =
			lappend(command->altered, palloc(sizeof(AlteredColumn)));
		*(AlteredColumn *) llast(command->altered) =
			(AlteredColumn){relid, attnum};
	}
}

/* The fixed part of an object's catalog row, with what the command has done. */
static void *
row_of(Oid class, Oid object)
{
	void *row = catalog_row(class, object, SnapshotSelf);

	if (row == NULL)
		elog(ERROR, "could not find object %u of catalog %u", object, class);
	return row;
}

/* The hook reports a constraint but not its table, which may be a partition. */
static void
note_constraint(Command *command, Form_pg_constraint constraint)
{
	if (OidIsValid(constraint->conrelid) &&
		constraint->contype != CONSTRAINT_CHECK &&
		constraint->contype != CONSTRAINT_FOREIGN)
		command->tables = lappend_oid(command->tables, constraint->conrelid);
}

/* Events use a type's cast to json, if a superuser owns the cast's function. */
static void
note_cast(Command *command, Form_pg_cast cast)
{
	if (cast->casttarget == JSONOID && OidIsValid(cast->castfunc) &&
		superuser_arg(
			((Form_pg_proc) row_of(ProcedureRelationId, cast->castfunc))
				->proowner))
		command->retyped = lappend_oid(command->retyped, cast->castsource);
}

static void
note_schema(Command *command, Form_pg_namespace schema)
{
	command->owner = schema->nspowner;
	command->renamed_schema = true;
}

/* A table that is renamed or moved takes its row type along. */
static void
note_type(Command *command, const Node *statement, Oid type)
{
	command->owner = ((Form_pg_type) row_of(TypeRelationId, type))->typowner;
	if (statement != NULL && IsA(statement, AlterEnumStmt) &&
		((const AlterEnumStmt *) statement)->oldVal != NULL)
		command->retyped = lappend_oid(command->retyped, type);
	else
		command->types = lappend_oid(command->types, type);
}

/* Takes note of an object that the innermost command has reached. */
void
command_object(const ObjectEvent *event)
{
	ObjectAccessType access = event->access;
	Oid class = event->class;
	Oid object = event->object;
	CaptureTrigger *trigger = NULL;
	MemoryContext caller_context;
	Command *command;

	if (innermost == NULL)
		return;
	if (class == TriggerRelationId)
		trigger = capture_trigger_fetch(object, SnapshotSelf);

	command = &innermost->command;
	command->last = GetCurrentCommandId(false);
	caller_context = MemoryContextSwitchTo(TopTransactionContext);
	if (trigger != NULL)
		note_trigger(command, access, trigger);
	else if (class == RelationRelationId)
		note_relation(command, access, object, event->column);
	else if (class == NamespaceRelationId && access == OAT_POST_ALTER)
		note_schema(command, row_of(class, object));
	else if (class == TypeRelationId && access == OAT_POST_ALTER)
		note_type(command, innermost->statement, object);
	else if (class == ConstraintRelationId)
		note_constraint(command, row_of(class, object));
	else if (class == CastRelationId)
		note_cast(command, row_of(class, object));
	MemoryContextSwitchTo(caller_context);
}

/* The relation that a statement alters, and leaves under that name, or NULL. */
static const RangeVar *
named_relation(const Node *statement)
{
	const RenameStmt *rename = (const RenameStmt *) statement;

	if (IsA(statement, AlterTableStmt))
		return ((const AlterTableStmt *) statement)->relation;
	if (IsA(statement, CreateTrigStmt))
		return ((const CreateTrigStmt *) statement)->relation;
	if (IsA(statement, RenameStmt) && (rename->renameType == OBJECT_COLUMN ||
									   rename->renameType == OBJECT_ATTRIBUTE))
		return rename->relation;
	return NULL;
}

/*
 * Some forms of ALTER TABLE never report the table to the hook.  Nor can the
 * hook recognise a capture trigger that now calls another function.
 */
static void
note_named_table(Command *command, const Node *statement)
{
	const RangeVar *name = named_relation(statement);
	Oid relid = name ? RangeVarGetRelid(name, NoLock, true) : InvalidOid;

	if (!OidIsValid(relid))
		return;
	command->tables = lappend_oid(command->tables, relid);
	command->owner = relid_owner(relid);
}

/*
 * Does the work while taking notes, and then acts on them.  statement is NULL
 * for a function that changes triggers as a command would.
 */
void
command_run(void (*work)(void *), void *arg, const Node *statement)
{
	Running running = {{.first = GetCurrentCommandId(false),
						.last = GetCurrentCommandId(false)},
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

	if (statement != NULL)
		note_named_table(command, statement);
	if (command->tables != NIL || command->types != NIL ||
		command->retyped != NIL || command->renamed_schema)
		migration_finish(command);
	list_free(command->tables);
	list_free_deep(command->altered);
}

/*
 * Can the command change a table, a type or a trigger that exists already?  A
 * subcommand, such as the index of a new constraint, is part of its command.
 */
bool
command_may_migrate(const Node *statement, bool is_subcommand)
{
	if (is_subcommand && innermost != NULL)
		return false;
	switch (nodeTag(statement))
	{
		case T_AlterEnumStmt:
		case T_AlterObjectSchemaStmt:
		case T_AlterTableStmt:
		case T_CreateCastStmt:
		case T_CreateForeignTableStmt:
		case T_CreateSchemaStmt:
		case T_CreateStmt:
		case T_CreateTrigStmt:
		case T_DiscardStmt:
		case T_DropOwnedStmt:
		case T_DropStmt:
		case T_RenameStmt:
		case T_ViewStmt:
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
 * so the command is made to leave it out.  Returns what the server is to run.
 */
PlannedStmt *
command_spare_internal_triggers(PlannedStmt *planned)
{
	AlterTableStmt *alter = (AlterTableStmt *) planned->utilityStmt;
	bool any = false;
	ListCell *cell;

	if (!IsA(alter, AlterTableStmt))
		return planned;
	foreach(cell, alter->cmds)
		any |= switches_all_triggers(lfirst(cell));
	if (!any || superuser() ||
		!capture_has_the_only_internal_triggers(
			RangeVarGetRelid(alter->relation, NoLock, true)))
		return planned;

	planned = copyObject(planned);
	foreach(cell, ((AlterTableStmt *) planned->utilityStmt)->cmds)
	{
		AlterTableCmd *command = lfirst(cell);

		if (switches_all_triggers(command))
			command->subtype = command->subtype == AT_DisableTrigAll
								   ? AT_DisableTrigUser
								   : AT_EnableTrigUser;
	}
	return planned;
}

/*
 * DETACH PARTITION CONCURRENTLY commits half way, which frees the notes.  None
 * is lost, since it detaches the partition in its second transaction.
 */
void
command_committed(void)
{
	for (Running *running = innermost; running != NULL;
		 running = running->outer)
		running->command = (Command){.first = FirstCommandId};
}
