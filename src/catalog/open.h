/*
 * open.h
 *	  Opening a stream: its relation, settings and shared state together.
 */
#ifndef SR_CATALOG_OPEN_H
#define SR_CATALOG_OPEN_H

#include "storage/lockdefs.h"
#include "stream/stream.h"

/*
 * What the caller means to do, which decides the lock and the rights.  Those
 * from STREAM_TRIM on take ownership.
 */
typedef enum StreamAccess
{
	STREAM_READ,	 /* takes SELECT */
	STREAM_PUBLISH,	 /* takes INSERT, and a transaction that may write */
	STREAM_CAPTURE,	 /* as STREAM_PUBLISH, but the caller vouches for rights */
	STREAM_OBSERVE,	 /* takes any right, or pg_monitor */
	STREAM_TRIM,	 /* as STREAM_ALTER, but audited as a DELETE */
	STREAM_ALTER,	 /* takes ownership; publishers and readers carry on */
	STREAM_EXCLUSIVE /* takes ownership; excludes everyone else */
} StreamAccess;

extern const struct TableAmRoutine *stream_table_am;

extern bool relation_is_stream(Relation rel);
extern bool relid_is_stream(Oid relid);
extern Oid relid_owner(Oid relid);
extern bool stream_permits(Oid relid, StreamAccess access, Oid role);
extern void stream_check_access(const char *name, Oid relid,
								StreamAccess access);
extern Oid stream_lookup(const char *name, StreamAccess access,
						 bool missing_ok);
extern void stream_keep_lock(Oid relid, LOCKMODE mode);

extern void stream_open(Stream *stream, const char *name, StreamAccess access);
extern void stream_open_locked(Stream *stream, Oid relid);

extern void stream_attach(Stream *stream, Relation rel);
extern bool stream_attach_for_vacuum(Stream *stream, Relation rel);
extern void stream_close(Stream *stream);
extern void stream_close_unlock(Stream *stream);
extern void stream_free_dropped(void);

#endif
