/*
 * upkeep.h
 *	  Keeping a stream within its bounds, and its state settled.
 */
#ifndef SR_STREAM_UPKEEP_H
#define SR_STREAM_UPKEEP_H

#include "stream/ack_horizon.h"

extern void upkeep_stream(Stream *stream, bool wait);
extern void upkeep_evict(Stream *stream);
extern TransactionId upkeep_freeze(Stream *stream, TransactionId horizon);
extern int64 upkeep_save_head(Stream *stream);

/* For this folder alone. */
extern void upkeep_settle_doubts(Stream *stream, RangeSet *voided);
extern void upkeep_settle(Stream *stream, RangeSet *voided);
extern bool upkeep_lock_within_bounds(Stream *stream, bool wait);
extern TimestampTz upkeep_catch_up(Stream *stream, AckHorizon *horizon,
								   bool *exact);

#endif
