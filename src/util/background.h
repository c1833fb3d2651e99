/*
 * background.h
 *	  Starting background processes, and connecting them to a database.
 */
#ifndef SR_UTIL_BACKGROUND_H
#define SR_UTIL_BACKGROUND_H

#include "postmaster/bgworker.h"

/* How the backend_type of each of our processes begins. */
#define BACKGROUND_PREFIX "stream_ring "

extern void background_register(const char *job, const char *function);
extern BackgroundWorkerHandle *background_start(const char *job,
												const char *function,
												Datum arg);
extern bool background_has_ended(BackgroundWorkerHandle *handle);
extern int64 background_clock_ms(void);

extern bool background_can_connect(Oid database);
extern bool background_hold_extension(void);
extern void background_connect(Oid database);
extern void background_set(const char *name, const char *value);
extern void background_set_for_writing(void);
extern void background_take_signals(void);

#endif
