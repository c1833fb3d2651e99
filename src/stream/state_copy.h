/*
 * state_copy.h
 *	  A private copy of a stream's window, with its bounds applied.
 */
#ifndef SR_STREAM_STATE_COPY_H
#define SR_STREAM_STATE_COPY_H

#include "stream/settle.h"
#include "stream/store.h"

typedef struct StateCopy
{
	Stream *stream;
	AckHorizon horizon;
	int64 own_trim; /* applied besides the committed one */
	TimestampTz now;
	int64 committed_seq;
	StreamState state;
	int refreshes;

	/*
	 * Where reading stops for now.  copy_find_end sets these, and a refresh of
	 * the copy outdates them, so ask copy_last_seq or copy_end.
	 */
	bool end_known;
	Mark end;
	int64 last_seq;
	TransactionId blocking_xid; /* of the commit in flight at the end, if any */
} StateCopy;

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
	Range voids; /* the void events from there to the end */
} Lag;

/* The horizon of a stream whose slowest consumer has that lag. */
#define LagHorizon(lag) ((AckHorizon){true, (lag)->batch, (lag)->voids})

extern void copy_take(StateCopy *copy, Stream *stream,
					  const AckHorizon *horizon);
extern Fate copy_batch_fate(StateCopy *copy, const Batch *batch);
extern void copy_refresh(StateCopy *copy);
extern void copy_find_end(StateCopy *copy);
extern int64 copy_last_seq(StateCopy *copy);
extern Mark copy_end(StateCopy *copy);
extern void copy_seek(StateCopy *copy, SeekKey key, int64 target, Found *found);
extern int64 copy_position_before(const StateCopy *copy, const Lag *lag);
extern int64 copy_earliest(StateCopy *copy);
extern int64 copy_position_since(StateCopy *copy, TimestampTz since);
extern void copy_check_position(StateCopy *copy, int64 after_seq);
extern void copy_check_destination(StateCopy *copy, int64 seq);
extern int64 copy_used(const StateCopy *copy, int64 first, int64 last);
extern void copy_measure(StateCopy *copy, int64 after_seq, Lag *lag);
extern int64 copy_missing(StateCopy *copy, int64 after_seq, int64 seq);

#endif
