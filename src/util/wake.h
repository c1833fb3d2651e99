/*
 * wake.h
 *	  Waking backends that wait, without a herd.
 */
#ifndef SR_UTIL_WAKE_H
#define SR_UTIL_WAKE_H

#include "port/atomics.h"

extern void wake_request_shmem(void);
extern void wake_init_shmem(void);

/* A set of backends is this many words, one bit for each. */
extern int wake_set_words(void);

extern bool wake_is_watching(pg_atomic_uint64 *set);
extern void wake_only_for(const uint32 *labels, int count);
extern bool wake_watch(pg_atomic_uint64 *set);
extern void wake_matching(pg_atomic_uint64 *set, const uint32 *labels,
						  int64 count);
extern void wake_all(pg_atomic_uint64 *set);
extern bool wake_nap(long milliseconds);

extern void wake_join_queue(uint64 queue);
extern bool wake_is_first(void);
extern void wake_leave_queue(void);

#endif
