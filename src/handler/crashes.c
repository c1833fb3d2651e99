/*
 * crashes.c
 *	  Counting the crashes in which a handler was running.
 *
 * A crash rolls the call back and wipes shared memory, so a handler that causes
 * one would do so for ever.  Each handler therefore has a small file.  A worker
 * counts a crash there before each call, and takes it back afterwards.  The
 * file is not synced: what a power failure loses was not the handler's doing.
 *
 * Two crashes stop a handler, if it is the handler's own process that died in
 * both, or if none of its calls ended between them.  So a busy handler outlives
 * any number of crashes that it has nothing to do with.
 */
#include "postgres.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "handler/crashes.h"
#include "handler/roster.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
#include "util/compat.h"

#define MAX_CRASHES 2

/* Base backups leave this directory's files out. */
#define PATH_FORMAT PG_STAT_TMP_DIR "/stream_ring.%u.%u"

/* A handler's file.  An empty one stands for zeroes. */
typedef struct Crashes
{
	uint8 own;		/* in which its worker died unasked */
	uint8 in_a_row; /* of any cause, since one of its calls last ended */
} Crashes;

/* During a call: the file, and what it said before. */
static volatile sig_atomic_t file = -1;
static Crashes before;

/* Safe in a signal handler. */
static bool
store(int own, int in_a_row)
{
	Crashes crashes = {own, in_a_row};

	return pwrite(file, &crashes, sizeof(crashes), 0) == sizeof(crashes);
}

/*
 * Has a worker died in its turn, and not by quit()?  This takes no lock, since
 * the dead one may hold it.  A worker that quits leaves its seat before it
 * exits, so the seat is read again once the process is known to be gone.
 */
static bool
other_worker_died(void)
{
	for (int i = 0; i < max_worker_processes; i++)
	{
		volatile Seat *seat = &roster->seats[i];
		const PGPROC *process = seat->process;

		if (process != NULL && seat->state == SEAT_BUSY &&
			kill(process->pid, 0) != 0 && seat->process != NULL)
			return true;
	}
	return false;
}

/*
 * The postmaster ends this process, because another has crashed or for an
 * immediate shutdown.  If that was another handler's worker, the crash is that
 * handler's alone, or one role could have the others' handlers stopped.
 */
static void
quit(SIGNAL_ARGS)
{
	if (file >= 0)
		store(before.own, before.in_a_row + !other_worker_died());
	for (int i = 0; i < max_worker_processes; i++)
		if (roster->seats[i].process == MyProc)
			roster->seats[i].process = NULL;
	SignalHandlerForCrashExit(COMPAT_SIGNAL_ARGUMENTS);
}

/* For the start of a worker. */
void
crashes_catch_signal(void)
{
	pqsignal(SIGQUIT, quit);
}

/* Returns false if the handler has had its crashes, and must not be called. */
bool
crashes_begin_call(Oid consumer)
{
	char *path = psprintf(PATH_FORMAT, MyDatabaseId, consumer);
	int opened = BasicOpenFile(path, O_RDWR | O_CREAT | O_CLOEXEC | PG_BINARY);

	if (opened < 0 || read(opened, &before, sizeof(before)) != sizeof(before))
		before = (Crashes){0};
	if (Max(before.own, before.in_a_row) >= MAX_CRASHES)
	{
		close(opened);
		return false;
	}
	file = opened;
	if (file < 0 || !store(before.own + 1, before.in_a_row + 1))
		ereport(WARNING,
				(errcode_for_file_access(),
				 errmsg("could not write file \"%s\": %m", path),
				 errdetail("A crash in this call of a handler will not count."),
				 errhint("Check the data directory's rights and free space.")));
	return true;
}

/* The call, if there is one, has ended in some way other than a crash. */
void
crashes_end_call(void)
{
	int opened = file;

	if (opened < 0)
		return;
	store(before.own, 0);
	file = -1;
	close(opened);
}

/* The handler is gone, or is to start afresh. */
void
crashes_forget(Oid database, Oid consumer)
{
	char path[MAXPGPATH];

	snprintf(path, sizeof(path), PATH_FORMAT, database, consumer);
	unlink(path);
}
