/*
 * stream_ring.c
 *	  Start-up and server settings.
 *
 * Loading the library without preloading it is no error, since VACUUM and
 * DROP must work then.  The functions that need shared memory say so.
 */
#include "postgres.h"

#include "ddl/consumer_ddl.h"
#include "ddl/define.h"
#include "ddl/guard.h"
#include "scan/planner.h"
#include "scan/tableam.h"
#include "capture/capture.h"
#include "capture/gate.h"
#include "consumer/plain.h"
#include "transfer/upgrade.h"
#include "fmgr.h"
#include "migration/command.h"
#include "functions/early_stop.h"
#include "functions/read_scan.h"
#include "handler/roster.h"
#include "handler/schedule.h"
#include "stream/stats.h"
#include "miscadmin.h"
#include "publish/session_headers.h"
#include "worker/make_way.h"
#include "storage/ipc.h"
#include "storage/facts.h"
#include "storage/pool.h"
#include "storage/shmem.h"
#include "hooks/transaction.h"
#include "worker/launcher.h"
#include "utils/guc.h"

#include "util/compat.h"
#include "util/fault.h"
#include "value/describe.h"

PG_MODULE_MAGIC;

static shmem_request_hook_type next_shmem_request;
static shmem_startup_hook_type next_shmem_startup;

static void
request_shmem(void)
{
	if (next_shmem_request)
		next_shmem_request();
	pool_request_shmem();
	registry_request_shmem();
	hints_request_shmem();
	wake_request_shmem();
	roster_request_shmem();
}

static void
start_shmem(void)
{
	if (next_shmem_startup)
		next_shmem_startup();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	pool_init_shmem();
	registry_init_shmem();
	hints_init_shmem();
	wake_init_shmem();
	roster_init_shmem();
	LWLockRelease(AddinShmemInitLock);
}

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

void
_PG_init(void)
{
	ack_horizon_find_lowest = upgrade_lowest_ack;
	tableam_init();
	guard_install_hooks();
	consumer_ddl_install_hooks();
	plan_install_hooks();
	plain_register_callbacks();
	read_scan_install_hooks();
	command_install_hooks();

	/* In this order, which is the reverse of theirs at commit. */
	gate_register_opener();
	commit_register_callbacks();
	capture_install_hooks();

	early_stop_install_hooks();
	if (!process_shared_preload_libraries_in_progress)
		return;

	define_settings();
	next_shmem_request = shmem_request_hook;
	shmem_request_hook = request_shmem;
	next_shmem_startup = shmem_startup_hook;
	shmem_startup_hook = start_shmem;
	definition_stored_hook = roster_definition_stored;
	make_way_install_hook();
	describe_install_hook();

	/* pg_upgrade has noted the old server's next transaction id already. */
	if (!IsBinaryUpgrade)
		worker_register();
}
