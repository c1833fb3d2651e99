/*
 * stream.h
 *	  What a backend has in hand while it uses a stream.
 */
#ifndef SR_STREAM_STREAM_H
#define SR_STREAM_STREAM_H

#include "access/transam.h"
#include "stream/registry.h"
#include "stream/settings.h"
#include "util/extension.h"
#include "util/wake.h"
#include "utils/rel.h"

#define EXTENSION_SCHEMA "stream_ring"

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
	struct StreamShared *shared; /* only stream/ looks inside */

	/*
	 * As last committed, whatever this transaction has altered.  They are
	 * brought up to date whenever the state is copied or locked.
	 */
	StreamSettings settings;
	uint32 settings_version;

	int64 own_trim; /* as far as this transaction takes it to be trimmed */
	bool standby;	/* in recovery: the state is the meta page's */
	bool skip_ring; /* read the journal even where the ring has a copy */
	bool saves_at_unlock; /* see stream_lock_to_save */
} Stream;

extern char *format_bytes(int64 bytes);
extern void stream_require_in_service(const Stream *stream);
extern void stream_watch(Stream *stream);
extern void stream_expect_settings(Stream *stream);
extern void stream_commit_settings(Oid relid, const StreamSettings *settings);
extern void stream_count(Stream *stream, Counter counter, int64 events);
extern void stream_refresh_settings(Stream *stream);

/* For this folder alone. */
extern void stream_lock(Stream *stream);
extern bool stream_try_lock(Stream *stream);
extern void stream_lock_to_save(Stream *stream);
extern void stream_unlock(Stream *stream);
extern void stream_save(Stream *stream);
extern LivePages stream_pages_in_use(Stream *stream);
extern void stream_flush(Stream *stream);

#endif
