/*
 * consumer_ddl.c
 *	  What the server's own commands do to consumers.
 *
 * To the server a consumer is a policy on its stream, which gives it a place in
 * dumps and dependencies (see consumer/definition.c).  But the server would
 * neither reassign a policy nor check one as a consumer.  And it drops one
 * under an exclusive lock on the stream, which a mere reader must not get.
 *
 * Any reader can make another role's function its handler, and that must not
 * get in the way of the function's owner.  So a command that would leave the
 * handler unsafe to call goes through, and the consumer loses its handler.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_proc.h"
#include "catalog/visit.h"
#include "commands/defrem.h"
#include "commands/event_trigger.h"
#include "commands/user.h"
#include "consumer/manage.h"
#include "ddl/consumer_ddl.h"
#include "miscadmin.h"
#include "scan/tableam.h"
#include "storage/lmgr.h"
#include "transfer/saved_consumers.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"

/* A name that no consumer can have. */
#define PLACEHOLDER_POLICY ""

/* The string of a constant such as 'text'::type.  False if it is not one. */
static bool
read_constant(const Node *node, const char **value)
{
	const A_Const *constant;

	if (IsA(node, TypeCast))
		node = ((const TypeCast *) node)->arg;
	if (!IsA(node, A_Const))
		return false;
	constant = (const A_Const *) node;
	*value = NULL;
	if (!constant->isnull && IsA(&constant->val, String))
		*value = constant->val.sval.sval;
	return constant->isnull || *value != NULL;
}

/* Is this a consumer's policy, as pg_dump writes it?  Evaluates nothing. */
static bool
read_policy(const CreatePolicyStmt *create, SavedDefinition *saved)
{
	const FuncCall *call = (const FuncCall *) create->qual;
	const RoleSpec *role = linitial(create->roles);

	*saved = (SavedDefinition){create->policy_name, .owner = role->rolename};
	return call != NULL && IsA(call, FuncCall) &&
		   strcmp(NameListToString(call->funcname),
				  INTERNAL_SCHEMA "." DEFINITION_FUNCTION) == 0 &&
		   list_length(call->args) == 3 &&
		   read_constant(linitial(call->args), &saved->settings) &&
		   read_constant(lsecond(call->args), &saved->dead_letter) &&
		   read_constant(lthird(call->args), &saved->handler) &&
		   saved->settings != NULL;
}

/*
 * The server would refuse a consumer's policy if the data has brought that
 * consumer, or the dump has left its handler out.  But event triggers and audit
 * modules hear only of commands that the server runs.  So it is given an empty
 * policy to create, which replace_placeholder exchanges for the consumer.
 */
static PlannedStmt *
plan_placeholder(PlannedStmt *planned)
{
	PlannedStmt *result = copyObject(planned);
	CreatePolicyStmt *create = castNode(CreatePolicyStmt, result->utilityStmt);
	SavedDefinition saved;

	if (!read_policy(create, &saved))
		tableam_refuse(create->table->relname, "row-level security",
					   "Grant SELECT on a view of it instead.");

	/* By the time the server looks, the name must not be another table's. */
	stream_lookup(create->table->relname, STREAM_EXCLUSIVE, false);
	create->table->schemaname = STREAM_SCHEMA;
	create->policy_name = PLACEHOLDER_POLICY;
	create->roles = NIL;
	create->qual = create->with_check = NULL;
	return result;
}

/* Carry out a CREATE POLICY, and report it to event triggers. */
static void
replace_placeholder(const Definition *placeholder, Node *statement)
{
	SavedDefinition saved;
	Definition def;

	CommandCounterIncrement();
	definition_delete(placeholder);
	read_policy(castNode(CreatePolicyStmt, statement), &saved);
	consumers_restore_definition(get_rel_name(placeholder->stream), &saved);
	if (definition_find(placeholder->stream, saved.name, &def))
		EventTriggerCollectSimpleCommand(
			(ObjectAddress){PolicyRelationId, def.id, 0}, InvalidObjectAddress,
			statement);
}

/* Lock a consumer and read it again.  False if it has gone meanwhile. */
static bool
lock_definition(Definition *def, bool exclude_workers)
{
	Oid id = def->id;

	if (!compat_holds_relation_lock(def->stream, AccessExclusiveLock))
	{
		stream_keep_lock(def->stream, AccessShareLock);
		if (exclude_workers)
			definition_lock(def, LOCK_USE, ExclusiveLock, true);
		definition_lock(def, LOCK_DEFINITION, ExclusiveLock, true);
	}
	return definition_find(def->stream, pstrdup(def->name), def) &&
		   def->id == id;
}

/* A list of the Definitions that send their dead letters to a stream. */
static List *
consumers_sending_to(Oid relid)
{
	List *found = NIL;
	ListCell *cell;

	foreach(cell, catalog_dependents(RelationRelationId, relid))
	{
		Form_pg_depend edge = lfirst(cell);
		Definition *def = palloc(sizeof(Definition));

		if (edge->classid == PolicyRelationId &&
			definition_find_by_id(edge->objid, def) && def->stream != relid)
			found = lappend(found, def);
	}
	return found;
}

/*
 * A dead-letter stream cannot be dropped while it is in use.  CASCADE takes it
 * from its consumers, whose failed events then park.
 */
static void
release_dead_letters(Oid relid, DropBehavior behavior)
{
	ListCell *cell;

	foreach(cell, consumers_sending_to(relid))
	{
		Definition *def = lfirst(cell);

		if (behavior == DROP_RESTRICT)
			ereport(
				ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg(
					 "cannot drop stream \"%s\" because consumer \"%s\" of stream \"%s\" sends its dead letters there",
					 get_rel_name(relid), def->name, get_rel_name(def->stream)),
				 errhint(
					 "Give the consumer another dead_letter, or remove that setting with DROP TABLE ... CASCADE.")));
		if (!lock_definition(def, false) || def->dead_letter != relid)
			continue;
		def->dead_letter = InvalidOid;
		manage_store_definition(NULL, def, false);
		ereport(
			NOTICE,
			(errmsg("consumer \"%s\" of stream \"%s\" has no dead_letter now",
					def->name, get_rel_name(def->stream))));
	}
}

/* A list of the Definitions that have a function as their handler. */
static List *
consumers_handled_by(Oid function)
{
	List *found = NIL;
	ListCell *cell;

	if (manage_takes_events(function))
		foreach(cell, definition_list(InvalidOid, NULL))
			if (((Definition *) lfirst(cell))->handler == function)
				found = lappend(found, lfirst(cell));
	return found;
}

/*
 * The server is about to drop a function, for whatever reason.  Consumers that
 * have it as their handler keep their positions and held events.
 */
static void
function_dropped(Oid function, bool restricted)
{
	ListCell *cell;

	foreach(cell, consumers_handled_by(function))
	{
		Definition *def = lfirst(cell);

		if (restricted)
			ereport(
				ERROR,
				(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
				 errmsg(
					 "cannot drop function %s because it is the handler of consumer \"%s\" of stream \"%s\"",
					 format_procedure(function), def->name,
					 get_rel_name(def->stream)),
				 errhint(
					 "Use CREATE OR REPLACE FUNCTION to change it, or CASCADE to leave the consumer without a handler.")));
		if (!lock_definition(def, false) || def->handler != function)
			continue;
		def->handler = InvalidOid;
		manage_store_definition(NULL, def, false);
		ereport(NOTICE,
				(errmsg("consumer \"%s\" of stream \"%s\" has no handler now",
						def->name, get_rel_name(def->stream))));
	}
}

/* Remove the handler, unless role can already act as the consumer's owner. */
static void
keep_handler_if_role_can_act(Definition *def, Oid role)
{
	if (!OidIsValid(def->handler) || compat_can_set_role(role, def->owner))
		return;
	ereport(
		WARNING,
		(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
		 errmsg("consumer \"%s\" of stream \"%s\" has no handler now",
				def->name, get_rel_name(def->stream)),
		 errdetail("Function %s would let role \"%s\" act as role \"%s\".",
				   format_procedure(def->handler),
				   GetUserNameFromId(role, false),
				   GetUserNameFromId(def->owner, false)),
		 errhint(
			 "If that is wanted, set it again with stream_ring.alter_consumer.")));
	def->handler = InvalidOid;
}

/*
 * A function is getting a new body or new settings.  A role that inherits the
 * owner's rights may do that without being allowed to SET ROLE.  It must not
 * gain the rights of a consumer's owner, so such consumers lose the handler.
 */
static void
function_rewritten(Oid function)
{
	ListCell *cell;

	if (compat_can_set_role(GetUserId(), function_owner(function)))
		return;
	foreach(cell, consumers_handled_by(function))
	{
		Definition *def = lfirst(cell);

		/* A worker that has its events already could call the new body. */
		if (compat_can_set_role(GetUserId(), def->owner) ||
			!lock_definition(def, true) || def->handler != function)
			continue;
		keep_handler_if_role_can_act(def, GetUserId());
		manage_store_definition(NULL, def, false);
	}
}

/* Can the command give a consumer or a handler another owner? */
static bool
changes_owners(const Node *statement)
{
	const AlterOwnerStmt *alter = (const AlterOwnerStmt *) statement;

	return IsA(statement, ReassignOwnedStmt) ||
		   (IsA(statement, AlterOwnerStmt) &&
			(alter->objectType == OBJECT_FUNCTION ||
			 alter->objectType == OBJECT_ROUTINE));
}

/*
 * The server has allowed and run such a command.  defs are all consumers, and
 * authors the owners that their handlers had before it.
 */
static void
finish_owner_change(const Node *statement, List *defs, List *authors)
{
	const ReassignOwnedStmt *reassign = (const ReassignOwnedStmt *) statement;
	List *leavers = NIL;
	Oid heir = InvalidOid;
	ListCell *cell;
	ListCell *author;

	if (IsA(statement, ReassignOwnedStmt))
	{
		heir = get_rolespec_oid(reassign->newrole, false);
		leavers = list_difference_oid(roleSpecsToIds(reassign->roles),
									  list_make1_oid(heir));
	}
	CommandCounterIncrement();
	forboth(cell, defs, author, authors)
	{
		Definition *def = lfirst(cell);

		if ((!list_member_oid(leavers, def->owner) &&
			 function_owner(def->handler) == lfirst_oid(author)) ||
			!lock_definition(def, false))
			continue;
		if (list_member_oid(leavers, def->owner))
		{
			def->owner = heir;
			keep_handler_if_role_can_act(def, GetUserId());
		}
		keep_handler_if_role_can_act(def, function_owner(def->handler));
		manage_store_definition(NULL, def, false);
	}
}

/*
 * Drop the consumers of streams that are about to go.  The server would lock
 * each one, and a stream can have more than the lock table has room for.
 */
static void
prepare_drop(List *relids, DropBehavior behavior)
{
	List *streams = NIL;
	ListCell *stream;
	ListCell *cell;

	foreach(stream, relids)
	{
		Oid relid = lfirst_oid(stream);

		if (!relid_is_stream(relid) ||
			!stream_permits(relid, STREAM_ALTER, GetUserId()))
			continue;
		stream_keep_lock(relid, AccessExclusiveLock);
		streams = lappend_oid(streams, relid);
		foreach(cell, definition_list(relid, NULL))
			manage_drop(lfirst(cell));
	}
	foreach(cell, streams)
		release_dead_letters(lfirst_oid(cell), behavior);
}

/* The consumers' part of DROP TABLE. */
static void
prepare_drop_table(const DropStmt *drop)
{
	List *relids = NIL;
	ListCell *name;

	foreach(name, drop->objects)
		relids = lappend_oid(
			relids, RangeVarGetRelid(makeRangeVarFromNameList(lfirst(name)),
									 NoLock, true));
	prepare_drop(relids, drop->behavior);
}

/* Drop a role's consumers. */
static void
drop_owned_consumers(Oid owner)
{
	ListCell *cell;

	foreach(cell, definition_list_owned(InvalidOid, owner))
	{
		Definition *def = lfirst(cell);

		/* The stream is dropped too, and its lock covers all its consumers. */
		if (relid_owner(def->stream) == owner)
			stream_keep_lock(def->stream, AccessExclusiveLock);
		if (lock_definition(def, true) && def->owner == owner)
			manage_drop(def);
	}
}

/*
 * The consumers' part of DROP OWNED: the roles' own, and then those of their
 * streams.  A role that may not run it gets its error from the server.
 */
static void
prepare_drop_owned(const DropOwnedStmt *drop)
{
	List *roles = roleSpecsToIds(drop->roles);
	List *relids = NIL;
	ListCell *cell;

	/* The hook also runs in databases that lack the extension. */
	if (!OidIsValid(get_am_oid(STREAM_ACCESS_METHOD, true)))
		return;
	foreach(cell, roles)
		if (!has_privs_of_role(GetUserId(), lfirst_oid(cell)))
			return;
	foreach(cell, roles)
		drop_owned_consumers(lfirst_oid(cell));
	foreach(cell, visit_list_streams())
		if (list_member_oid(roles, relid_owner(lfirst_oid(cell))))
			relids = lappend_oid(relids, lfirst_oid(cell));
	prepare_drop(relids, drop->behavior);
}

/* Note the handlers' owners, which the command may change. */
static void
note_owners(ConsumerCommand *command)
{
	ListCell *cell;

	command->defs = definition_list(InvalidOid, NULL);
	foreach(cell, command->defs)
		command->authors =
			lappend_oid(command->authors,
						function_owner(((Definition *) lfirst(cell))->handler));
}

/* Do a command's part for consumers.  Returns what the server is to run. */
PlannedStmt *
consumer_ddl_before(ConsumerCommand *command, PlannedStmt *planned)
{
	Node *statement = planned->utilityStmt;

	/* The server is about to refuse all of these. */
	if (XactReadOnly)
		return planned;
	command->statement = statement;
	command->rewrites_function =
		IsA(statement, CreateFunctionStmt) || IsA(statement, AlterFunctionStmt);
	if (changes_owners(statement))
		note_owners(command);
	else if (IsA(statement, DropStmt))
	{
		const DropStmt *drop = (const DropStmt *) statement;

		command->restricts_drop = drop->behavior == DROP_RESTRICT;
		if (drop->removeType == OBJECT_TABLE)
			prepare_drop_table(drop);
	}
	else if (IsA(statement, DropOwnedStmt))
	{
		const DropOwnedStmt *drop = (const DropOwnedStmt *) statement;

		command->restricts_drop = drop->behavior == DROP_RESTRICT;
		prepare_drop_owned(drop);
	}
	else if (IsA(statement, CreatePolicyStmt) &&
			 relid_is_stream(RangeVarGetRelid(
				 ((const CreatePolicyStmt *) statement)->table, NoLock, true)))
		return plan_placeholder(planned);
	return planned;
}

void
consumer_ddl_after(const ConsumerCommand *command)
{
	if (command->defs != NIL)
		finish_owner_change(command->statement, command->defs,
							command->authors);
}

/* The server is about to drop a consumer's policy, by name or by a cascade. */
static void
policy_dropped(const Definition *def)
{
	if (!compat_holds_relation_lock(def->stream, AccessExclusiveLock) &&
		!stream_permits(def->stream, STREAM_ALTER, GetUserId()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg(
				 "must be owner of stream \"%s\" to drop its consumer \"%s\" by CASCADE",
				 get_rel_name(def->stream), def->name),
			 errhint(
				 "Use stream_ring.drop_consumer or stream_ring.alter_consumer first.")));
	LockRelationOid(def->stream, AccessExclusiveLock);
	manage_drop_rows(def);
}

/* command is the innermost that is running, or all zeroes if none is known. */
void
consumer_ddl_object(const ConsumerCommand *command, const ObjectEvent *event)
{
	Definition def;

	if (event->class == ProcedureRelationId && event->access == OAT_DROP)
		function_dropped(event->object,
						 command->restricts_drop && !event->is_internal_drop);
	else if (event->class == ProcedureRelationId && command->rewrites_function)
		function_rewritten(event->object);
	if (event->class != PolicyRelationId ||
		!definition_find_by_id(event->object, &def))
		return;
	if (event->access == OAT_DROP)
		policy_dropped(&def);
	else if (strcmp(def.name, PLACEHOLDER_POLICY) == 0)
		replace_placeholder(&def, command->statement);
	else
		tableam_refuse(
			get_rel_name(def.stream), "row-level security",
			"Its policies are its consumers. Use stream_ring.create_consumer and stream_ring.alter_consumer.");
}
