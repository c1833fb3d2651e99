/*
 * upkeep.h
 *	  Keeping a stream within its bounds while nobody publishes.
 */
#ifndef SR_LOG_UPKEEP_H
#define SR_LOG_UPKEEP_H

#include "log/state_copy.h"

extern void copy_take_for_reading(StateCopy *copy, Stream *stream);
extern void upkeep_stream(Stream *stream, bool wait);
extern TransactionId upkeep_freeze(Stream *stream, TransactionId horizon);
extern void upkeep_rewrite(Stream *stream, Relation to);

#endif
