/*
 * pending.h
 *	  Events that the current transaction has published but not committed.
 */
#ifndef SR_PENDING_H
#define SR_PENDING_H

#include "storage/page.h"
#include "stream/dedupe.h"
#include "stream/stage.h"
#include "stream/stream.h"

extern int pending_publish(Stream *stream, const Event *events,
						   const HashedId *ids, int count);
extern void pending_capture(Stream *stream, const Event *event);
extern bool pending_has_room_for(Stream *stream, const Event *event);
extern void pending_publish_undroppable(Stream *stream, const Event *event);
extern void pending_restore(Stream *stream, const Event *event, int64 seq,
							TimestampTz published_at);

extern bool pending_exists(Oid relid);
extern List *pending_close(void);
extern void pending_end_subtransaction(bool commit);
extern void pending_forget(void);

#endif
