/*
 * fire.h
 *	  Publishing the timers that are due.
 */
#ifndef SR_TIMER_FIRE_H
#define SR_TIMER_FIRE_H

#include "timer/timers.h"

/* Why a timer that is due has not been published. */
typedef enum Holdup
{
	HOLDUP_NONE,
	HOLDUP_MOVE,
	HOLDUP_RESTORE,
	HOLDUP_FULL,
	HOLDUP_TOO_LARGE,
	HOLDUP_LOCKED
} Holdup;

extern void fire_due(Stream *stream);
extern int64 fire_now(Stream *stream, TimestampTz through);
extern TimestampTz fire_overdue_since(Stream *stream, Holdup *holdup);

#endif
