/*
 * definition.c
 *	  A consumer's name, owner and settings, as kept in the system catalog.
 *
 * A definition is schema, not data: a schema-only dump must carry it, emptying
 * every table must leave it, and it needs a role, a dead-letter stream and a
 * function.  The one named object that PostgreSQL attaches to a table, with a
 * role and with dependencies, is a policy.  So a consumer is
 *
 *		CREATE POLICY name ON stream FOR SELECT TO owner
 *		  USING (consumer('partitions=4 ...', dead_letter, handler))
 *
 * A stream never has row security, so the policy is never applied.  It is
 * written here and not by the server's commands, which would lock the stream
 * against its publishers.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "catalog/dependency.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_policy.h"
#include "catalog/pg_proc.h"
#include "commands/comment.h"
#include "common/hashfn.h"
#include "consumer/definition.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/float.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

/* The last field of an advisory lock's tag; SQL's own locks use 1 and 2. */
#define CONSUMER_LOCK_FIELD 0x5352
#define CREATION_LOCK_FIELD 0x5353

#define CACHED_DEFINITIONS 128

/* The last of the settings, since its value is all the rest of their text. */
#define FILTER_SETTING "filter="

typedef enum SettingKind
{
	SETTING_FLAG,
	SETTING_COUNT,
	SETTING_SECONDS
} SettingKind;

typedef struct Setting
{
	const char *name;
	size_t offset;
	SettingKind kind;
	double initial; /* need not be a value that can be given */
	double min;
	double max;
} Setting;

#define SETTING(field) #field, offsetof(Definition, field)

/* At the least, the default delays between 20 attempts add up to 80 minutes. */
static const Setting known_settings[] = {
	{SETTING(partitions), SETTING_COUNT, 0, 1, MAX_PARTITIONS},
	{SETTING(max_attempts), SETTING_COUNT, 20, 1, MAX_ATTEMPTS},
	{SETTING(hold_bytes), SETTING_COUNT, 0, MIN_STREAM_BYTES, MAX_STREAM_BYTES},
	{SETTING(backoff_seconds), SETTING_SECONDS, 1, 0, MAX_SECONDS},
	{SETTING(max_backoff_seconds), SETTING_SECONDS, 600, 0, MAX_SECONDS},
	{SETTING(handler_timeout_seconds), SETTING_SECONDS, 60, 0.001, 86400},
	{SETTING(skip_gaps), SETTING_FLAG, 0, 0, 1},
	{SETTING(paused), SETTING_FLAG, 0, 0, 1},
	{SETTING(crashed), SETTING_FLAG, 0, 0, 1},
	{SETTING(approved), SETTING_FLAG, 0, 0, 1},
	{SETTING(bury_as_owner), SETTING_FLAG, 0, 0, 1}};

void (*definition_on_stored)(const Definition *def, bool restored);

/* An entry is empty if its stream is invalid, but still owns its filter. */
static Definition cache[CACHED_DEFINITIONS];
static uint64 cache_flushes;

/* what is a ConsumerLock.  No two consumers share a tag. */
LOCKTAG
definition_lock_tag(const Definition *def, int what)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, def->id, (uint32) what,
						 CONSUMER_LOCK_FIELD);
	return tag;
}

/* The lock is the subtransaction's, for the reason at stream_keep_lock. */
bool
definition_lock(const Definition *def, int what, LOCKMODE mode, bool wait)
{
	LOCKTAG tag = definition_lock_tag(def, what);
	ResourceOwner owner = CurrentResourceOwner;
	LockAcquireResult result;

	CurrentResourceOwner = CurTransactionResourceOwner;
	result = LockAcquire(&tag, mode, false, !wait);
	CurrentResourceOwner = owner;
	return result != LOCKACQUIRE_NOT_AVAIL;
}

/* Undo a definition_lock under which no row was written. */
void
definition_unlock(const Definition *def, int what, LOCKMODE mode)
{
	LOCKTAG tag = definition_lock_tag(def, what);
	ResourceOwner owner = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	LockRelease(&tag, mode, false);
	CurrentResourceOwner = owner;
}

/*
 * The process that has one of a consumer's locks to itself, if another; or 0.
 */
int
definition_lock_holder(const Definition *def, int what)
{
	LOCKTAG tag = definition_lock_tag(def, what);
	const LockData *locks;

	/* Copying the lock table is too slow to do for every consumer. */
	if (definition_lock(def, what, ShareLock, false))
	{
		definition_unlock(def, what, ShareLock);
		return 0;
	}
	locks = GetLockStatusData();
	for (int i = 0; i < locks->nelements; i++)
		if (memcmp(&locks->locks[i].locktag, &tag, sizeof(tag)) == 0 &&
			(locks->locks[i].holdMask & LOCKBIT_ON(ExclusiveLock)) != 0)
			return locks->locks[i].pid;
	return 0;
}

/* Every setting's values fit a double. */
static void
put_setting(Definition *def, const Setting *setting, double value)
{
	char *field = (char *) def + setting->offset;

	if (setting->kind == SETTING_FLAG)
		*(bool *) field = value != 0;
	else if (setting->kind == SETTING_COUNT)
		*(int64 *) field = (int64) value;
	else
		*(double *) field = value;
}

/* The opposite of put_setting. */
static double
get_setting(const Definition *def, const Setting *setting)
{
	const char *field = (const char *) def + setting->offset;

	if (setting->kind == SETTING_FLAG)
		return *(const bool *) field;
	if (setting->kind == SETTING_COUNT)
		return (double) *(const int64 *) field;
	return *(const double *) field;
}

/* A definition with the default settings. */
void
definition_init(Definition *def, Oid stream, const char *name, Oid owner)
{
	*def = (Definition){.stream = stream, .owner = owner};
	strlcpy(def->name, name, sizeof(def->name));
	for (int i = 0; i < lengthof(known_settings); i++)
		put_setting(def, &known_settings[i], known_settings[i].initial);
}

/* The setting of that name. */
static const Setting *
find_setting(const char *name)
{
	for (int i = 0; i < lengthof(known_settings); i++)
		if (strcmp(name, known_settings[i].name) == 0)
			return &known_settings[i];
	ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("consumers have no setting \"%s\"", name),
					errhint("It may be from a later release of stream_ring.")));
}

/*
 * Check and apply settings in the form "name=number name=number filter=JSON".
 * Whoever stores a new filter must call selection_check.
 */
void
definition_set(Definition *def, const char *settings)
{
	char *numbers = pstrdup(settings);
	char *filter = strstr(numbers, FILTER_SETTING);
	char *rest = NULL;

	if (filter != NULL)
	{
		def->filter = filter + strlen(FILTER_SETTING);
		*filter = '\0';
	}
	for (char *name = strtok_r(numbers, "= ", &rest); name != NULL;
		 name = strtok_r(NULL, "= ", &rest))
	{
		const Setting *setting = find_setting(name);
		const char *text = strtok_r(NULL, " ", &rest);
		char *end = NULL;
		double value = text ? strtod(text, &end) : get_float8_nan();

		if (!(value >= setting->min && value <= setting->max) || *end != '\0')
			ereport(ERROR,
					(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					 errmsg("invalid value %s for %s", text ? text : "", name),
					 errhint("Give a number from %.15g to %.15g.", setting->min,
							 setting->max)));
		put_setting(def, setting, value);
	}
	def->crashed &= def->paused;
}

/* The settings that differ from the defaults, as definition_set takes them. */
char *
definition_settings(const Definition *def)
{
	StringInfoData text;

	initStringInfo(&text);
	for (int i = 0; i < lengthof(known_settings); i++)
	{
		const Setting *setting = &known_settings[i];

		if (get_setting(def, setting) != setting->initial)
			appendStringInfo(&text, "%s%s=%.15g", text.len > 0 ? " " : "",
							 setting->name, get_setting(def, setting));
	}
	if (def->filter != NULL)
		appendStringInfo(&text, "%s" FILTER_SETTING "%s",
						 text.len > 0 ? " " : "", def->filter);
	return text.data;
}

/* The function that marks a policy as a consumer, or InvalidOid. */
static Oid
marker_function(void)
{
	Oid types[] = {TEXTOID, REGCLASSOID, REGPROCEDUREOID};

	return GetSysCacheOid3(
		PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(DEFINITION_FUNCTION),
		PointerGetDatum(buildoidvector(types, lengthof(types))),
		ObjectIdGetDatum(get_namespace_oid(INTERNAL_SCHEMA, true)));
}

/* The role that a policy applies to. */
static Oid
policy_role(Relation catalog, HeapTuple tuple)
{
	bool isnull;
	Datum roles = heap_getattr(tuple, Anum_pg_policy_polroles,
							   RelationGetDescr(catalog), &isnull);

	return *(Oid *) ARR_DATA_PTR(DatumGetArrayTypeP(roles));
}

/* An argument of a policy's call.  A null one is zero. */
static Datum
constant_argument(const FuncExpr *call, int number)
{
	return list_nth_node(Const, call->args, number)->constvalue;
}

/* Returns false if the policy is not a consumer. */
static bool
read_policy(Relation catalog, HeapTuple tuple, Definition *def)
{
	Form_pg_policy policy = (Form_pg_policy) GETSTRUCT(tuple);
	bool isnull;
	Datum qual = heap_getattr(tuple, Anum_pg_policy_polqual,
							  RelationGetDescr(catalog), &isnull);
	const FuncExpr *call;

	if (isnull || !relid_is_stream(policy->polrelid))
		return false;
	call = stringToNode(TextDatumGetCString(qual));
	if (!IsA(call, FuncExpr) || call->funcid != marker_function())
		return false;

	definition_init(def, policy->polrelid, NameStr(policy->polname),
					policy_role(catalog, tuple));
	def->id = policy->oid;
	definition_set(def, TextDatumGetCString(constant_argument(call, 0)));
	def->dead_letter = DatumGetObjectId(constant_argument(call, 1));
	def->handler = DatumGetObjectId(constant_argument(call, 2));

	/* A server that lacks the library drops a function without telling us. */
	if (!SearchSysCacheExists1(PROCOID, ObjectIdGetDatum(def->handler)))
		def->handler = InvalidOid;
	return true;
}

/* Scan the policies of a stream, or of all; a name narrows it, if given. */
static SysScanDesc
scan_policies(Relation catalog, Oid stream, const char *name, Snapshot snapshot)
{
	ScanKeyData keys[2];

	ScanKeyInit(&keys[0], Anum_pg_policy_polrelid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(stream));
	ScanKeyInit(&keys[1], Anum_pg_policy_polname, BTEqualStrategyNumber,
				F_NAMEEQ, CStringGetDatum(name));
	return systable_beginscan(catalog, PolicyPolrelidPolnameIndexId, true,
							  snapshot, OidIsValid(stream) + (name != NULL),
							  keys);
}

/* The definitions that scan_policies finds, of one owner if that is valid. */
static List *
read_policies(Oid stream, const char *name, Oid owner, Snapshot snapshot)
{
	Relation catalog = table_open(PolicyRelationId, AccessShareLock);
	SysScanDesc scan = scan_policies(catalog, stream, name, snapshot);
	List *definitions = NIL;
	HeapTuple tuple;
	Definition def;

	while ((tuple = systable_getnext(scan)) != NULL)
		if ((!OidIsValid(owner) || policy_role(catalog, tuple) == owner) &&
			read_policy(catalog, tuple, &def))
			definitions = lappend(
				definitions, memcpy(palloc(sizeof(def)), &def, sizeof(def)));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return definitions;
}

/*
 * A list of Definition in the order of their names: a stream's, or with
 * InvalidOid the whole database's.  snapshot is NULL for the latest.
 */
List *
definition_list(Oid stream, Snapshot snapshot)
{
	return read_policies(stream, NULL, InvalidOid, snapshot);
}

/* The same, of one role's consumers. */
List *
definition_list_owned(Oid stream, Oid owner)
{
	return read_policies(stream, NULL, owner, NULL);
}

/* How many of those there are.  Many times faster than listing them. */
int
definition_count_owned(Oid stream, Oid owner)
{
	Relation catalog = table_open(PolicyRelationId, AccessShareLock);
	SysScanDesc scan = scan_policies(catalog, stream, NULL, NULL);
	HeapTuple tuple;
	int count = 0;

	while ((tuple = systable_getnext(scan)) != NULL)
		count += policy_role(catalog, tuple) == owner;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return count;
}

/* Read one definition.  A longer name must not match by its first bytes. */
static bool
read_one(Oid stream, const char *name, Snapshot snapshot, Definition *def)
{
	List *found = NIL;

	if (strlen(name) < NAMEDATALEN)
		found = read_policies(stream, name, InvalidOid, snapshot);
	if (found != NIL)
		*def = *(Definition *) llast(found);
	return found != NIL;
}

/* Every change of a definition invalidates its stream's relation. */
static void
flush_cache(Datum arg, Oid relid)
{
	cache_flushes++;
	for (int i = 0; i < CACHED_DEFINITIONS; i++)
		if (!OidIsValid(relid) || cache[i].stream == relid)
			cache[i].stream = InvalidOid;
}

/* Copy a definition, and its filter into a memory context. */
static Definition
copy_definition(const Definition *def, MemoryContext context)
{
	Definition copy = *def;

	if (def->filter != NULL)
		copy.filter = MemoryContextStrdup(context, def->filter);
	return copy;
}

/* Put a definition in the place of an entry of the cache. */
static void
replace_cached(Definition *cached, const Definition *def)
{
	const char *old_filter = cached->filter;

	*cached = copy_definition(def, CacheMemoryContext);
	if (old_filter != NULL)
		pfree(unconstify(char *, old_filter));
}

/* The latest committed definition, with this transaction's changes. */
bool
definition_find(Oid stream, const char *name, Definition *def)
{
	static bool listening;
	uint32 hash = hash_bytes((const unsigned char *) name, (int) strlen(name));
	Definition *cached = &cache[(hash + stream) % CACHED_DEFINITIONS];
	uint64 flushes;

	if (!listening)
		CacheRegisterRelcacheCallback(flush_cache, (Datum) 0);
	listening = true;

	AcceptInvalidationMessages();
	flushes = cache_flushes;
	if (cached->stream == stream && strcmp(cached->name, name) == 0)
		*def = copy_definition(cached, CurrentMemoryContext);
	else if (!read_one(stream, name, NULL, def))
		return false;
	else if (flushes == cache_flushes)
		replace_cached(cached, def);
	return true;
}

/* Also finds a definition that another transaction is creating. */
bool
definition_find_uncommitted(Oid stream, const char *name, Definition *def)
{
	/* A long filter is stored out of line, and fetching it takes a snapshot. */
	Snapshot for_toast = RegisterSnapshot(GetCatalogSnapshot(PolicyRelationId));
	SnapshotData dirty;
	bool found;

	InitDirtySnapshot(dirty);
	found = read_one(stream, name, &dirty, def);
	UnregisterSnapshot(for_toast);
	return found;
}

/*
 * For assertions: has this transaction one of the consumer's locks, in that
 * mode or exclusively?  It needs none if it has the whole stream to itself, or
 * has just made the consumer, which nobody else sees yet.
 */
bool
definition_is_locked(const Definition *def, int what, LOCKMODE mode)
{
	LOCKTAG tag = definition_lock_tag(def, what);
	HeapTuple policy;

	if (compat_holds_lock(&tag, mode) ||
		compat_holds_lock(&tag, ExclusiveLock) ||
		compat_holds_relation_lock(def->stream, AccessExclusiveLock))
		return true;
	policy = catalog_tuple(PolicyRelationId, def->id, SnapshotSelf);
	return policy != NULL && TransactionIdIsCurrentTransactionId(
								 HeapTupleHeaderGetXmin(policy->t_data));
}

/*
 * Is the policy one of a stream?  Sets only id, stream and name, so that it
 * works on whatever is being created or dropped.
 */
bool
definition_find_by_id(Oid id, Definition *def)
{
	Form_pg_policy policy = catalog_row(PolicyRelationId, id, SnapshotSelf);

	if (policy == NULL)
		return false;
	definition_init(def, policy->polrelid, NameStr(policy->polname),
					InvalidOid);
	def->id = id;
	return relid_is_stream(def->stream);
}

/* A reference to another object, or a null. */
static Const *
reference(Oid type, Oid object)
{
	return makeConst(type, -1, InvalidOid, sizeof(Oid),
					 ObjectIdGetDatum(object), !OidIsValid(object), true);
}

/* The policy's USING clause. */
static Node *
make_qual(const Definition *def)
{
	Const *settings =
		makeConst(TEXTOID, -1, DEFAULT_COLLATION_OID, -1,
				  CStringGetTextDatum(definition_settings(def)), false, false);

	return (Node *) makeFuncExpr(
		marker_function(), BOOLOID,
		list_make3(settings, reference(REGCLASSOID, def->dead_letter),
				   reference(REGPROCEDUREOID, def->handler)),
		InvalidOid, DEFAULT_COLLATION_OID, COERCE_EXPLICIT_CALL);
}

/*
 * Insert the policy, or with a tid replace it; and record what it needs.  That
 * leaves out the handler: the server would drop the consumer with it, under an
 * exclusive lock on the stream, at the wish of any role that the function
 * depends on.  ddl/consumer_ddl.c sees the function go instead.
 */
static void
write_policy(Relation catalog, const Definition *def, ItemPointer tid)
{
	ObjectAddress self = {PolicyRelationId, def->id, 0};
	Datum owner = ObjectIdGetDatum(def->owner);
	Node *qual = make_qual(def);
	Datum values[Natts_pg_policy] = {
		[Anum_pg_policy_oid - 1] = ObjectIdGetDatum(def->id),
		[Anum_pg_policy_polname - 1] =
			DirectFunctionCall1(namein, CStringGetDatum(def->name)),
		[Anum_pg_policy_polrelid - 1] = ObjectIdGetDatum(def->stream),
		[Anum_pg_policy_polcmd - 1] = CharGetDatum('r'),
		[Anum_pg_policy_polpermissive - 1] = BoolGetDatum(true),
		[Anum_pg_policy_polroles - 1] = PointerGetDatum(construct_array(
			&owner, 1, OIDOID, sizeof(Oid), true, TYPALIGN_INT)),
		[Anum_pg_policy_polqual - 1] = CStringGetTextDatum(nodeToString(qual))};
	bool nulls[Natts_pg_policy] = {[Anum_pg_policy_polwithcheck - 1] = true};
	HeapTuple tuple = heap_form_tuple(RelationGetDescr(catalog), values, nulls);

	if (tid != NULL)
		CatalogTupleUpdate(catalog, tid, tuple);
	else
		CatalogTupleInsert(catalog, tuple);
	recordDependencyOn(&self,
					   &(ObjectAddress){RelationRelationId, def->stream, 0},
					   DEPENDENCY_AUTO);
	recordDependencyOn(
		&self, &(ObjectAddress){ProcedureRelationId, marker_function(), 0},
		DEPENDENCY_NORMAL);
	if (OidIsValid(def->dead_letter))
		recordDependencyOn(
			&self, &(ObjectAddress){RelationRelationId, def->dead_letter, 0},
			DEPENDENCY_NORMAL);
	recordSharedDependencyOn(&self,
							 &(ObjectAddress){AuthIdRelationId, def->owner, 0},
							 SHARED_DEPENDENCY_POLICY);
	CacheInvalidateRelcacheByRelid(def->stream);
	CommandCounterIncrement();
}

/*
 * Count a stream's consumers, those being created too.  Without exact, count
 * the index's entries: that is many times faster, and never too few.
 */
static int
count_policies(Relation catalog, Oid stream, bool exact)
{
	SnapshotData dirty;
	SysScanDesc scan;
	int count = 0;

	InitDirtySnapshot(dirty);
	scan = scan_policies(catalog, stream, NULL, &dirty);
	while (exact || scan->iscan == NULL
			   ? systable_getnext(scan) != NULL
			   : index_getnext_tid(scan->iscan, ForwardScanDirection) != NULL)
		count++;
	systable_endscan(scan);
	return count;
}

/* Raise an error if the stream has all the consumers that it can. */
static void
check_count(Relation catalog, Oid stream)
{
	if (count_policies(catalog, stream, false) >= MAX_CONSUMERS &&
		count_policies(catalog, stream, true) >= MAX_CONSUMERS)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg("stream \"%s\" cannot have more than %d consumers",
					get_rel_name(stream), MAX_CONSUMERS),
			 errhint(
				 "Drop a consumer, or let readers keep their own positions with stream_ring.read.")));
}

/*
 * Is the name taken?  If that depends on a transaction that is creating the
 * consumer, set *creator.
 */
static bool
name_is_taken(Relation catalog, const Definition *def, TransactionId *creator)
{
	SnapshotData dirty;
	SysScanDesc scan;
	bool taken = false;

	InitDirtySnapshot(dirty);
	*creator = InvalidTransactionId;
	scan = scan_policies(catalog, def->stream, def->name, &dirty);
	while (!taken && systable_getnext(scan) != NULL)
	{
		*creator = dirty.xmin;
		taken = !TransactionIdIsValid(dirty.xmin);
	}
	systable_endscan(scan);
	return taken;
}

/*
 * Store a new definition and set its id, or return false if the name is taken.
 * Creators exclude each other only for the moment of this call, and keep no
 * lock, so one transaction can create or restore any number of consumers.
 */
bool
definition_insert(Definition *def)
{
	Relation catalog = table_open(PolicyRelationId, RowExclusiveLock);
	TransactionId creator;
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, def->stream, 0,
						 CREATION_LOCK_FIELD);
	stream_keep_lock(def->stream, AccessShareLock);
	do
	{
		LockAcquire(&tag, ExclusiveLock, false, false);
		if (!name_is_taken(catalog, def, &creator) &&
			!TransactionIdIsValid(creator))
		{
			check_count(catalog, def->stream);
			def->id = GetNewOidWithIndex(catalog, PolicyOidIndexId,
										 Anum_pg_policy_oid);
			write_policy(catalog, def, NULL);
		}
		LockRelease(&tag, ExclusiveLock, false);
		if (TransactionIdIsValid(creator))
			XactLockTableWait(creator, NULL, NULL, XLTW_None);
	} while (TransactionIdIsValid(creator));
	table_close(catalog, RowExclusiveLock);
	return OidIsValid(def->id);
}

/* Forget what the policy needs, and return its tuple. */
static HeapTuple
detach_policy(const Definition *def)
{
	HeapTuple tuple = catalog_tuple(PolicyRelationId, def->id, SnapshotSelf);

	Assert(definition_is_locked(def, LOCK_DEFINITION, ExclusiveLock));
	if (tuple == NULL)
		elog(ERROR, "could not find the policy of consumer \"%s\"", def->name);
	deleteDependencyRecordsFor(PolicyRelationId, def->id, false);
	deleteSharedDependencyRecordsFor(PolicyRelationId, def->id, 0);
	return tuple;
}

/* Store new settings for a consumer that exists. */
void
definition_update(const Definition *def)
{
	Relation catalog = table_open(PolicyRelationId, RowExclusiveLock);

	write_policy(catalog, def, &detach_policy(def)->t_self);
	table_close(catalog, RowExclusiveLock);
}

/* Remove a consumer from the catalog. */
void
definition_delete(const Definition *def)
{
	Relation catalog = table_open(PolicyRelationId, RowExclusiveLock);

	CatalogTupleDelete(catalog, &detach_policy(def)->t_self);
	DeleteComments(def->id, PolicyRelationId, 0);
	table_close(catalog, RowExclusiveLock);
	CacheInvalidateRelcacheByRelid(def->stream);
	CommandCounterIncrement();
}
