/*
 * role.c
 *	  Acting as a handler's owner, and as nobody else.
 *
 * An owner often has no LOGIN, and before PostgreSQL 17 a worker cannot connect
 * as such a role.  So a worker connects as the bootstrap superuser, and then
 * makes the owner its session user for the rest of its life.
 *
 * The server would still allow SET SESSION AUTHORIZATION, as that goes by who
 * connected.  So each transaction runs as a SECURITY DEFINER function does,
 * where changing the user is refused, until after its commit: deferred triggers
 * and holdable cursors run the owner's code then.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/spi.h"
#include "handler/role.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "util/background.h"
#include "utils/backend_status.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"

/* What a login would apply, the weakest first, but for what a worker fixes. */
#define SETTINGS_QUERY \
	"SELECT o.option_name, o.option_value" \
	" FROM pg_db_role_setting s, pg_options_to_table(s.setconfig) o" \
	" WHERE s.setdatabase IN (0, %u) AND s.setrole IN (0, %u)" \
	" AND lower(o.option_name) NOT IN" \
	" ('role', 'session_authorization', 'search_path', 'client_encoding')" \
	" ORDER BY s.setrole <> 0, s.setdatabase <> 0"

/* As at a login, a setting that is no longer valid is only a warning. */
static void
apply_settings(Oid role)
{
	SPI_connect();
	if (SPI_execute(psprintf(SETTINGS_QUERY, MyDatabaseId, role), true, 0) !=
		SPI_OK_SELECT)
		elog(ERROR, "could not read the settings of role %u", role);
	for (uint64 i = 0; i < SPI_processed; i++)
		set_config_option(
			SPI_getvalue(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 1),
			SPI_getvalue(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 2),
			PGC_SUSET, PGC_S_OVERRIDE, GUC_ACTION_SET, true, WARNING, false);
	SPI_finish();
}

/* Show the role in pg_stat_activity, and let it signal this process. */
static void
advertise(Oid role)
{
	volatile PgBackendStatus *status = MyBEEntry;

	MyProc->roleId = role;
	PGSTAT_BEGIN_WRITE_ACTIVITY(status);
	status->st_userid = role;
	PGSTAT_END_WRITE_ACTIVITY(status);
}

/* Become the role, with its settings.  Call once, outside a transaction. */
void
role_assume(Oid role)
{
	role_begin_transaction();
	SetUserIdAndSecContext(GetUserId(), 0);
	apply_settings(role);
	background_set("session_authorization", GetUserNameFromId(role, false));

	/* That went by name, which a rename could have given to another role. */
	if (GetSessionUserId() != role || GetUserId() != role)
		elog(FATAL, "could not become role %u", role);
	role_commit_transaction();
	advertise(role);
}

/* Begin a transaction, with a snapshot, free of what earlier ones have SET. */
void
role_begin_transaction(void)
{
	ResetAllOptions();
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	SetUserIdAndSecContext(GetUserId(), SECURITY_LOCAL_USERID_CHANGE);
	PushActiveSnapshot(GetTransactionSnapshot());
}

/* A handler's advisory locks last no longer than its transaction. */
static void
end_transaction(void)
{
	SetUserIdAndSecContext(GetUserId(), 0);
	LockReleaseSession(USER_LOCKMETHOD);
}

void
role_commit_transaction(void)
{
	PopActiveSnapshot();
	CommitTransactionCommand();
	end_transaction();
}

void
role_abort_transaction(void)
{
	AbortOutOfAnyTransaction();
	end_transaction();
}
