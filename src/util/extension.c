/*
 * extension.c
 *	  Whether a database's SQL objects are those that this library expects.
 *
 * A server restarts with the new library before anyone can run ALTER EXTENSION
 * UPDATE, and a standby runs it until its primary has been updated.  All that
 * time the database has the functions and tables of an earlier release.
 *
 * Most code need not know.  It is refused where it is entered: at a call of an
 * SQL function (transfer/upgrade.c), at creating or altering a stream, at the
 * tables that dumps use, and at the start of a worker's transaction.  What runs
 * all the same is publishing, capture and dropping a stream.  These find their
 * tables through extension_relation, and do without those that are missing.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_collation.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "util/catalog_rows.h"
#include "util/extension.h"
#include "utils/snapmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

static bool answer_is_known;
static Oid installed_oid;

/* Changes to pg_extension are not announced, but each comes with functions'. */
static void
forget_answer(Datum arg, int cache, uint32 hash)
{
	answer_is_known = false;
}

/* Looks in pg_extension, and sets installed_oid too. */
static const char *
read_version(void)
{
	Relation catalog = table_open(ExtensionRelationId, AccessShareLock);
	const char *version = "";
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	bool null;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber,
				F_NAMEEQ, CStringGetDatum(EXTENSION_NAME));
	scan =
		systable_beginscan(catalog, ExtensionNameIndexId, true, NULL, 1, &key);
	tuple = systable_getnext(scan);
	installed_oid =
		tuple ? ((Form_pg_extension) GETSTRUCT(tuple))->oid : InvalidOid;
	if (tuple != NULL)
		version = TextDatumGetCString(
			heap_getattr(tuple, Anum_pg_extension_extversion,
						 RelationGetDescr(catalog), &null));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return version;
}

/* The release whose SQL objects this database has, or "" if none.  Cheap. */
const char *
extension_installed_version(void)
{
	static bool watching;
	static char version[NAMEDATALEN];

	if (!watching)
		CacheRegisterSyscacheCallback(PROCOID, forget_answer, (Datum) 0);
	watching = true;

	/* The lookup may itself take in a change, or fail. */
	while (!answer_is_known)
	{
		answer_is_known = true;
		PG_TRY();
		{
			strlcpy(version, read_version(), sizeof(version));
		}
		PG_CATCH();
		{
			answer_is_known = false;
			PG_RE_THROW();
		}
		PG_END_TRY();
	}
	return version;
}

/* InvalidOid if this database lacks the extension.  As cheap. */
Oid
extension_oid(void)
{
	extension_installed_version();
	return installed_oid;
}

/* Is this database still waiting for ALTER EXTENSION UPDATE? */
bool
extension_is_outdated(void)
{
	const char *version = extension_installed_version();

	return version[0] != '\0' && strcmp(version, EXTENSION_VERSION) != 0;
}

/* For work that needs this release's tables or functions. */
void
extension_require_current(void)
{
	if (extension_is_outdated())
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("extension %s must be updated in this database",
					EXTENSION_NAME),
			 errdetail(
				 "It is at version %s, and the server has loaded a later library. Publishing and capture work meanwhile.",
				 extension_installed_version()),
			 errhint("Run ALTER EXTENSION %s UPDATE, on the primary.",
					 EXTENSION_NAME)));
}

/*
 * One of the extension's tables or indexes, or InvalidOid.  An earlier release
 * may lack it, and DROP EXTENSION may take it before it takes the streams.
 */
Oid
extension_relation(const char *name)
{
	/* Where the extension is absent, any role may have used these names. */
	if (!OidIsValid(extension_oid()))
		return InvalidOid;

	/* The control file gives the schema the extension's name. */
	return get_relname_relid(name, get_namespace_oid(EXTENSION_NAME, true));
}

/*
 * Call one of the extension's internal functions, which has no overload.  Its
 * arguments and its result, which may be NULL, are in their text forms.
 */
char *
extension_ask(const char *function, const char *const *arguments, bool as_owner)
{
	Oid oid = LookupFuncName(
		list_make2(makeString(INTERNAL_SCHEMA), makeString(pstrdup(function))),
		-1, NULL, false);
	Oid *types;
	int count;
	Oid result_type = get_func_signature(oid, &types, &count);
	LOCAL_FCINFO(call, TEXT_ARGUMENTS);
	FmgrInfo info;
	Datum result;
	Oid convert;
	bool varlena;
	Oid user;
	int security;

	fmgr_info(oid, &info);
	InitFunctionCallInfoData(*call, &info, (short) count, DEFAULT_COLLATION_OID,
							 NULL, NULL);
	for (int i = 0; i < count; i++)
	{
		Oid parameter;

		getTypeInputInfo(types[i], &convert, &parameter);
		call->args[i] = (NullableDatum){
			OidInputFunctionCall(convert, unconstify(char *, arguments[i]),
								 parameter, -1),
			arguments[i] == NULL};
	}
	GetUserIdAndSecContext(&user, &security);
	if (as_owner)
		SetUserIdAndSecContext(function_owner(oid),
							   security | SECURITY_LOCAL_USERID_CHANGE |
								   SECURITY_RESTRICTED_OPERATION);
	PushActiveSnapshot(GetTransactionSnapshot());
	result = FunctionCallInvoke(call);
	PopActiveSnapshot();
	SetUserIdAndSecContext(user, security);
	getTypeOutputInfo(result_type, &convert, &varlena);
	return call->isnull ? NULL : OidOutputFunctionCall(convert, result);
}
