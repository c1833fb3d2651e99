/*
 * create.c
 *	  CREATE TRIGGER for capture: the checks, and the dependency on the stream.
 *
 * Writers need no rights on the stream, so this is where rights are checked:
 * the trigger's creator must be able to read every row of the table and to
 * publish to the stream.  A trigger that passes gets a dependency on the
 * stream.  That keeps the stream from being dropped unawares, and a trigger
 * without one refuses to fire.  CREATE OR REPLACE TRIGGER clears a trigger's
 * dependencies and comes here again.
 */
#include "postgres.h"

#include "access/relation.h"
#include "capture/capture.h"
#include "capture/catalog.h"
#include "capture/options.h"
#include "capture/restore_order.h"
#include "capture/shard.h"
#include "catalog/namespace.h"
#include "catalog/pg_trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"

/* Requires SELECT on the whole table, since it may gain columns later. */
void
capture_check_readable(Oid relid)
{
	if (pg_class_aclcheck(relid, GetUserId(), ACL_SELECT) != ACLCHECK_OK)
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied to capture table \"%s\"",
					get_rel_name(relid)),
			 errdetail(
				 "Capture publishes the table's rows, so it takes SELECT on the whole table."),
			 errhint(
				 "Ask the table's owner to grant SELECT, or to create the trigger.")));

	if (check_enable_rls(relid, InvalidOid, true) == RLS_ENABLED &&
		!compat_owns_relation(relid, GetUserId()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied to capture table \"%s\"",
					get_rel_name(relid)),
			 errdetail(
				 "Capture publishes every row, including those that row-level security hides."),
			 errhint("Ask the table's owner to create the trigger.")));
}

/* Only warns, since the author of a hand-written trigger may intend this. */
static void
warn_of_excluded_key(Relation rel, const CaptureDefinition *definition)
{
	ListCell *cell;

	if (definition->options.given[OPTION_KEY])
		return;
	foreach(cell, definition->key)
	{
		if (list_member_int(definition->excluded, lfirst_int(cell)))
			ereport(
				WARNING,
				(errmsg(
					 "excluded column \"%s\" is still published in each event's key",
					 get_attname(RelationGetRelid(rel), lfirst_int(cell),
								 false)),
				 errhint(
					 "Choose another key with the option 'key=a,b', or none with 'key='.")));
	}
}

/* The server will act as that role.  A superuser's restore may lack it. */
static void
check_backfill_role(const char *name)
{
	Oid role;

	if (name == NULL || superuser())
		return;
	role = get_role_oid(name, true);
	if (!OidIsValid(role) || !compat_can_set_role(GetUserId(), role))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg(
				 "must be able to SET ROLE \"%s\" to have backfills run as that role",
				 name),
			 errhint(
				 "Call stream_ring.capture_table with auto_backfill, which names your own role.")));
}

/* Checks a trigger that a user has asked for, and that user's rights. */
static void
admit_trigger(Oid relid, const Trigger *trigger)
{
	Relation rel = relation_open(relid, NoLock);
	CaptureDefinition definition;
	Oid stream_relid;

	capture_check_readable(relid);
	capture_definition_read(&definition, rel, trigger);
	check_backfill_role(definition.options.backfill_role);
	stream_relid =
		stream_lookup(definition.options.stream, STREAM_PUBLISH, false);
	capture_trigger_depend_on(trigger->tgoid, stream_relid);

	/* pg_upgrade has not brought the stream's file yet. */
	if (!IsBinaryUpgrade)
	{
		Stream stream;

		stream_open_locked(&stream, stream_relid);
		capture_check_payload_type(&stream);
		stream_close(&stream);
	}

	warn_of_excluded_key(rel, &definition);

	/* This refuses a name that events could not give. */
	shard_table_name(&definition.options, RelationGetRelationName(rel));
	relation_close(rel, NoLock);
}

/*
 * A partition's copy of a trigger is allowed if its parent was.  So whoever
 * adds a partition needs no rights on the stream, and takes no lock on it.
 * Dropping the stream locks the parent trigger, so a lock on that is enough.
 */
static void
admit_clone(Oid parent_oid, const Trigger *trigger)
{
	Oid stream_relid =
		trigger->tgnargs > 0
			? get_relname_relid(trigger->tgargs[0],
								get_namespace_oid(STREAM_SCHEMA, true))
			: InvalidOid;

	LockDatabaseObject(TriggerRelationId, parent_oid, 0, AccessShareLock);
	if (OidIsValid(stream_relid) &&
		capture_trigger_depends_on(parent_oid, stream_relid))
		capture_trigger_depend_on(trigger->tgoid, stream_relid);
}

/*
 * A trigger that only stands for others publishes nothing, and each of those is
 * checked.  A new node has it before it has the stream.
 */
static void
admit_distributed(const CaptureTrigger *created)
{
	CaptureOptions options = capture_options_read(&created->trigger);

	if (options.managed)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "capture trigger \"%s\" has options that only capture_table may give",
				 created->trigger.tgname),
			 errhint("Call stream_ring.capture_table.")));
	if (!OidIsValid(created->parent))
		stream_lookup(options.stream, STREAM_PUBLISH, true);
}

/* Called for each trigger that is created or replaced, whatever it calls. */
void
capture_trigger_created(Oid trigger_oid)
{
	CaptureTrigger *created = capture_trigger_fetch(trigger_oid, SnapshotSelf);

	/* An internal one fires under the authority of its table's row trigger. */
	if (created == NULL || created->trigger.tgisinternal)
		return;
	if (capture_trigger_is_distributed(&created->trigger))
		admit_distributed(created);
	else if (OidIsValid(created->parent))
	{
		admit_clone(created->parent, &created->trigger);
		restore_order_add(created);
	}
	else
		admit_trigger(created->relid, &created->trigger);
}
