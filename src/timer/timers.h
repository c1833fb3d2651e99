/*
 * timers.h
 *	  Events that wait to be published.
 */
#ifndef SR_TIMER_TIMERS_H
#define SR_TIMER_TIMERS_H

#include "catalog/table.h"
#include "read/filter.h"
#include "timer/alarm.h"

#define MAX_TIMER_ID_BYTES 1024

/* A row of _timer.  head.consumer is its id, which may be NULL. */
typedef struct Timer
{
	RowHead head;
	Place place;
	TimestampTz scheduled_at;
	int64 bytes; /* that it counts for */
	Oid owner;	 /* the role that scheduled it, which may be gone */
	bool restored;
	Datum key;
	Datum headers;
	Datum payload;
} Timer;

typedef struct TimerScan
{
	Tables tables;
	RowScan rows;
	Timer timer;
	RowState state;
} TimerScan;

/* How far the sum of a stream's timers may be from the truth. */
typedef enum Accuracy
{
	SUM_AT_MOST, /* it may include what prepared transactions have removed */
	SUM_EXACT,	 /* unless someone has changed the table by hand */
	SUM_RECENT	 /* and even then, the table was counted a moment ago */
} Accuracy;

extern const Table timer_table;

extern void timer_scan_begin(TimerScan *scan, Oid stream, Place from,
							 Snapshot snapshot);
extern bool timer_scan_next(TimerScan *scan);
extern void timer_scan_end(TimerScan *scan);
extern Event timer_event(const Timer *timer);
extern bool timer_remove(Stream *stream, Tables *tables, const Timer *timer,
						 bool wait);

extern bool timer_schedule(Stream *stream, Timer *timer, const Event *event,
						   bool replace);
extern bool timer_unschedule(Stream *stream, const char *id);

extern int64 timers_bytes(Stream *stream, Accuracy accuracy);
extern bool timers_in_doubt(const Stream *stream);
extern void timers_pre_prepare(void);
extern int64 timers_remove(Stream *stream, Filter *filter);
extern bool timers_exist(Oid stream);
extern void timers_forget(Oid stream);
extern void timers_review(Stream *stream, bool only_if_unknown);

#endif
