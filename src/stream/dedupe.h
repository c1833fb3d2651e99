/*
 * dedupe.h
 *	  The window of recent dedupe ids.
 */
#ifndef SR_DEDUPE_H
#define SR_DEDUPE_H

#include "stream/stream.h"

#define DedupeIdIsSet(id) ((id)->bytes[0] != 0)

typedef enum IdStatus
{
	ID_NEW,
	ID_SEEN,
	ID_IN_FLIGHT /* another transaction is committing it */
} IdStatus;

extern int64 dedupe_chunks_for(int64 dedupe_ids);
extern void dedupe_make_id(const char *text, size_t bytes, DedupeId *id);
extern uint32 dedupe_hash(const DedupeId *id);

/* These need the append lock. */
extern void dedupe_prepare(Stream *stream, bool resize);
extern void dedupe_settle(Stream *stream);
extern TransactionId dedupe_oldest_xid(Stream *stream, TransactionId horizon);
extern void dedupe_prefetch(Stream *stream, const uint32 *hashes, int count);
extern IdStatus dedupe_lookup(Stream *stream, const DedupeId *id, uint32 hash,
							  TransactionId *xid);
extern void dedupe_remember(Stream *stream, const DedupeId *id, uint32 hash,
							TransactionId xid);
extern void dedupe_log(Stream *stream, int64 first);
extern IdEntry *dedupe_collect(Stream *stream, int64 limit, IdWindow *window);

#endif
