/*
 * replication.c
 *	  Streams under logical replication, which cannot carry them.
 *
 * The server puts every stream into a publication FOR ALL TABLES, and decodes
 * none of its events.  If the first copy of such a table failed, it would be
 * tried for ever and keep its replication slot.  So the copy is empty and
 * succeeds, and the subscriber's stream gets a gap in place of all that it is
 * not being sent.  Both sides also raise an alert; see replication_alerts.
 *
 * Such a publication has the extension's own tables too.  Their rows name
 * streams by OID, and mean nothing on another server.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_subscription.h"
#include "catalog/pg_subscription_rel.h"
#include "commands/extension.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "parser/parser.h"
#include "replication/logicalworker.h"
#include "replication/walsender.h"
#include "scan/tableam.h"
#include "storage/lmgr.h"
#include "stream/restore.h"
#include "transfer/replication.h"
#include "util/catalog_rows.h"
#include "util/extension.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

PG_FUNCTION_INFO_V1(sr_skip_row);
PG_FUNCTION_INFO_V1(sr_note_subscribed);

/* Is this a subscriber asking for the first copy of a stream? */
static bool
is_first_copy(const Node *statement)
{
	const CopyStmt *copy = (const CopyStmt *) statement;

	return am_walsender && IsA(statement, CopyStmt) && !copy->is_from &&
		   copy->relation != NULL &&
		   relid_is_stream(RangeVarGetRelid(copy->relation, NoLock, true));
}

/* The same COPY, of no rows.  The subscriber logs the warning. */
static PlannedStmt *
copy_of_nothing(PlannedStmt *planned)
{
	PlannedStmt *result = copyObject(planned);
	CopyStmt *copy = castNode(CopyStmt, result->utilityStmt);

	ereport(WARNING, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					  errmsg("logical replication leaves stream \"%s\" behind",
							 copy->relation->relname),
					  errhint("Move it with stream_ring.start_following.")));
	copy->relation = NULL;
	copy->attlist = NIL;
	copy->query = linitial_node(RawStmt, raw_parser("SELECT WHERE false",
													RAW_PARSE_DEFAULT))
					  ->stmt;
	return result;
}

/* The streams that this database's subscriptions list. */
static List *
subscribed_streams(void)
{
	List *streams = NIL;
	ListCell *cell;

	foreach(cell, catalog_all_rows(SubscriptionRelRelationId))
	{
		Oid relid = ((Form_pg_subscription_rel) lfirst(cell))->srrelid;

		if (relid_is_stream(relid))
			streams = lappend_oid(streams, relid);
	}
	return streams;
}

/*
 * Tell a stream's readers that it lacks the publisher's events, unless it is
 * going to copy them.  Since PostgreSQL 16 any role may be allowed to
 * subscribe, but can write only to the tables of roles that it belongs to.
 */
static void
note_subscribed(Oid relid)
{
	Relation rel = table_open(relid, AccessShareLock);
	Stream stream;

	if (is_member_of_role(GetUserId(), rel->rd_rel->relowner))
	{
		stream_attach(&stream, rel);
		if (!stream.settings.following)
			restore_note_left_behind(&stream);
	}
	table_close(rel, NoLock);
}

/*
 * Take the extension's tables off a subscription's list, so that its workers
 * pass over their changes.  Otherwise each update would miss its row, and be
 * logged as a conflict, payloads and all.  A table that is being copied is left
 * to its worker, which has a replication slot to drop.
 */
static void
unsubscribe_own_tables(const char *name)
{
	Oid subscription = get_subscription_oid(name, false);
	Oid extension = get_extension_oid(EXTENSION_NAME, true);
	ListCell *cell;

	foreach(cell, catalog_all_rows(SubscriptionRelRelationId))
	{
		Form_pg_subscription_rel row = lfirst(cell);

		if (row->srsubid == subscription && OidIsValid(extension) &&
			(row->srsubstate == SUBREL_STATE_INIT ||
			 row->srsubstate == SUBREL_STATE_READY) &&
			getExtensionOfObject(RelationRelationId, row->srrelid) == extension)
			RemoveSubscriptionRel(subscription, row->srrelid);
	}
}

/* The subscription that a command creates or alters, or NULL. */
static const char *
subscription_named(const Node *statement)
{
	if (IsA(statement, CreateSubscriptionStmt))
		return ((const CreateSubscriptionStmt *) statement)->subname;
	if (IsA(statement, AlterSubscriptionStmt))
		return ((const AlterSubscriptionStmt *) statement)->subname;
	return NULL;
}

/* Returns what the server is to run. */
PlannedStmt *
replication_before(ReplicationCommand *command, PlannedStmt *planned)
{
	command->subscription = subscription_named(planned->utilityStmt);
	if (command->subscription != NULL)
		command->streams = subscribed_streams();
	return is_first_copy(planned->utilityStmt) ? copy_of_nothing(planned)
											   : planned;
}

void
replication_after(const ReplicationCommand *command)
{
	ListCell *cell;

	if (command->subscription == NULL)
		return;
	CommandCounterIncrement();
	unsubscribe_own_tables(command->subscription);
	foreach(cell, list_difference_oid(subscribed_streams(), command->streams))
		note_subscribed(lfirst_oid(cell));
}

/* Declared by the update script, for subscriptions made under release 1.0.0. */
Datum
sr_note_subscribed(PG_FUNCTION_ARGS)
{
	if (relid_is_stream(PG_GETARG_OID(0)))
		note_subscribed(PG_GETARG_OID(0));
	PG_RETURN_VOID();
}

/*
 * The row trigger on the extension's tables, for a subscription that lists them
 * all the same, having been made without the library loaded.  A session that
 * has merely set session_replication_role, as many restores do, writes them as
 * usual.
 */
Datum
sr_skip_row(PG_FUNCTION_ARGS)
{
	TriggerData *trigger = (TriggerData *) fcinfo->context;

	if (!CALLED_AS_TRIGGER(fcinfo) || IsLogicalWorker())
		return PointerGetDatum(NULL);
	return PointerGetDatum(TRIGGER_FIRED_BY_UPDATE(trigger->tg_event)
							   ? trigger->tg_newtuple
							   : trigger->tg_trigtuple);
}
