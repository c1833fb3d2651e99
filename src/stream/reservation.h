/*
 * reservation.h
 *	  What a stream reserves of the pool, and when.
 */
#ifndef SR_STREAM_RESERVATION_H
#define SR_STREAM_RESERVATION_H

#include "stream/stream.h"

extern bool reservation_claim(Stream *stream);
extern void reservation_require(Stream *stream);
extern bool reservation_promise(Stream *stream, const StreamSettings *settings,
								Reservation *before);
extern void reservation_reset_promise(Oid relid, Reservation promised);
extern void reservation_report_no_room(Stream *stream,
									   const StreamSettings *settings);
extern void reservation_check_role(Stream *stream,
								   const StreamSettings *settings);
extern Oid reservation_payer_of_copies(void);
extern bool reservation_role_has_slot(Oid role);

/* For this folder alone. */
extern bool reservation_adjust(struct StreamShared *shared);
extern void reservation_require_more(Stream *stream, int64 chunks);

#endif
