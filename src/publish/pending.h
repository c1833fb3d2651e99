/*
 * pending.h
 *	  Events that the current transaction has published but not committed.
 */
#ifndef SR_PUBLISH_PENDING_H
#define SR_PUBLISH_PENDING_H

#include "catalog/open.h"
#include "publish/pending_events.h"
#include "stream/dedupe.h"

/*
 * Reads a stream's pending events, and adds them to out in their final order.
 */
typedef void (*PendingArranger)(Stream *stream, PendingCursor *in,
								PendingEvents *out);

/* Is told that an optional event about a table could not be stored. */
typedef void (*LossReporter)(Oid stream, Oid table);

extern int pending_publish(Stream *stream, Event *events, const HashedId *ids,
						   int count);
extern void pending_add(Stream *stream, const Event *event, const void *note,
						int note_bytes);
extern void pending_capture(Stream *stream, const Event *event,
							const void *note, int note_bytes);
extern void pending_make_optional(Stream *stream, Oid table,
								  LossReporter report);
extern void pending_arrange_with(Stream *stream, PendingArranger arranger);
extern void pending_check_limits(Stream *stream, const Event *event);
extern void pending_check_size(Stream *stream, const Event *event);
extern bool pending_has_room_for(Stream *stream, const Event *event);
extern void pending_publish_undroppable(Stream *stream, const Event *event);
extern void pending_restore(Stream *stream, const StoredEvent *stored);
extern void pending_list(Stream *stream,
						 void (*emit)(void *sink, const Event *event,
									  bool last),
						 void *sink);
extern int64 pending_erase(Stream *stream,
						   bool (*is_meant)(void *arg, const Event *event),
						   void *arg, bool keep_key);
extern void pending_discard(Stream *stream);

extern void pending_check_prepare(void);
extern void pending_hand_over(void);
extern void pending_end_subtransaction(bool commit);
extern void pending_forget(void);

#endif
