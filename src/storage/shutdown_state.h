/*
 * shutdown_state.h
 *	  A memory-only stream's state, from a clean shutdown until it is loaded.
 */
#ifndef SR_STORAGE_SHUTDOWN_STATE_H
#define SR_STORAGE_SHUTDOWN_STATE_H

#include "access/xlogdefs.h"
#include "format/state.h"

extern void shutdown_state_save(Oid database, Oid relid, XLogRecPtr meta_lsn,
								const StreamState *state);
extern void shutdown_state_take(Oid relid, XLogRecPtr meta_lsn,
								StreamState *state);
extern void shutdown_state_forget_database(Oid database);

#endif
