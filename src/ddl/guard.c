/*
 * guard.c
 *	  Deciding which commands a stream's relation takes.
 *
 * A stream is a table to the server, and most of what can be done to a table
 * would break it or be bypassed by read().  Ahead of a command, this takes over
 * options and TRUNCATE, and refuses what is not known to work.  The objects
 * that the server reports meanwhile show what no single statement does: every
 * way to make a relation of this access method, to inherit from one, and to
 * drop one.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/lifecycle.h"
#include "catalog/namespace.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_inherits.h"
#include "catalog/restoring.h"
#include "catalog/shape.h"
#include "commands/defrem.h"
#include "ddl/define.h"
#include "ddl/guard.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "scan/tableam.h"
#include "transfer/save_ids.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#define INHERITANCE "inheritance or partitioning"
#define INHERITANCE_HINT "Use a view, or a foreign table over the stream."

typedef struct DroppedStream
{
	Oid relid;
	char name[NAMEDATALEN];
} DroppedStream;

static bool
names_stream(const RangeVar *relation)
{
	return relation != NULL &&
		   relid_is_stream(RangeVarGetRelid(relation, NoLock, true));
}

static void
refuse_on_stream(const RangeVar *relation, const char *what, const char *hint)
{
	if (names_stream(relation))
		tableam_refuse(relation->relname, what, hint);
}

static void
check_published(List *objects)
{
	ListCell *cell;

	foreach(cell, objects)
	{
		PublicationTable *table =
			lfirst_node(PublicationObjSpec, cell)->pubtable;

		if (table != NULL && !compat_is_excepted(table))
			refuse_on_stream(table->relation, "logical replication",
							 REPLICATION_HINT);
	}
}

static void
check_rename(const RenameStmt *rename)
{
	if (rename->renameType == OBJECT_SCHEMA &&
		strcmp(rename->subname, STREAM_SCHEMA) == 0 &&
		OidIsValid(get_am_oid(STREAM_ACCESS_METHOD, true)))
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot rename the schema of streams")));
	refuse_on_stream(
		rename->relation, "renaming",
		"Triggers and programs know it by name. Create another stream.");
}

/*
 * A table's definition can name a stream as a parent, a partition or the target
 * of a foreign key.  None of those can work, but the server would find that
 * out, and check the rights, only after it had queued for a strong lock on the
 * stream, with every publisher waiting behind it.
 */
static void
check_mentions(const Node *part)
{
	ListCell *cell;

	if (part == NULL)
		return;
	if (IsA(part, List))
	{
		foreach(cell, (const List *) part)
			check_mentions(lfirst(cell));
	}
	else if (IsA(part, AlterTableCmd))
		check_mentions(((const AlterTableCmd *) part)->def);
	else if (IsA(part, ColumnDef))
		check_mentions((const Node *) ((const ColumnDef *) part)->constraints);
	else if (IsA(part, PartitionCmd))
		check_mentions((const Node *) ((const PartitionCmd *) part)->name);
	else if (IsA(part, RangeVar))
		refuse_on_stream((const RangeVar *) part, INHERITANCE,
						 INHERITANCE_HINT);
	else if (IsA(part, Constraint))
		refuse_on_stream(((const Constraint *) part)->pktable, "foreign keys",
						 "Its events leave by the stream's bounds.");
}

/*
 * From a role that may only read a table, the server answers GRANT and REVOKE
 * with a warning, and still updates the catalog row.  A stream's settings and
 * trims are in that row, so its owner would wait for that transaction.
 */
static void
check_grantor(Oid relid)
{
	if (relid_is_stream(relid) &&
		pg_class_aclmask(relid, GetUserId(),
						 ACL_GRANT_OPTION_FOR(ACL_ALL_RIGHTS_RELATION),
						 ACLMASK_ANY) == 0 &&
		pg_attribute_aclcheck_all(relid, GetUserId(),
								  ACL_GRANT_OPTION_FOR(ACL_ALL_RIGHTS_COLUMN),
								  ACLMASK_ANY) != ACLCHECK_OK)
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied to change the rights on stream \"%s\"",
					get_rel_name(relid)),
			 errhint("That takes owning it, or a right WITH GRANT OPTION.")));
}

static void
check_grant(const GrantStmt *grant)
{
	ListCell *cell;

	if (grant->objtype != OBJECT_TABLE ||
		grant->targtype != ACL_TARGET_OBJECT || superuser())
		return;
	foreach(cell, grant->objects)
		check_grantor(RangeVarGetRelid(lfirst(cell), NoLock, true));
}

/* Refuses by names alone, so before any lock is asked for. */
static void
check_unsupported(const Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_CreateStmt:
		case T_CreateForeignTableStmt:
			check_mentions(
				(const Node *) ((const CreateStmt *) statement)->tableElts);
			check_mentions(
				(const Node *) ((const CreateStmt *) statement)->inhRelations);
			break;
		case T_AlterTableStmt:
			check_mentions(
				(const Node *) ((const AlterTableStmt *) statement)->cmds);
			break;
		case T_GrantStmt:
			check_grant((const GrantStmt *) statement);
			break;
		case T_IndexStmt:
			refuse_on_stream(((const IndexStmt *) statement)->relation,
							 "indexes", INDEX_HINT);
			break;
		case T_CreateTrigStmt:
			refuse_on_stream(((const CreateTrigStmt *) statement)->relation,
							 "triggers",
							 "React to its events with a consumer.");
			break;
		case T_RuleStmt:
			refuse_on_stream(((const RuleStmt *) statement)->relation, "rules",
							 "Create a view of it.");
			break;
		case T_AlterObjectSchemaStmt:
			refuse_on_stream(
				((const AlterObjectSchemaStmt *) statement)->relation,
				"another schema", "Create a view of it there.");
			break;
		case T_RenameStmt:
			check_rename((const RenameStmt *) statement);
			break;

		case T_CreatePublicationStmt:
			check_published(
				((const CreatePublicationStmt *) statement)->pubobjects);
			break;
		case T_AlterPublicationStmt:
			check_published(
				((const AlterPublicationStmt *) statement)->pubobjects);
			break;
		default:
			break;
	}
}

/*
 * Carry out the subcommands about options, which the server would refuse, and
 * leave it the harmless rest.  Each of the first kind becomes SET WITHOUT
 * CLUSTER.  That changes nothing and blocks no reader or publisher, but event
 * triggers and audit hooks are told only of a command that has a subcommand.
 */
static void
take_alter(AlterTableStmt *alter)
{
	ListCell *cell;

	foreach(cell, alter->cmds)
	{
		AlterTableCmd *command = lfirst_node(AlterTableCmd, cell);
		AlterTableType type = command->subtype;

		if (type == AT_SetRelOptions || type == AT_ResetRelOptions)
		{
			List *options = castNode(List, command->def);

			extension_require_current();
			define_alter(alter->relation->relname,
						 type == AT_SetRelOptions ? options : NIL,
						 type == AT_SetRelOptions ? NIL : options);
			command->subtype = AT_DropCluster;
			command->def = NULL;
		}
		else if (type != AT_ChangeOwner && type != AT_SetTableSpace &&
				 type != AT_EnableTrigAll && type != AT_DisableTrigAll)
			tableam_refuse(
				alter->relation->relname, "this form of ALTER TABLE",
				"A stream's columns are fixed. It takes OWNER TO, SET TABLESPACE and stream_ring.alter_stream.");
	}
}

/*
 * Scripts take every table of the streams' schema for a stream.  But one only
 * carries state through dumps: it has nothing to truncate, and each role that
 * dumps needs its rights on it.
 */
static bool
is_saved_state(Oid relid)
{
	return OidIsValid(relid) && !relid_is_stream(relid) &&
		   relid == get_relname_relid("_saved_state",
									  get_namespace_oid(STREAM_SCHEMA, true)) &&
		   OidIsValid(get_am_oid(STREAM_ACCESS_METHOD, true));
}

static bool
is_about_all_streams(const GrantStmt *grant)
{
	return grant->objtype == OBJECT_TABLE &&
		   grant->targtype == ACL_TARGET_ALL_IN_SCHEMA &&
		   list_member(grant->objects, makeString(STREAM_SCHEMA));
}

/* Name the tables of ON ALL TABLES IN SCHEMA one by one, but for that one. */
static void
take_grant(GrantStmt *grant)
{
	List *schemas = NIL;
	ListCell *cell;

	foreach(cell, grant->objects)
		schemas = lappend_oid(
			schemas, LookupExplicitNamespace(strVal(lfirst(cell)), false));
	grant->objects = NIL;
	foreach(cell, catalog_all_rows(RelationRelationId))
	{
		Form_pg_class table = lfirst(cell);

		if (!list_member_oid(schemas, table->relnamespace) ||
			strchr("rvmfp", table->relkind) == NULL ||
			is_saved_state(table->oid))
			continue;
		grant->targtype = ACL_TARGET_OBJECT;
		grant->objects =
			lappend(grant->objects,
					makeRangeVar(get_namespace_name(table->relnamespace),
								 pstrdup(NameStr(table->relname)), -1));
	}
}

static void
take_truncate(TruncateStmt *truncate)
{
	ListCell *cell;

	foreach(cell, truncate->relations)
	{
		RangeVar *table = lfirst_node(RangeVar, cell);

		if (names_stream(table))
			define_truncate(table->relname);
		else if (!is_saved_state(RangeVarGetRelid(table, NoLock, true)))
			continue;
		truncate->relations = foreach_delete_current(truncate->relations, cell);
	}
}

/*
 * A dump of some schemas or tables says CREATE EXTENSION ... WITH SCHEMA, and
 * does not create that schema.  The server creates it only if none is named.
 */
static void
take_create_extension(CreateExtensionStmt *create)
{
	ListCell *cell;

	if (strcmp(create->extname, EXTENSION_NAME) != 0)
		return;
	foreach(cell, create->options)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		if (strcmp(option->defname, "schema") == 0 &&
			strcmp(defGetString(option), EXTENSION_SCHEMA) == 0)
			create->options = foreach_delete_current(create->options, cell);
	}
}

static void
report_not_stream_shape(void)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
		 errmsg("access method %s is only for streams", STREAM_ACCESS_METHOD),
		 errhint(
			 "Create one with stream_ring.create_stream, and fill it with INSERT or COPY.")));
}

/* The server would refuse a stream's options, so they are stored apart. */
static void
take_create(CreateStmt *create, StreamCommand *command)
{
	const char *method = create->accessMethod ? create->accessMethod
						 : create->partspec	  ? ""
											  : default_table_access_method;
	StreamSettings settings;

	if (strcmp(method, STREAM_ACCESS_METHOD) != 0)
		return;
	if (!IsBinaryUpgrade)
	{
		registry_require();
		extension_require_current();
	}
	if (create->partspec != NULL)
		report_not_stream_shape();
	command->may_create =
		create->inhRelations == NIL && create->ofTypename == NULL;
	command->from_dump = create->relation->location >= 0 && !IsBinaryUpgrade;
	command->options = define_check_options(
		create->options, create->relation->relname, &settings);
	create->options = NIL;
}

/*
 * Constraints and defaults are added after the relation is created.  A role's
 * collation would take its column along when it is dropped.
 */
static void
check_unconstrained(Oid relid)
{
	Relation rel = relation_open(relid, NoLock);

	if (!shape_is_intact(rel))
		report_not_stream_shape();
	for (int i = 0; i < RelationGetNumberOfAttributes(rel); i++)
		if (TupleDescAttr(rel->rd_att, i)->attcollation >= FirstNormalObjectId)
			tableam_refuse(RelationGetRelationName(rel),
						   "user-defined collations",
						   "Use COLLATE in the queries that read it.");
	relation_close(rel, NoLock);
}

/* The OIDs of the streams among some relations. */
static List *
streams_named(List *relations)
{
	List *streams = NIL;
	ListCell *cell;

	foreach(cell, relations)
		if (names_stream(lfirst_node(RangeVar, cell)))
			streams = lappend_oid(streams,
								  RangeVarGetRelid(lfirst(cell), NoLock, true));
	return streams;
}

/*
 * GRANT and REVOKE take no lock on a table, and fail if an open transaction has
 * changed its catalog row, as every trim does.  So they wait for that row
 * first.  A role that is not the owner gets no way to lock it.
 */
static void
lock_for_grant(const GrantStmt *grant)
{
	ListCell *cell;

	if (grant->objtype != OBJECT_TABLE ||
		grant->targtype != ACL_TARGET_OBJECT || XactReadOnly)
		return;
	foreach(cell, streams_named(grant->objects))
		if (stream_permits(lfirst_oid(cell), STREAM_ALTER, GetUserId()))
			settings_lock_row(lfirst_oid(cell));
}

/* Does the server get another statement than this one? */
static bool
is_rewritten(const Node *statement)
{
	if (IsA(statement, GrantStmt))
		return is_about_all_streams((const GrantStmt *) statement);
	if (IsA(statement, AlterTableStmt))
		return names_stream(((const AlterTableStmt *) statement)->relation);
	return IsA(statement, CreateStmt) || IsA(statement, TruncateStmt) ||
		   IsA(statement, CreateExtensionStmt);
}

/* Do a command's part for streams.  Returns what the server is to run. */
PlannedStmt *
guard_before(StreamCommand *command, PlannedStmt *planned)
{
	bool rewritten = is_rewritten(planned->utilityStmt);
	Node *statement;

	if (rewritten)
		planned = copyObject(planned);
	statement = planned->utilityStmt;
	if (rewritten && IsA(statement, GrantStmt))
		take_grant((GrantStmt *) statement);
	check_unsupported(statement);

	if (IsA(statement, GrantStmt))
		lock_for_grant((GrantStmt *) statement);
	else if (IsA(statement, LockStmt))
		command->locked = ((LockStmt *) statement)->relations;
	else if (IsA(statement, CreateStmt))
		take_create((CreateStmt *) statement, command);
	else if (IsA(statement, TruncateStmt))
		take_truncate((TruncateStmt *) statement);
	else if (IsA(statement, CreateExtensionStmt))
		take_create_extension((CreateExtensionStmt *) statement);
	else if (rewritten)
		take_alter((AlterTableStmt *) statement);
	return planned;
}

/* Complete the streams that the server has locked, created or dropped. */
void
guard_after(const StreamCommand *command)
{
	ListCell *cell;

	foreach(cell, streams_named(command->locked))
		save_ids_early(lfirst_oid(cell));
	if (!OidIsValid(command->created) && command->dropped == NIL)
		return;

	CommandCounterIncrement();
	if (OidIsValid(command->created))
	{
		check_unconstrained(command->created);

		/* pg_upgrade goes on to set the columns that the old server had. */
		if (!IsBinaryUpgrade)
			shape_add_missing_columns(command->created);
		define_created(command->created);
		if (command->from_dump)
			restoring_note_created(command->created);
	}
	foreach(cell, command->dropped)
		define_dropped(((DroppedStream *) lfirst(cell))->relid,
					   ((DroppedStream *) lfirst(cell))->name);
}

/* The relation is in the relation cache, but not yet visible in the catalog. */
static void
relation_created(StreamCommand *command, Oid relid)
{
	Relation rel = RelationIdGetRelation(relid);
	bool is_stream = RelationIsValid(rel) && relation_is_stream(rel);
	bool valid;

	/* A rewrite's new relation lives only until it gives up its file. */
	if (!is_stream || relid_is_stream(rel->rd_rel->relrewrite))
	{
		if (RelationIsValid(rel))
			RelationClose(rel);
		return;
	}

	valid = command->may_create && !OidIsValid(command->created) &&
			shape_is_intact(rel);
	RelationClose(rel);
	if (!valid)
		report_not_stream_shape();
	command->created = relid;
	lifecycle_created(relid);
	CommandCounterIncrement();
	settings_store_options(relid, command->options);
}

static void
stream_dropped(StreamCommand *command, Oid relid)
{
	MemoryContext old;
	DroppedStream *dropped;

	lifecycle_dropped(relid);
	old = MemoryContextSwitchTo(TopTransactionContext);
	dropped = palloc(sizeof(DroppedStream));
	dropped->relid = relid;
	strlcpy(dropped->name, get_rel_name(relid), sizeof(dropped->name));
	command->dropped = lappend(command->dropped, dropped);
	MemoryContextSwitchTo(old);
}

static void
check_inheritance(Oid child, Oid parent)
{
	if (relid_is_stream(child) || relid_is_stream(parent))
		tableam_refuse(get_rel_name(relid_is_stream(child) ? child : parent),
					   INHERITANCE, INHERITANCE_HINT);
}

/* command is the innermost that is running, or all zeroes if none is known. */
void
guard_object(StreamCommand *command, const ObjectEvent *event)
{
	bool is_table = event->class == RelationRelationId && event->column == 0;

	if (is_table && event->access == OAT_POST_CREATE)
		relation_created(command, event->object);
	else if (is_table && event->access == OAT_DROP &&
			 !event->is_internal_drop && relid_is_stream(event->object))
		stream_dropped(command, event->object);
	else if (event->class == InheritsRelationId &&
			 event->access == OAT_POST_ALTER)
		check_inheritance(event->object, event->parent);
}
