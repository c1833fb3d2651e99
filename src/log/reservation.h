/*
 * reservation.h
 *	  What a stream reserves of the pool, and when.
 */
#ifndef SR_LOG_RESERVATION_H
#define SR_LOG_RESERVATION_H

#include "relation/open.h"

extern int64 reservation_chunks(const StreamSettings *settings);
extern bool reservation_claim(Stream *stream);
extern void reservation_release(StreamShared *shared,
								const StreamSettings *settings);
extern void reservation_require(Stream *stream);
extern void reservation_check_role(Stream *stream);

#endif
