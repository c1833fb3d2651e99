/*
 * unloaded.c
 *	  Keeping streams whole on a server that does not preload the library.
 *
 * There a backend loads the library when it first opens a stream, which is in
 * the middle of a command that the utility hook has then missed.  So changes
 * are refused as the server reports them, and because it does not report all,
 * each stream that a transaction has touched is looked over before the commit.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "access/reloptions.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/open.h"
#include "catalog/shape.h"
#include "ddl/unloaded.h"
#include "storage/lmgr.h"
#include "util/catalog_rows.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/* Relations whose definition has changed, by this transaction or another. */
static List *changed;

static void
note_change(Datum arg, Oid relid)
{
	MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);

	if (OidIsValid(relid) && OidIsValid(GetTopTransactionIdIfAny()))
		changed = lappend_oid(changed, relid);
	MemoryContextSwitchTo(old);
}

/* Every command that can spoil a stream takes at least this lock on it. */
static void
check_if_locked(Oid relid)
{
	Relation rel;

	if (!CheckRelationOidLockedByMe(relid, ShareRowExclusiveLock, true) ||
		!relid_is_stream(relid))
		return;
	rel = relation_open(relid, NoLock);
	if (!shape_is_intact(rel))
		registry_require();
	relation_close(rel, NoLock);
}

void
unloaded_pre_commit(void)
{
	/* The last command's changes are announced only now. */
	CommandCounterIncrement();
	for (int i = 0; i < list_length(changed); i++)
		check_if_locked(list_nth_oid(changed, i));
}

void
unloaded_end_transaction(void)
{
	list_free(changed);
	changed = NIL;
}

/* A relation's name and options, as a snapshot sees them. */
static List *
name_and_options(Oid relid, Snapshot snapshot)
{
	HeapTuple tuple = catalog_tuple(RelationRelationId, relid, snapshot);
	Datum options;
	bool null;

	if (tuple == NULL)
		return NIL;
	options = SysCacheGetAttr(RELOID, tuple, Anum_pg_class_reloptions, &null);
	return lcons(
		makeString(NameStr(((Form_pg_class) GETSTRUCT(tuple))->relname)),
		null ? NIL : untransformRelOptions(options));
}

/*
 * A new name or new options leave the shape intact.  The change being reported
 * is not yet in the catalog's snapshot, so both versions are at hand.
 */
void
unloaded_object(const ObjectEvent *event)
{
	if (event->access == OAT_POST_ALTER && event->class == RelationRelationId &&
		relid_is_stream(event->object) &&
		!equal(name_and_options(event->object, NULL),
			   name_and_options(event->object, SnapshotSelf)))
		registry_require();
}

void
unloaded_init(void)
{
	CacheRegisterRelcacheCallback(note_change, (Datum) 0);
}
