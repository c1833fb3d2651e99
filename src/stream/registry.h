/*
 * registry.h
 *	  The table of streams in shared memory.
 */
#ifndef SR_STREAM_REGISTRY_H
#define SR_STREAM_REGISTRY_H

#include "nodes/pg_list.h"
#include "stream/handles.h"

struct StreamShared;

extern int registry_max_streams;
extern int registry_role_share_percent;

extern void registry_request_shmem(void);
extern void registry_init_shmem(void);
extern bool registry_available(void);
extern void registry_require(void);

extern struct StreamShared *registry_find(Oid relid);
extern int registry_number(const struct StreamShared *shared);
extern int registry_number_of(StreamKey key);
extern struct StreamShared *registry_enter(Oid relid, Oid owner);
extern struct StreamShared *registry_private(void);
extern void registry_remove(StreamKey key);
extern void registry_remove_database(Oid database);
extern List *registry_list(Oid database);
extern int registry_count(void);
extern bool registry_watch(StreamKey key, int *slot, bool *exists);
extern void registry_visit(StreamKey key,
						   void (*visitor)(struct StreamShared *, const void *),
						   const void *arg);

extern bool registry_reserve(struct StreamShared *shared, int64 chunks);
extern void registry_role_usage(Oid role, int64 *chunks, int *streams);

#endif
