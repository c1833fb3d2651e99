/*
 * shutdown_state.c
 *	  A memory-only stream's state, from a clean shutdown until it is loaded.
 *
 * The meta page of such a stream only bounds the numbers that it has given out.
 * Only the postmaster knows that no more will be, and it cannot write WAL.  So
 * it leaves a file with the meta page as it should be, and the LSN of the real
 * one.  Loading a stream changes that LSN before any number is given out, so a
 * file that comes back, as from a backup, is not believed.  A file has no
 * event, and is not synced: without it, the bound holds as after a crash.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "format/meta.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufpage.h"
#include "storage/fd.h"
#include "storage/shutdown_state.h"

#define DIRECTORY PGSTAT_STAT_PERMANENT_DIRECTORY
#define PREFIX_FORMAT "stream_ring.%u."

static char *
path_of(Oid database, Oid relid)
{
	return psprintf(DIRECTORY "/" PREFIX_FORMAT "%u", database, relid);
}

/* For the postmaster, so it raises no error. */
void
shutdown_state_save(Oid database, Oid relid, XLogRecPtr meta_lsn,
					const StreamState *state)
{
	char *path = path_of(database, relid);
	int file = BasicOpenFile(path, O_WRONLY | O_CREAT | O_TRUNC | PG_BINARY);
	PGAlignedBlock page;
	int end;

	page_init(page.data, META_PAGE_NUMBER, NULL);
	PageSetLSN(page.data, meta_lsn);
	end = meta_encode(&state->hot, &state->cold, page.data);
	if (file < 0 || write(file, page.data, end) != end)
		ereport(LOG, (errcode_for_file_access(),
					  errmsg("could not write file \"%s\": %m", path)));
	if (file >= 0)
		close(file);
	pfree(path);
}

/* Replace what the meta page with that LSN has, if a file goes with it. */
void
shutdown_state_take(Oid relid, XLogRecPtr meta_lsn, StreamState *state)
{
	char *path = path_of(MyDatabaseId, relid);
	FILE *file = AllocateFile(path, PG_BINARY_R);
	PGAlignedBlock page = {0};
	StreamState saved;

	if (file == NULL)
		return;
	if (fread(page.data, 1, BLCKSZ, file) > 0 &&
		PageGetLSN(page.data) == meta_lsn && meta_decode(page.data, &saved))
	{
		*state = saved;
		state->cold.reserved_seq = state->hot.head.seq - 1;
	}
	FreeFile(file);
	unlink(path);
}

/* Raises no error. */
void
shutdown_state_forget_database(Oid database)
{
	char *prefix = psprintf(PREFIX_FORMAT, database);
	DIR *directory = AllocateDir(DIRECTORY);
	const struct dirent *entry;

	while ((entry = ReadDirExtended(directory, DIRECTORY, LOG)) != NULL)
		if (strncmp(entry->d_name, prefix, strlen(prefix)) == 0)
			unlink(psprintf(DIRECTORY "/%s", entry->d_name));
	FreeDir(directory);
}
