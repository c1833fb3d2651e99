/*
 * view.h
 *	  A private copy of a stream's window, with its bounds applied.
 */
#ifndef SR_VIEW_H
#define SR_VIEW_H

#include "stream/store.h"

typedef struct View
{
	Stream *stream;
	Floor floor;
	TimestampTz now;
	int64 committed_seq;
	Window window;
	int refreshes;

	/* Where reading stops for now; set by view_find_end. */
	bool end_known;
	Mark end;
	int64 last_seq;
	int blocking_pid; /* of the commit in flight at the end, or 0 */
} View;

/* What lies between a position and the end. */
typedef struct Lag
{
	int64 events; /* that can still be read */
	int64 bytes;
	int64 lost;

	/* The first of those events, and the start of its batch; or the end. */
	int64 first_seq;
	TimestampTz first_time;
	Mark batch;
} Lag;

extern void view_take(View *view, Stream *stream, const Floor *floor);
extern void view_refresh(View *view);
extern void view_find_end(View *view);
extern void view_seek(View *view, SeekKey key, int64 target, Found *found);
extern int64 view_position_before(const View *view, const Lag *lag);
extern int64 view_earliest(View *view);
extern int64 view_position_since(View *view, TimestampTz since);
extern void view_check_position(View *view, int64 after_seq);
extern void view_check_destination(View *view, int64 seq);
extern void view_measure(View *view, int64 after_seq, Lag *lag);

#endif
