/*
 * shared_memory.c
 *	  Asking for shared memory when the server starts, and setting it up.
 */
#include "postgres.h"

#include "board/arena.h"
#include "capture/gate.h"
#include "handler/roster.h"
#include "hooks/hooks.h"
#include "migration/errands.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/pool.h"
#include "stream/prepared.h"
#include "stream/registry.h"
#include "util/wake.h"
#include "timer/alarm.h"
#include "worker/launcher.h"

static shmem_request_hook_type next_shmem_request;
static shmem_startup_hook_type next_shmem_startup;

static void
request_shmem(void)
{
	if (next_shmem_request)
		next_shmem_request();
	pool_request_shmem();
	registry_request_shmem();
	prepared_request_shmem();
	arena_request_shmem();
	wake_request_shmem();
	roster_request_shmem();
	alarm_request_shmem();
	gate_request_shmem();
	errands_request_shmem();
	launcher_request_shmem();
}

static void
start_shmem(void)
{
	if (next_shmem_startup)
		next_shmem_startup();
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	pool_init_shmem();
	registry_init_shmem();
	prepared_init_shmem();
	arena_init_shmem();
	wake_init_shmem();
	roster_init_shmem();
	alarm_init_shmem();
	gate_init_shmem();
	errands_init_shmem();
	launcher_init_shmem();
	LWLockRelease(AddinShmemInitLock);
}

void
shared_memory_install_hooks(void)
{
	next_shmem_request = shmem_request_hook;
	shmem_request_hook = request_shmem;
	next_shmem_startup = shmem_startup_hook;
	shmem_startup_hook = start_shmem;
}
