/*
 * restoring.c
 *	  Whether a dump is being restored into a stream.
 *
 * A stream has a row in stream_ring._restore from the transaction that creates
 * it from a dump, or brings its data, until its restore ends.  Only the
 * stream's owner can add or remove one, so a restore affects no other stream.
 *
 * The end is a command of the dump's.  The extension has an empty materialized
 * view, _end_of_dump, which it lists among its configuration tables.  pg_dump
 * therefore writes a REFRESH for it, and pg_restore runs those in its last
 * pass, when all its jobs have finished with data, indexes, triggers and
 * rights.  Only the users' own materialized views may come later.  A restore
 * that is cut off before then never ends, unless finish_restore says so.
 *
 * A dump of data alone has no such command, nor has one made before release
 * 1.2.0, so nothing tells a whole one from a part.  There the row counts while
 * a session that brought the data keeps its lock, which pg_restore's jobs all
 * do until the last has finished.  A pooler may keep a session for good, so the
 * row also stops counting once something is published to the stream.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/restoring.h"
#include "catalog/visit.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "stream/state_copy.h"
#include "tcop/utility.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

/* How far a restore has got.  Of a stream's rows, the highest counts. */
typedef enum Stage
{
	STAGE_NONE,
	STAGE_CREATED, /* the dump has brought no data so far */
	STAGE_LOADED,  /* it has, and its end is to come */
	STAGE_VIEWS,   /* its end has come, and materialized views may follow */
	STAGE_UNMARKED /* it has brought data, and marks no end */
} Stage;

/* A row of _restore. */
typedef struct RestoreRow
{
	Oid stream;
	int32 stage;
} RestoreRow;

#define Anum_restore_stream 1

/*
 * These are advisory locks, so that they outlast an error and go with a
 * pooler's DISCARD ALL.  The SQL functions cannot name this field.
 */
#define RESTORE_LOCK_FIELD 0x5354

typedef enum RestoreLock
{
	LOCK_RESTORER, /* held by the sessions of STAGE_VIEWS and STAGE_UNMARKED */
	LOCK_ROWS	   /* held by a transaction that deletes the stream's rows */
} RestoreLock;

/* Where a stream's events and numbers have come from. */
typedef enum Contents
{
	CONTENTS_NONE,
	CONTENTS_RESTORED,
	CONTENTS_PUBLISHED /* some of them, so it takes no more of a dump */
} Contents;

PG_FUNCTION_INFO_V1(sr_has_unfinished_restore);

static LOCKTAG
lock_tag(Oid relid, RestoreLock what)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, relid, what, RESTORE_LOCK_FIELD);
	return tag;
}

/* The two modes conflict with each other, and neither does with itself. */
static void
become_restorer(Oid relid)
{
	LOCKTAG tag = lock_tag(relid, LOCK_RESTORER);

	LockAcquire(&tag, RowExclusiveLock, true, false);
}

static bool
has_restorer(Oid relid)
{
	LOCKTAG tag = lock_tag(relid, LOCK_RESTORER);

	if (compat_holds_lock(&tag, RowExclusiveLock) ||
		LockAcquire(&tag, ShareLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return true;
	LockRelease(&tag, ShareLock, false);
	return false;
}

/* Sees all that has been committed, whatever the isolation level. */
static Stage
stage_of(Oid relid)
{
	Oid table = extension_relation("_restore");
	Stage stage = STAGE_NONE;
	ListCell *cell;

	if (!OidIsValid(table))
		return STAGE_NONE;
	foreach(cell, catalog_rows(table, extension_relation("_restore_index"),
							   Anum_restore_stream, relid, NULL))
		stage = Max(stage, (Stage) ((RestoreRow *) lfirst(cell))->stage);
	return stage;
}

/* The jobs of a parallel restore may each add a row, and so need not wait. */
static void
raise_stage(Oid relid, Stage stage)
{
	Oid table = extension_relation("_restore");
	Datum values[] = {ObjectIdGetDatum(relid), Int32GetDatum(stage)};
	bool nulls[lengthof(values)] = {0};
	Relation rel;

	if (stage >= STAGE_VIEWS)
		become_restorer(relid);
	if (!OidIsValid(table) || stage_of(relid) >= stage)
		return;
	rel = table_open(table, RowExclusiveLock);
	CatalogTupleInsert(rel,
					   heap_form_tuple(RelationGetDescr(rel), values, nulls));
	table_close(rel, NoLock);
	CommandCounterIncrement();
}

/* A Visitor, whose argument is a Contents. */
static void
read_contents(Stream *stream, void *arg)
{
	Contents *contents = arg;
	StateCopy copy;

	copy_take(&copy, stream, NULL);
	if (copy.state.cold.restoring)
		*contents = CONTENTS_RESTORED;
	else if (state_is_new(&copy.state))
		*contents = CONTENTS_NONE;
	else
		*contents = CONTENTS_PUBLISHED;
}

/* Locks the stream.  One that is gone takes no dump either. */
static Contents
contents_of(Oid relid)
{
	Contents contents = CONTENTS_PUBLISHED;
	Stream stream;

	stream_keep_lock(relid, AccessShareLock);
	if (relid_is_stream(relid))
	{
		stream_open_locked(&stream, relid);
		read_contents(&stream, &contents);
		stream_close(&stream);
	}
	return contents;
}

/* A stream takes a dump's data only until something is published to it. */
bool
restoring_is_possible(Oid relid)
{
	return contents_of(relid) != CONTENTS_PUBLISHED;
}

/*
 * While a restore is running, other tables may lack their rows, indexes,
 * triggers and rights.  One that has stopped is complete as far as anyone can
 * tell, but another run of pg_restore may bring a further section.
 */
RestoreState
restoring_state(Oid relid)
{
	Stage stage = stage_of(relid);

	if (stage == STAGE_LOADED)
		return RESTORE_RUNNING;
	if (stage == STAGE_NONE || !restoring_is_possible(relid))
		return RESTORE_NONE;
	if (stage == STAGE_CREATED || has_restorer(relid))
		return RESTORE_RUNNING;
	return RESTORE_STOPPED;
}

/*
 * Might an event that was published now keep a dump's data out?  A job gives
 * the stream its numbering before it commits its row.  A restore of data alone
 * loads other tables before it first touches the stream, so there is nothing to
 * store yet: the only sign of it is the empty search_path of every dump.
 */
bool
restoring_awaits_data(Oid relid)
{
	Contents contents = contents_of(relid);

	if (contents == CONTENTS_PUBLISHED)
		return false;
	return has_restorer(relid) || restoring_state(relid) == RESTORE_RUNNING ||
		   (contents == CONTENTS_NONE && namespace_search_path[0] == '\0');
}

/*
 * For the alert: has a running restore brought data?  This must not wait for
 * the stream.
 */
Datum
sr_has_unfinished_restore(PG_FUNCTION_ARGS)
{
	Oid relid = PG_GETARG_OID(0);
	Stage stage = stage_of(relid);
	Contents contents = CONTENTS_PUBLISHED;

	if (stage <= STAGE_CREATED ||
		!stream_permits(relid, STREAM_OBSERVE, GetUserId()))
		PG_RETURN_BOOL(false);
	if (stage > STAGE_LOADED && has_restorer(relid))
		visit_stream(relid, false, read_contents, &contents);
	PG_RETURN_BOOL(stage == STAGE_LOADED || contents != CONTENTS_PUBLISHED);
}

/* CREATE TABLE has made the stream. */
void
restoring_note_created(Oid relid)
{
	raise_stage(relid, STAGE_CREATED);
}

/*
 * The stream's owner is giving it a dump's events, and has locked it.  If no
 * schema is waiting for its end, the dump is of data alone.
 */
void
restoring_note_events(Oid relid)
{
	Stage stage = stage_of(relid);

	if (stage == STAGE_CREATED || stage == STAGE_LOADED)
		raise_stage(relid, STAGE_LOADED);
	else
		raise_stage(relid, STAGE_UNMARKED);
}

/*
 * Anyone can insert a row of saved state, and it may name a stream that the
 * dump left out.  marks_end says whether its release marks the end of a dump.
 */
void
restoring_note_saved_state(Oid relid, bool marks_end)
{
	if (!relid_is_stream(relid) ||
		!stream_permits(relid, STREAM_ALTER, GetUserId()) ||
		!restoring_is_possible(relid))
		return;
	if (marks_end)
		restoring_note_events(relid);
	else
		raise_stage(relid, STAGE_UNMARKED);
}

/*
 * Delete the stream's rows.  False if it is not to wait, and another
 * transaction is deleting them.
 */
static bool
delete_rows(Oid relid, bool wait)
{
	LOCKTAG tag = lock_tag(relid, LOCK_ROWS);
	ScanKeyData key;
	Relation rel;
	SysScanDesc scan;
	HeapTuple tuple;

	if (LockAcquire(&tag, ExclusiveLock, false, !wait) == LOCKACQUIRE_NOT_AVAIL)
		return false;
	ScanKeyInit(&key, Anum_restore_stream, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	rel = table_open(extension_relation("_restore"), RowExclusiveLock);
	scan = systable_beginscan(rel, extension_relation("_restore_index"), true,
							  NULL, 1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
		CatalogTupleDelete(rel, &tuple->t_self);
	systable_endscan(scan);
	table_close(rel, NoLock);
	CommandCounterIncrement();
	return true;
}

/* End the stream's restore, if there is one.  The caller has checked rights. */
void
restoring_finish(Oid relid)
{
	if (stage_of(relid) != STAGE_NONE)
		delete_rows(relid, true);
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
		   strcmp(view->relname, "_end_of_dump") == 0;
}

/* The current user's streams whose restores are at that stage. */
static List *
own_streams_at(Stage stage)
{
	Oid table = extension_relation("_restore");
	List *streams = NIL;
	ListCell *cell;

	if (!OidIsValid(table))
		return NIL;
	foreach(cell, catalog_all_rows(table))
	{
		RestoreRow *row = lfirst(cell);

		if (row->stage == stage && stage_of(row->stream) == stage &&
			stream_permits(row->stream, STREAM_ALTER, GetUserId()))
			streams = lappend_oid(streams, row->stream);
	}
	return streams;
}

/* Has the current user a materialized view that was never refreshed? */
static bool
owns_empty_view(void)
{
	ListCell *cell;

	foreach(cell, catalog_all_rows(RelationRelationId))
	{
		Form_pg_class class = lfirst(cell);

		if (!class->relispopulated &&
			has_privs_of_role(GetUserId(), class->relowner))
			return true;
	}
	return false;
}

/*
 * End the current user's restores.  A view that is still empty may be next in
 * the dump, or may have been dumped empty, so from here on they are like those
 * that mark no end.  A superuser's command covers other roles' streams too, and
 * so waits for no lock that those roles could hold.
 */
void
restoring_end_of_dump(void)
{
	bool views_may_follow = owns_empty_view();
	ListCell *cell;

	PreventCommandIfReadOnly("REFRESH MATERIALIZED VIEW");
	foreach(cell, own_streams_at(STAGE_CREATED))
		delete_rows(lfirst_oid(cell), false);
	foreach(cell, own_streams_at(STAGE_LOADED))
		if (delete_rows(lfirst_oid(cell), false) && views_may_follow)
			raise_stage(lfirst_oid(cell), STAGE_VIEWS);
}

/* Called after every other REFRESH MATERIALIZED VIEW. */
void
restoring_view_refreshed(void)
{
	List *streams = own_streams_at(STAGE_VIEWS);
	ListCell *cell;

	CommandCounterIncrement();
	if (streams == NIL || owns_empty_view())
		return;
	foreach(cell, streams)
		delete_rows(lfirst_oid(cell), false);
}
