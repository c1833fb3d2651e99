/*
 * shape.c
 *	  What a stream's relation looks like in the catalog.
 *
 * The access method fills rows by position, and read and publish go round the
 * executor.  So a column of another type would crash the server, and a
 * constraint, trigger, rule or row policy would be bypassed.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "catalog/shape.h"
#include "commands/event_trigger.h"
#include "commands/tablecmds.h"
#include "nodes/makefuncs.h"
#include "stream/settings.h"
#include "utils/rel.h"

/* The streams of release 1.0.0, and its dumps, end with the payload. */
#define FIRST_RELEASE_COLUMNS Anum_stream_payload

static const struct
{
	const char *name;
	Oid type;
} columns[] = {{"seq", INT8OID},		{"published_at", TIMESTAMPTZOID},
			   {"key", TEXTOID},		{"payload", JSONOID},
			   {"headers", JSONBOID},	{"txn", INT8OID},
			   {"last_in_txn", BOOLOID}};

/* Is this the column that belongs at its position? */
static bool
is_stream_column(Form_pg_attribute column)
{
	bool other_payload =
		column->attnum == Anum_stream_payload &&
		(column->atttypid == TEXTOID || column->atttypid == BYTEAOID);

	return strcmp(NameStr(column->attname), columns[column->attnum - 1].name) ==
			   0 &&
		   (column->atttypid == columns[column->attnum - 1].type ||
			other_payload);
}

/* Has the relation a stream's columns and place, and nothing besides? */
bool
shape_is_intact(Relation rel)
{
	TupleDesc desc = RelationGetDescr(rel);

	if ((desc->natts != Natts_stream && desc->natts != FIRST_RELEASE_COLUMNS) ||
		rel->rd_rel->relkind != RELKIND_RELATION || !RelationIsPermanent(rel) ||
		RelationGetNamespace(rel) != get_namespace_oid(STREAM_SCHEMA, true))
		return false;
	for (int i = 0; i < desc->natts; i++)
		if (!is_stream_column(TupleDescAttr(desc, i)))
			return false;
	return desc->constr == NULL && rel->trigdesc == NULL &&
		   rel->rd_rules == NULL && !rel->rd_rel->relrowsecurity &&
		   !rel->rd_rel->relispartition;
}

/* Release 1.0.0 let any change through while its library was not preloaded. */
void
shape_require(Relation rel)
{
	if (!shape_is_intact(rel))
		ereport(
			ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("the relation of stream \"%s\" has been altered",
					RelationGetRelationName(rel)),
			 errdetail(
				 "It has other columns than a stream, or a constraint, default, trigger, rule or row-level security."),
			 errhint("Drop the stream and create it again.")));
}

/* Give a stream with the columns of release 1.0.0 the later ones. */
void
shape_add_missing_columns(Oid relid)
{
	Relation rel = relation_open(relid, AccessExclusiveLock);
	int present = shape_is_intact(rel) ? RelationGetNumberOfAttributes(rel)
									   : Natts_stream;
	List *commands = NIL;

	relation_close(rel, NoLock);
	for (int i = present; i < Natts_stream; i++)
	{
		AlterTableCmd *command = makeNode(AlterTableCmd);

		command->subtype = AT_AddColumn;
		command->def = (Node *) makeColumnDef(columns[i].name, columns[i].type,
											  -1, InvalidOid);
		commands = lappend(commands, command);
	}
	if (commands == NIL)
		return;

	/* This is part of the caller's command, and no ALTER TABLE of its own. */
	EventTriggerInhibitCommandCollection();
	AlterTableInternal(relid, commands, false);
	EventTriggerUndoInhibitCommandCollection();
	CommandCounterIncrement();
}
