/*
 * open.c
 *	  Opening a stream: its relation, settings and shared state together.
 *
 * Rights are checked on every call, so a REVOKE needs no invalidation.  The
 * parsed settings and the slot are cached with the relation.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/audit.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_class.h"
#include "catalog/shape.h"
#include "commands/defrem.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/sinval.h"
#include "stream/recovery.h"
#include "stream/reservation.h"
#include "tcop/utility.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/syscache.h"

#define KEPT_HEAP_BYTES (4 * 1024 * 1024)

typedef struct StreamCache
{
	StreamSettings settings;
	struct StreamShared *shared;
	bool intact;

	/* What auditing extensions have been told of the latest statement. */
	TimestampTz audited_at;
	Oid audited_role;
	AclMode audited_rights;
} StreamCache;

static const LOCKMODE access_locks[] = {
	[STREAM_READ] = AccessShareLock,
	[STREAM_PUBLISH] = RowExclusiveLock,
	[STREAM_CAPTURE] = RowExclusiveLock,
	[STREAM_OBSERVE] = AccessShareLock,
	[STREAM_TRIM] = ShareUpdateExclusiveLock,
	[STREAM_ALTER] = ShareUpdateExclusiveLock,
	[STREAM_EXCLUSIVE] = AccessExclusiveLock};

static const AclMode audited_as[STREAM_EXCLUSIVE + 1] = {
	[STREAM_READ] = ACL_SELECT,
	[STREAM_PUBLISH] = ACL_INSERT,
	[STREAM_TRIM] = ACL_DELETE,
	[STREAM_EXCLUSIVE] = ACL_DELETE};

/* Set when the library loads, by the layer that implements it. */
const struct TableAmRoutine *stream_table_am;

bool
relation_is_stream(Relation rel)
{
	return rel->rd_tableam == stream_table_am;
}

/* Needs no lock on the relation, which need not exist. */
bool
relid_is_stream(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	Form_pg_class form;
	Oid method;

	if (!HeapTupleIsValid(tuple))
		return false;

	/* A partitioned table may name an access method, too. */
	form = (Form_pg_class) GETSTRUCT(tuple);
	method = form->relkind == RELKIND_RELATION ? form->relam : InvalidOid;
	ReleaseSysCache(tuple);
	return method >= FirstUnpinnedObjectId &&
		   method == get_am_oid(STREAM_ACCESS_METHOD, true);
}

static bool
has_rights(Oid relid, Oid role, AclMode any_of)
{
	bool missing = false;

	return pg_class_aclcheck_ext(relid, role, any_of, &missing) == ACLCHECK_OK;
}

/* Needs no lock on the relation; InvalidOid if it is gone. */
Oid
relid_owner(Oid relid)
{
	return GetSysCacheOid1(RELOID, Anum_pg_class_relowner,
						   ObjectIdGetDatum(relid));
}

static bool
owns(Oid relid, Oid role)
{
	Oid owner = relid_owner(relid);

	return OidIsValid(owner) && has_privs_of_role(role, owner);
}

/* Needs no lock on the stream; false if it is gone. */
bool
stream_permits(Oid relid, StreamAccess access, Oid role)
{
	switch (access)
	{
		case STREAM_READ:
			return has_rights(relid, role, ACL_SELECT);
		case STREAM_PUBLISH:
			return has_rights(relid, role, ACL_INSERT);
		case STREAM_CAPTURE:
			return true;
		case STREAM_OBSERVE:
			return has_rights(relid, role, ACL_SELECT | ACL_INSERT) ||
				   owns(relid, role) ||
				   has_privs_of_role(role, ROLE_PG_MONITOR);
		case STREAM_TRIM:
		case STREAM_EXCLUSIVE:
		case STREAM_ALTER:
			break;
	}
	return owns(relid, role);
}

/* Runs before the lock is taken, so that no stranger can queue for one. */
void
stream_check_access(const char *name, Oid relid, StreamAccess access)
{
	if (stream_permits(relid, access, GetUserId()) ||
		!SearchSysCacheExists1(RELOID, ObjectIdGetDatum(relid)))
		return;
	if (access >= STREAM_TRIM)
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("must be owner of stream \"%s\"", name)));
	ereport(ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied for stream \"%s\"", name),
			 errhint("Its owner can run GRANT %s ON %s TO %s.",
					 access == STREAM_PUBLISH ? "INSERT" : "SELECT",
					 quote_qualified_identifier(STREAM_SCHEMA, name),
					 quote_identifier(GetUserNameFromId(GetUserId(), false)))));
}

static void
report_no_stream(const char *name)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_UNDEFINED_TABLE),
		 errmsg("stream \"%s\" does not exist", name),
		 errhint(
			 "Names are taken exactly, with no schema and no quotes. The view stream_ring.streams lists them.")));
}

/*
 * Make a lock last as long as the current subtransaction's work.  The caller's
 * may be a cursor's, which goes when the cursor fails, even in a later one.
 */
void
stream_keep_lock(Oid relid, LOCKMODE mode)
{
	ResourceOwner owner = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	LockRelationOid(relid, mode);
	CurrentResourceOwner = owner;
}

/* As RangeVarGetRelid, but a captured table's writer needs no USAGE. */
static Oid
lock_by_name(const char *name, StreamAccess access, bool missing_ok)
{
	Oid relid = InvalidOid;
	bool alters = access >= STREAM_TRIM;

	if (access == STREAM_PUBLISH || access == STREAM_CAPTURE)
		PreventCommandIfReadOnly("publish");
	else if (alters)
		PreventCommandIfReadOnly("a change to a stream");

	while (strlen(name) < NAMEDATALEN)
	{
		uint64 invalidations = SharedInvalidMessageCounter;

		relid = get_relname_relid(
			name, access == STREAM_CAPTURE
					  ? get_namespace_oid(STREAM_SCHEMA, true)
					  : LookupExplicitNamespace(STREAM_SCHEMA, true));
		if (OidIsValid(relid))
		{
			stream_check_access(name, relid, access);
			LockRelationOid(relid, access_locks[access]);
		}
		else
			AcceptInvalidationMessages();
		if (invalidations == SharedInvalidMessageCounter ||
			(OidIsValid(relid) &&
			 SearchSysCacheExists1(RELOID, ObjectIdGetDatum(relid))))
			break;
		if (OidIsValid(relid))
			UnlockRelationOid(relid, access_locks[access]);
	}
	if (!OidIsValid(relid) && !missing_ok)
		report_no_stream(name);
	if (OidIsValid(relid) && alters)
		stream_keep_lock(relid, access_locks[access]);
	return relid;
}

static void
report_not_stream(const char *name)
{
	ereport(ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 errmsg("\"%s\" is not a stream", name),
			 errhint("Keep other relations out of schema %s.", STREAM_SCHEMA)));
}

/* Find and lock a stream, and check the current user's rights on it. */
Oid
stream_lookup(const char *name, StreamAccess access, bool missing_ok)
{
	Oid relid = lock_by_name(name, access, missing_ok);

	if (OidIsValid(relid) && !relid_is_stream(relid))
		report_not_stream(name);
	return relid;
}

/*
 * glibc returns the top of its heap to the kernel after each large batch, and
 * faults it in again for the next, which can halve a call's speed.  It raises
 * that threshold once the process has freed a larger block.
 */
static void
keep_heap(void)
{
	static bool done;

	if (!done)
	{
		void *block = palloc_extended(KEPT_HEAP_BYTES, MCXT_ALLOC_NO_OOM);

		if (block != NULL)
			pfree(block);
	}
	done = true;
}

/* The cache goes at any invalidation, so this returns a copy. */
static StreamCache
cached(Relation rel)
{
	StreamCache cache = {0};

	if (rel->rd_amcache != NULL)
		return *(StreamCache *) rel->rd_amcache;

	keep_heap();
	cache.intact = shape_is_intact(rel);
	cache.settings = settings_of_relation(rel);
	if (registry_available())
		cache.shared = recovery_find_slot(rel);
	if (cache.shared != NULL)
	{
		rel->rd_amcache = MemoryContextAlloc(CacheMemoryContext, sizeof(cache));
		*(StreamCache *) rel->rd_amcache = cache;
	}
	return cache;
}

/* Returns whether the relation has the shape of a stream. */
static bool
describe(Stream *stream, Relation rel)
{
	StreamCache cache = cached(rel);

	stream->rel = rel;
	stream->relid = RelationGetRelid(rel);
	strlcpy(stream->name, RelationGetRelationName(rel), sizeof(stream->name));
	stream->settings = cache.settings;
	stream->shared = cache.shared;
	stream->standby = RecoveryInProgress();
	stream->skip_ring = stream->standby; /* it may be promoted meanwhile */
	stream->saves_at_unlock = false;
	stream->settings_version = 0;
	stream->own_trim = cache.settings.trimmed_through;
	return cache.intact;
}

/* A standby hears of no drop.  A stream being created is locked. */
void
stream_free_dropped(void)
{
	ListCell *cell;

	foreach(cell, registry_list(MyDatabaseId))
	{
		Oid relid = lfirst_oid(cell);

		if (!ConditionalLockRelationOid(relid, AccessShareLock))
			continue;
		if (!relid_is_stream(relid))
			registry_remove((StreamKey){MyDatabaseId, relid});
		UnlockRelationOid(relid, AccessShareLock);
	}
}

/* Use a relation that the caller has open and locked.  Checks no rights. */
void
stream_attach(Stream *stream, Relation rel)
{
	registry_require();
	if (!describe(stream, rel))
		shape_require(rel);
	if (stream->shared == NULL && stream->standby)
	{
		stream_free_dropped();
		describe(stream, rel);
	}
	if (stream->shared == NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg(
				 "cannot open stream \"%s\": the server has %d streams already",
				 stream->name, registry_count()),
			 registry_count() < registry_max_streams
				 ? errdetail(
					   "It was copied with its database, whose owner has no share of them left.")
				 : 0,
			 errhint(
				 "Drop a stream, or raise stream_ring.max_streams and restart the server.")));
	if (!stream->standby)
	{
		recovery_load(stream);
		reservation_claim(stream);
	}
}

/*
 * Vacuum must work without a slot, or without the library preloaded.  Nobody
 * else has the stream open then.  Returns false if that cannot be kept so.
 */
bool
stream_attach_for_vacuum(Stream *stream, Relation rel)
{
	describe(stream, rel);
	if (stream->shared == NULL)
	{
		if (registry_available() &&
			(!ConditionalLockRelation(rel, AccessExclusiveLock) ||
			 registry_find(stream->relid)))
			return false;
		stream->shared = registry_private();
	}
	recovery_load(stream);
	return true;
}

/*
 * A statement may publish a million times.  As for a table, auditing extensions
 * hear of it once, or once in each transaction of a procedure.
 */
static void
audit_once(Relation rel, AclMode rights)
{
	TimestampTz at = Max(GetCurrentStatementStartTimestamp(),
						 GetCurrentTransactionStartTimestamp());
	StreamCache *cache = rel->rd_amcache;
	AclMode told = 0;

	if (cache != NULL && cache->audited_at == at &&
		cache->audited_role == GetUserId())
		told = cache->audited_rights;
	if ((rights & ~told) == 0)
		return;
	audit_access(rel, rights);

	cache = rel->rd_amcache;
	if (cache == NULL)
		return;
	cache->audited_at = at;
	cache->audited_role = GetUserId();
	cache->audited_rights = told | rights;
}

void
stream_open(Stream *stream, const char *name, StreamAccess access)
{
	Relation rel = relation_open(lock_by_name(name, access, false), NoLock);

	if (!relation_is_stream(rel))
		report_not_stream(name);
	stream_attach(stream, rel);
	if (ExecutorCheckPerms_hook != NULL)
		audit_once(rel, audited_as[access]);
}

/* Open a stream that this transaction has locked.  Checks no rights. */
void
stream_open_locked(Stream *stream, Oid relid)
{
	Relation rel = relation_open(relid, NoLock);

	/* If a failed cursor took the lock along, see stream_keep_lock. */
	Assert(CheckRelationLockedByMe(rel, AccessShareLock, true));
	stream_attach(stream, rel);
}

/* Keeps the lock until the transaction ends. */
void
stream_close(Stream *stream)
{
	relation_close(stream->rel, NoLock);
}

void
stream_close_unlock(Stream *stream)
{
	relation_close(stream->rel, AccessShareLock);
}
