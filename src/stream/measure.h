/*
 * measure.h
 *	  Reading and feeding a stream's measurements.
 */
#ifndef SR_STREAM_MEASURE_H
#define SR_STREAM_MEASURE_H

#include "stream/stats.h"
#include "stream/stream.h"

/* What a stream has of the memory pool. */
typedef struct PoolUse
{
	int64 reserved_bytes;
	int64 ring_bytes;
	int64 dedupe_bytes;
} PoolUse;

extern Traffic measure_traffic(const Stream *stream);
extern Backlog measure_backlog(const Stream *stream);
extern Readers measure_readers(const Stream *stream);
extern PoolUse measure_pool_use(const Stream *stream);

extern void measure_note_ack(Stream *stream, uint32 consumer, int64 events,
							 int64 lag_after);
extern void measure_note_read(Stream *stream, int64 age_usecs);
extern void measure_note_gap(Stream *stream, const Range *gap, TimestampTz now);
extern void measure_close_period(Stream *stream, uint32 slowest, int64 backlog,
								 int64 pressure);
extern void measure_forget_readers(Stream *stream);

#endif
