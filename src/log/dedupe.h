/*
 * dedupe.h
 *	  The window of recent dedupe ids.
 */
#ifndef SR_LOG_DEDUPE_H
#define SR_LOG_DEDUPE_H

#include "storage/lock.h"
#include "relation/open.h"

#define DedupeIdIsSet(id) ((id)->bytes[0] != 0)

typedef struct HashedId
{
	DedupeId id;
	uint32 hash;
} HashedId;

/* Entries before next need no second look while the index is that build. */
typedef struct IdCheck
{
	uint64 build; /* 0: none */
	int64 next;
} IdCheck;

/* The transaction that gave an id.  xid is invalid if it has none. */
typedef struct IdGiver
{
	TransactionId xid;
	VirtualTransactionId vxid;
} IdGiver;

typedef enum IdStatus
{
	ID_NEW,
	ID_SEEN,
	ID_IN_FLIGHT /* another transaction is committing it */
} IdStatus;

extern int64 dedupe_chunks_for(int64 dedupe_ids);
extern void dedupe_make_id(const char *text, size_t bytes, HashedId *made);

extern void dedupe_wait_for(const IdGiver *rival);

/* These need the append lock. */
extern void dedupe_prepare(Stream *stream, bool resize);
extern void dedupe_shrink(Stream *stream);
extern void dedupe_settle(Stream *stream);
extern TransactionId dedupe_oldest_xid(Stream *stream, TransactionId horizon);
extern IdCheck dedupe_check_point(Stream *stream);
extern void dedupe_prefetch(Stream *stream, const HashedId *ids, int count);
extern IdStatus dedupe_lookup(Stream *stream, const HashedId *id,
							  IdCheck checked, IdGiver *rival);
extern void dedupe_remember(Stream *stream, const HashedId *id,
							const IdGiver *giver);
extern void dedupe_retract(StreamShared *shared, VirtualTransactionId vxid);
extern void dedupe_log(Stream *stream, int64 first);
extern IdEntry *dedupe_collect(Stream *stream, int64 limit, IdWindow *state);

#endif
