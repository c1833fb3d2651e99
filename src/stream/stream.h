/*
 * stream.h
 *	  Opening a stream: its relation, settings and shared state together.
 */
#ifndef SR_STREAM_H
#define SR_STREAM_H

#include "access/transam.h"
#include "storage/lockdefs.h"
#include "stream/registry.h"
#include "stream/settings.h"
#include "utils/rel.h"

#define STREAM_SCHEMA "streams"
#define STREAM_ACCESS_METHOD "stream_ring"
#define EXTENSION_SCHEMA "stream_ring"

#define ERRCODE_STREAM_GAP MAKE_SQLSTATE('S', 'R', '0', '0', '1')
#define ERRCODE_UNKNOWN_POSITION MAKE_SQLSTATE('S', 'R', '0', '0', '2')
#define ERRCODE_STREAM_FULL MAKE_SQLSTATE('S', 'R', '0', '0', '3')
#define ERRCODE_POOL_EXHAUSTED MAKE_SQLSTATE('S', 'R', '0', '0', '4')
#define ERRCODE_LEASE_LOST MAKE_SQLSTATE('S', 'R', '0', '0', '5')

/* What the caller means to do, which decides the lock and the rights. */
typedef enum StreamAccess
{
	STREAM_READ,	/* takes SELECT */
	STREAM_PUBLISH, /* takes INSERT, and a transaction that may write */
	STREAM_CAPTURE, /* as STREAM_PUBLISH, but the caller vouches for rights */
	STREAM_OBSERVE, /* takes any right, or pg_monitor */
	STREAM_TRIM,	/* takes ownership; publishers and readers carry on */
	STREAM_ALTER	/* takes ownership; excludes everyone else */
} StreamAccess;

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

extern const struct TableAmRoutine *stream_table_am;

extern bool relation_is_stream(Relation rel);
extern bool relid_is_stream(Oid relid);
extern bool stream_permits(Oid relid, StreamAccess access, Oid role);
extern Oid stream_lookup(const char *name, StreamAccess access,
						 bool missing_ok);
extern void stream_keep_lock(Oid relid, LOCKMODE mode);

extern void stream_open(Stream *stream, const char *name, StreamAccess access);
extern void stream_open_locked(Stream *stream, Oid relid);

extern void stream_attach(Stream *stream, Relation rel);
extern bool stream_attach_for_vacuum(Stream *stream, Relation rel);
extern void stream_close(Stream *stream);
extern void stream_close_unlock(Stream *stream);
extern void stream_flush(Stream *stream);
extern void stream_free_dropped(void);

extern char *format_bytes(int64 bytes);

#endif
