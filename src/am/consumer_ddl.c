/*
 * consumer_ddl.c
 *	  What the server's own commands do to consumers.
 *
 * To the server a consumer is a policy on its stream; see
 * consumer/definition.c. That much gives it a place in dumps and in
 * dependencies.  But the server would neither reassign a policy nor check one
 * as a consumer, and it drops one under an exclusive lock on the stream, which
 * a mere reader must not be able to take.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "am/consumer_ddl.h"
#include "am/tableam.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_proc.h"
#include "commands/defrem.h"
#include "commands/user.h"
#include "consumer/manage.h"
#include "dump/consumers.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "relation/visit.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"
#include "utils/syscache.h"

#include "util/compat.h"

static ProcessUtility_hook_type next_utility;
static object_access_hook_type next_object_access;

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
		   saved->settings != NULL &&
		   relid_is_stream(RangeVarGetRelid(create->table, NoLock, true));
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

/*
 * Give the roles' consumers to an heir, or with InvalidOid drop them.  A role
 * that may not do so gets its error from the server's command.
 */
static void
dispose_of_owned(List *roles, Oid heir)
{
	ListCell *role;
	ListCell *cell;

	foreach(role, roleSpecsToIds(roles))
	{
		Oid owner = lfirst_oid(role);

		if (!has_privs_of_role(GetUserId(), owner) ||
			(OidIsValid(heir) && !has_privs_of_role(GetUserId(), heir)))
			return;
		foreach(cell, definition_list_owned(InvalidOid, owner))
		{
			Definition *def = lfirst(cell);

			/* The command will lock it anyway, and one lock does for all. */
			if (manage_stream_owner(def->stream) == owner)
				stream_keep_lock(def->stream, AccessExclusiveLock);
			if (!lock_definition(def, !OidIsValid(heir)) || def->owner != owner)
				continue;
			def->owner = heir;
			if (OidIsValid(heir))
				manage_store_definition(NULL, def, false);
			else
				manage_drop(def);
		}
	}
}

/* A list of the Definitions that have an object as dead_letter or handler. */
static List *
consumers_naming(Oid class, Oid object)
{
	Relation catalog = table_open(DependRelationId, AccessShareLock);
	List *found = NIL;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(class));
	ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(object));
	scan = systable_beginscan(catalog, DependReferenceIndexId, true, NULL,
							  lengthof(keys), keys);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_depend edge = (Form_pg_depend) GETSTRUCT(tuple);
		Definition *def = palloc(sizeof(Definition));

		if (edge->classid == PolicyRelationId &&
			definition_find_by_id(edge->objid, def) &&
			(class != RelationRelationId || def->stream != object))
			found = lappend(found, def);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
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

	foreach(cell, consumers_naming(RelationRelationId, relid))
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

/* The role that owns a function; InvalidOid if that is gone. */
static Oid
function_owner(Oid function)
{
	HeapTuple tuple = SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(function));

	return tuple ? ((Form_pg_proc) GETSTRUCT(tuple))->proowner : InvalidOid;
}

/* Does the current user own the schema? */
static bool
owns_schema(Oid schema)
{
	HeapTuple tuple =
		SearchSysCacheCopy1(NAMESPACEOID, ObjectIdGetDatum(schema));

	return tuple != NULL &&
		   has_privs_of_role(GetUserId(),
							 ((Form_pg_namespace) GETSTRUCT(tuple))->nspowner);
}

/*
 * Likewise a handler.  Its consumers keep their positions and held events, and
 * whoever may drop the function needs no right on them or their streams.
 */
static void
release_handler(Oid function, DropBehavior behavior)
{
	ListCell *cell;

	if (!has_privs_of_role(GetUserId(), function_owner(function)) &&
		!owns_schema(get_func_namespace(function)))
		return;
	foreach(cell, consumers_naming(ProcedureRelationId, function))
	{
		Definition *def = lfirst(cell);

		if (behavior == DROP_RESTRICT)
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

/* Release the handlers whose owner, or schema, is in a list. */
static void
release_handlers_of(Oid (*property)(Oid), List *values, DropBehavior behavior)
{
	ListCell *cell;

	foreach(cell, definition_list(InvalidOid, NULL))
	{
		Oid handler = ((const Definition *) lfirst(cell))->handler;

		if (OidIsValid(handler) && list_member_oid(values, property(handler)))
			release_handler(handler, behavior);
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

/* That of DROP FUNCTION and DROP ROUTINE. */
static void
prepare_drop_function(const DropStmt *drop)
{
	ListCell *name;

	foreach(name, drop->objects)
	{
		Oid function = LookupFuncWithArgs(drop->removeType, lfirst(name), true);

		if (OidIsValid(function))
			release_handler(function, drop->behavior);
	}
}

/* That of DROP SCHEMA ... CASCADE. */
static void
prepare_drop_schema(const DropStmt *drop)
{
	List *schemas = NIL;
	ListCell *name;

	foreach(name, drop->objects)
	{
		Oid schema = get_namespace_oid(strVal(lfirst(name)), true);

		if (owns_schema(schema))
			schemas = lappend_oid(schemas, schema);
	}
	release_handlers_of(get_func_namespace, schemas, DROP_CASCADE);
}

/* That of a DROP of any kind of object. */
static void
prepare_drop_objects(const DropStmt *drop)
{
	if (drop->removeType == OBJECT_TABLE)
		prepare_drop_table(drop);
	else if (drop->removeType == OBJECT_FUNCTION ||
			 drop->removeType == OBJECT_ROUTINE)
		prepare_drop_function(drop);
	else if (drop->removeType == OBJECT_SCHEMA &&
			 drop->behavior == DROP_CASCADE)
		prepare_drop_schema(drop);
}

/*
 * That of DROP OWNED: the roles' own consumers, those of their streams, and
 * then those that are left with one of their functions.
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
	dispose_of_owned(drop->roles, InvalidOid);
	foreach(cell, visit_list_streams())
		if (list_member_oid(roles, manage_stream_owner(lfirst_oid(cell))))
			relids = lappend_oid(relids, lfirst_oid(cell));
	prepare_drop(relids, drop->behavior);
	release_handlers_of(function_owner, roles, drop->behavior);
}

/* Do a command's part for consumers.  Returns whether that is all of it. */
static bool
take_command(Node *statement)
{
	SavedDefinition saved;

	if (IsA(statement, CreatePolicyStmt) &&
		read_policy((CreatePolicyStmt *) statement, &saved))
	{
		consumers_restore_definition(
			((CreatePolicyStmt *) statement)->table->relname, &saved);
		return true;
	}

	/* The server is about to refuse the others. */
	if (XactReadOnly)
		return false;
	if (IsA(statement, DropStmt))
		prepare_drop_objects((DropStmt *) statement);
	else if (IsA(statement, DropOwnedStmt))
		prepare_drop_owned((DropOwnedStmt *) statement);
	else if (IsA(statement, ReassignOwnedStmt))
		dispose_of_owned(
			((ReassignOwnedStmt *) statement)->roles,
			get_rolespec_oid(((ReassignOwnedStmt *) statement)->newrole,
							 false));
	return false;
}

/* The utility hook. */
static void
process_utility(PlannedStmt *planned, const char *sql, bool read_only_tree,
				ProcessUtilityContext context, ParamListInfo params,
				QueryEnvironment *environment, DestReceiver *dest,
				QueryCompletion *completion)
{
	if (!take_command(planned->utilityStmt))
		(next_utility ? next_utility : standard_ProcessUtility)(
			planned, sql, read_only_tree, context, params, environment, dest,
			completion);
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

/* The object access hook.  It also works where the library was loaded late. */
static void
object_access(ObjectAccessType access, Oid class, Oid object, int column,
			  void *arg)
{
	Definition def;

	if (next_object_access)
		next_object_access(access, class, object, column, arg);
	if (class != PolicyRelationId || !definition_find_by_id(object, &def))
		return;
	if (access == OAT_DROP)
		policy_dropped(&def);
	else
		tableam_refuse(
			get_rel_name(def.stream), "row-level security",
			"Its policies are its consumers. Use stream_ring.create_consumer and stream_ring.alter_consumer.");
}

/* Call after guard_install_hooks, which refuses every CREATE POLICY. */
void
consumer_ddl_install_hooks(void)
{
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	next_object_access = object_access_hook;
	object_access_hook = object_access;
}
