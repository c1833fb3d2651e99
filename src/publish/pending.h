/*
 * pending.h
 *	  Events that the current transaction has published but not committed.
 */
#ifndef SR_PUBLISH_PENDING_H
#define SR_PUBLISH_PENDING_H

#include "format/page.h"
#include "log/dedupe.h"
#include "publish/stage.h"
#include "relation/open.h"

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
