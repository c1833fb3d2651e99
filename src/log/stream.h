/*
 * stream.h
 *	  What a backend has in hand while it uses a stream.
 */
#ifndef SR_LOG_STREAM_H
#define SR_LOG_STREAM_H

#include "access/transam.h"
#include "log/registry.h"
#include "log/settings.h"
#include "utils/rel.h"

#define STREAM_SCHEMA "streams"
#define STREAM_ACCESS_METHOD "stream_ring"
#define EXTENSION_SCHEMA "stream_ring"
#define INTERNAL_SCHEMA "stream_ring_internal"

#define ERRCODE_STREAM_GAP MAKE_SQLSTATE('S', 'R', '0', '0', '1')
#define ERRCODE_UNKNOWN_POSITION MAKE_SQLSTATE('S', 'R', '0', '0', '2')
#define ERRCODE_STREAM_FULL MAKE_SQLSTATE('S', 'R', '0', '0', '3')
#define ERRCODE_POOL_EXHAUSTED MAKE_SQLSTATE('S', 'R', '0', '0', '4')
#define ERRCODE_LEASE_LOST MAKE_SQLSTATE('S', 'R', '0', '0', '5')

/* An open stream.  Lives on the caller's stack; an error needs no close. */
typedef struct Stream
{
	Relation rel;
	Oid relid;
	char name[NAMEDATALEN];
	StreamSettings settings;
	StreamShared *shared;
	bool standby;	/* in recovery: the state is the meta page's */
	bool skip_ring; /* read the journal even where the ring has a copy */
	bool skip_ids;	/* read no dedupe id, since a rewrite discards them */
} Stream;

extern char *format_bytes(int64 bytes);
extern void stream_watch(Stream *stream);

#endif
