/*
 * stream_ring.c
 *	  Start-up and server settings.
 *
 * Loading the library without preloading it is no error, since VACUUM and
 * DROP must work then.  The functions that need shared memory say so.
 */
#include "postgres.h"

#include "board/arena.h"
#include "capture/order.h"
#include "ddl/define.h"
#include "ddl/unloaded.h"
#include "fmgr.h"
#include "handler/roster.h"
#include "handler/schedule.h"
#include "hooks/hooks.h"
#include "migration/feed.h"
#include "miscadmin.h"
#include "publish/session_headers.h"
#include "scan/tableam.h"
#include "storage/facts.h"
#include "storage/pool.h"
#include "stream/stats.h"
#include "transfer/upgrade.h"
#include "util/compat.h"
#include "util/fault.h"
#include "utils/guc.h"
#include "worker/launcher.h"

PG_MODULE_MAGIC;

static void
define_settings(void)
{
	DefineCustomIntVariable(
		"stream_ring.max_memory",
		"Sets the size of the memory pool that all streams share.",
		"Memory-only streams and dedupe windows reserve their part; durable streams share the rest.",
		&pool_max_memory_kb, 512 * 1024, 1024, MAX_KILOBYTES, PGC_POSTMASTER,
		GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"stream_ring.consumer_memory",
		"Sets the memory in which shared consumers keep track of their keys.",
		NULL, &arena_pool_kb, 64 * 1024, 1024, MAX_KILOBYTES, PGC_POSTMASTER,
		GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"stream_ring.max_streams",
		"Sets the maximum number of streams in all databases together.", NULL,
		&registry_max_streams, 12000, 1, 1000000, PGC_POSTMASTER, 0, NULL, NULL,
		NULL);
	DefineCustomIntVariable(
		"stream_ring.role_share_percent",
		"Sets how much of the memory pool and of the streams one role may take.",
		"Superusers are not limited.", &registry_role_share_percent, 75, 0, 100,
		PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"stream_ring.require_declared_budget",
		"Makes create_stream refuse to default retention_seconds, max_bytes or on_full.",
		NULL, &define_require_budget, false, PGC_SUSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable(
		"stream_ring.sample_seconds",
		"Sets the period of depth_history and of the alerts.", NULL,
		&worker_sample_seconds, 10, 1, SECS_PER_DAY, PGC_SIGHUP, 0, NULL, NULL,
		NULL);
	DefineCustomIntVariable(
		"stream_ring.recovery_periods",
		"Sets how many periods a backlog may stay raised before backlog_not_recovering fires.",
		NULL, &stats_recovery_periods, 3, 1, 10000, PGC_SIGHUP, 0, NULL, NULL,
		NULL);
	session_headers_define_setting();
	facts_define_setting();
	DefineCustomIntVariable(
		"stream_ring.max_handlers",
		"Sets the maximum number of handlers in all databases together.", NULL,
		&roster_max_handlers, 1000, 1, 100000, PGC_POSTMASTER, 0, NULL, NULL,
		NULL);
	DefineCustomIntVariable(
		"stream_ring.max_handler_workers",
		"Sets the maximum number of background workers that run handlers.",
		"Zero stops all handlers.", &schedule_max_workers, 4, 0, 1024,
		PGC_SIGHUP, 0, NULL, NULL, NULL);
	fault_define_settings();
	MarkGUCPrefixReserved("stream_ring");
}

/*
 * For lapses that a trigger finds, with no command to end by announcing them.
 */
static void
note_lapse(Oid stream, Oid table, const char *cause)
{
	feed_note_missed_rows((Feed){stream, table}, cause);
}

void
_PG_init(void)
{
	/* Where a folder needs something of one that it may not include. */
	ack_horizon_find_lowest = upgrade_lowest_ack;
	order_report_lapse = note_lapse;
	tableam_init();

	executor_install_hooks();
	object_access_install_hook();
	paths_install_hook();
	transaction_install_hooks();
	utility_install_hook();
	if (!process_shared_preload_libraries_in_progress)
	{
		unloaded_init();
		return;
	}

	define_settings();
	definition_on_stored = roster_definition_stored;
	protocol_install_hook();
	shared_memory_install_hooks();

	/* pg_upgrade has noted the old server's next transaction id already. */
	if (!IsBinaryUpgrade)
		worker_register();
}
