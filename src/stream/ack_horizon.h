/*
 * ack_horizon.h
 *	  How far every consumer of a stream has acknowledged.
 */
#ifndef SR_STREAM_ACK_HORIZON_H
#define SR_STREAM_ACK_HORIZON_H

#include "stream/state_copy.h"

/* Where the consumers of a stream are.  PG_INT64_MAX stands for no position. */
typedef struct LowestAck
{
	int64 position;		/* the lowest of any consumer, committed or not */
	int64 uncommitted;	/* the lowest that another transaction is writing */
	const char *name;	/* of the consumer at position */
	bool any_committed; /* a consumer would remain after a rollback */
} LowestAck;

/*
 * The one question that this folder asks of those above it.  moved_here says
 * that the current transaction has changed a consumer of the stream.
 */
extern LowestAck (*ack_horizon_find_lowest)(StateCopy *copy, bool moved_here);

extern bool ack_horizon_cached(Stream *stream, AckHorizon *horizon,
							   TimestampTz now);
extern AckHorizon ack_horizon_get(Stream *stream);
extern const char *ack_horizon_slowest(Stream *stream, Lag *lag);

extern void ack_horizon_moving(Stream *stream, int64 old_seq, bool beyond_ack);
extern void ack_horizon_removing(Oid relid, int64 old_seq);
extern void ack_horizon_lower(Stream *stream);
extern void ack_horizon_pre_prepare(void);
extern void ack_horizon_end_transaction(void);
extern void ack_horizon_after_locks(void);
extern void copy_take_for_reading(StateCopy *copy, Stream *stream);
extern bool ack_horizon_leaves_room(Stream *stream, Space needed);

#endif
