/*
 * restoring.c
 *	  Whether a dump is being restored into a stream.
 *
 * A restore records itself in two ways.  When a dump creates a stream, the
 * stream gets a row in stream_ring._restore.  That outlasts the changes of
 * connection in pg_restore --jobs or --section, and tells capture that the
 * dump's commands are no migrations.  A session that brings data takes a lock,
 * which holds handlers back.  It stands for the stream's owner, so that one
 * serves any number of streams.  All of pg_restore's jobs stay connected until
 * the last has finished.
 *
 * A pooler may keep a session for good, so the dump ends both itself.  The
 * extension has an empty materialized view, _end_of_dump, which it lists among
 * its configuration tables.  pg_dump therefore writes a REFRESH for it, in the
 * last pass, after all data, indexes, triggers and rights.
 *
 * Dumps of data alone, filtered ones and those of releases before 1.2.0 lack
 * that command.  Their restores end with their sessions.  Any restore ends once
 * something is published to the stream, which then takes no more of a dump.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_class.h"
#include "catalog/restoring.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "stream/state_copy.h"
#include "tcop/utility.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#define TABLE_NAME "_restore"
#define INDEX_NAME "_restore_index"
#define Anum_restore_stream 1

/*
 * The lock is an advisory one, so that it outlasts an error and goes with a
 * pooler's DISCARD ALL.  The SQL functions cannot name this field.  The two
 * modes conflict with each other, and neither does with itself.
 */
#define RESTORE_LOCK_FIELD 0x5354
#define RESTORER_MODE RowExclusiveLock
#define ONLOOKER_MODE ShareLock

/* Where a stream's events and numbers have come from. */
typedef enum Contents
{
	CONTENTS_NONE,
	CONTENTS_RESTORED,
	CONTENTS_PUBLISHED /* some of them */
} Contents;

/* The roles whose locks this session has taken, in TopMemoryContext. */
static List *restored_owners;

static LOCKTAG
lock_tag(Oid owner)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, owner, 0, RESTORE_LOCK_FIELD);
	return tag;
}

/* Has some session brought data to a stream of this role, and not finished? */
static bool
has_restorer(Oid owner)
{
	LOCKTAG tag = lock_tag(owner);

	if (compat_holds_lock(&tag, RESTORER_MODE) ||
		LockAcquire(&tag, ONLOOKER_MODE, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&tag, ONLOOKER_MODE, false);
	return false;
}

/* Sees all that has been committed, whatever the isolation level. */
static bool
has_row(Oid relid)
{
	Oid table = extension_relation(TABLE_NAME);

	return OidIsValid(table) &&
		   catalog_rows(table, extension_relation(INDEX_NAME),
						Anum_restore_stream, relid, NULL) != NIL;
}

/* Locks the stream.  One that is gone takes no dump either. */
static Contents
contents_of(Oid relid)
{
	Stream stream;
	StateCopy copy;

	stream_keep_lock(relid, AccessShareLock);
	if (!relid_is_stream(relid))
		return CONTENTS_PUBLISHED;
	stream_open_locked(&stream, relid);
	copy_take(&copy, &stream, NULL);
	stream_close(&stream);
	if (copy.state.cold.restoring)
		return CONTENTS_RESTORED;
	return state_is_new(&copy.state) ? CONTENTS_NONE : CONTENTS_PUBLISHED;
}

/*
 * While a restore is running, other tables may lack their rows, indexes,
 * triggers and rights.  Locks the stream.
 */
RestoreState
restoring_state(Oid relid)
{
	Contents contents = contents_of(relid);

	if (contents == CONTENTS_PUBLISHED)
		return RESTORE_OVER;
	return contents == CONTENTS_RESTORED && has_restorer(relid_owner(relid))
			   ? RESTORE_RUNNING
			   : RESTORE_NONE;
}

/* Every dump begins by emptying it, so a session that has one runs no dump. */
static bool
has_search_path(void)
{
	return namespace_search_path[0] != '\0';
}

/*
 * Is the running command part of the stream's restore?  Between two sections,
 * and after a dump that marks no end, other commands meet the same row.
 */
bool
restoring_by_this_command(Oid relid)
{
	RestoreState state =
		has_search_path() ? RESTORE_OVER : restoring_state(relid);

	return state == RESTORE_RUNNING ||
		   (state == RESTORE_NONE && has_row(relid));
}

/*
 * Might an event that was published now keep a dump's data out?  A restore of
 * data alone loads other tables before it first touches the stream, so nothing
 * can have been recorded yet.  Any stream that has had no event may be next.
 */
bool
restoring_awaits_data(Oid relid)
{
	return restoring_by_this_command(relid) ||
		   (!has_search_path() && contents_of(relid) == CONTENTS_NONE);
}

/*
 * For a background process: is a session restoring the stream, even if it has
 * yet to bring the events?  until_end_of_dump also waits for later sections.
 */
bool
restoring_may_go_on(Oid relid, bool until_end_of_dump)
{
	return contents_of(relid) != CONTENTS_PUBLISHED &&
		   (has_restorer(relid_owner(relid)) ||
			(until_end_of_dump && has_row(relid)));
}

/* A dump's CREATE TABLE has made the stream. */
void
restoring_note_created(Oid relid)
{
	Relation rel = table_open(extension_relation(TABLE_NAME), RowExclusiveLock);
	Datum value = ObjectIdGetDatum(relid);
	bool null = false;

	CatalogTupleInsert(rel,
					   heap_form_tuple(RelationGetDescr(rel), &value, &null));
	table_close(rel, NoLock);
}

/*
 * This session is about to give a stream events or saved state.  Anyone can
 * insert a row of the latter, and it may name a stream that the dump left out.
 */
void
restoring_note_data(Oid relid)
{
	Oid owner = relid_owner(relid);
	LOCKTAG tag = lock_tag(owner);
	MemoryContext old;

	if (compat_holds_lock(&tag, RESTORER_MODE) || !relid_is_stream(relid) ||
		!stream_permits(relid, STREAM_ALTER, GetUserId()) ||
		contents_of(relid) == CONTENTS_PUBLISHED)
		return;
	old = MemoryContextSwitchTo(TopMemoryContext);
	restored_owners = list_append_unique_oid(restored_owners, owner);
	MemoryContextSwitchTo(old);
	LockAcquire(&tag, RESTORER_MODE, true, false);
}

/*
 * Delete the stream's row, if it has one.  One that another transaction is
 * deleting is left to it, so that no role waits for another here.
 */
void
restoring_forget(Oid relid)
{
	ScanKeyData key;
	Relation rel;
	SysScanDesc scan;
	HeapTuple tuple;
	TM_FailureData failure;

	if (!has_row(relid))
		return;
	ScanKeyInit(&key, Anum_restore_stream, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	rel = table_open(extension_relation(TABLE_NAME), RowExclusiveLock);
	scan = systable_beginscan(rel, extension_relation(INDEX_NAME), true, NULL,
							  1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		compat_try_delete(rel, &tuple->t_self, false, &failure);
	systable_endscan(scan);
	table_close(rel, NoLock);
}

/*
 * The server is not to run this command: only the extension's owner may, and in
 * pg_upgrade nobody can.
 */
bool
restoring_is_end_of_dump(const Node *statement)
{
	const RangeVar *view;

	if (!IsA(statement, RefreshMatViewStmt))
		return false;
	view = ((const RefreshMatViewStmt *) statement)->relation;
	return view->schemaname != NULL &&
		   strcmp(view->schemaname, EXTENSION_SCHEMA) == 0 &&
		   strcmp(view->relname, "_end_of_dump") == 0 &&
		   OidIsValid(extension_relation(view->relname));
}

/*
 * The command names no stream, so it covers all of the current user's.  Another
 * session that is restoring some of them still has its lock.
 */
void
restoring_end_of_dump(void)
{
	ListCell *cell;

	PreventCommandIfReadOnly("REFRESH MATERIALIZED VIEW");
	foreach(cell, catalog_all_rows(extension_relation(TABLE_NAME)))
	{
		Oid relid = *(Oid *) lfirst(cell);

		if (stream_permits(relid, STREAM_ALTER, GetUserId()))
			restoring_forget(relid);
	}
	restoring_view_refreshed();
}

/*
 * Called after every REFRESH MATERIALIZED VIEW.  A dump has them only in its
 * last pass, where users' views may follow ours.  So the session's restore is
 * over once no view is empty that it could refresh, as any of its roles.
 */
void
restoring_view_refreshed(void)
{
	ListCell *cell;

	if (restored_owners == NIL)
		return;
	CommandCounterIncrement();
	foreach(cell, catalog_all_rows(RelationRelationId))
	{
		Form_pg_class class = lfirst(cell);

		if (!class->relispopulated &&
			has_privs_of_role(GetAuthenticatedUserId(), class->relowner))
			return;
	}
	foreach(cell, restored_owners)
	{
		LOCKTAG tag = lock_tag(lfirst_oid(cell));

		if (compat_holds_lock(&tag, RESTORER_MODE))
			LockRelease(&tag, RESTORER_MODE, true);
	}
	list_free(restored_owners);
	restored_owners = NIL;
}
