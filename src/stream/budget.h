/*
 * budget.h
 *	  What a stream reserves of the pool, and when.
 */
#ifndef SR_BUDGET_H
#define SR_BUDGET_H

#include "stream/stream.h"

extern int64 budget_chunks(const StreamSettings *settings);
extern bool budget_claim(Stream *stream);
extern void budget_release(StreamShared *shared,
						   const StreamSettings *settings);
extern void budget_require(Stream *stream);
extern void budget_check_role(Stream *stream);

#endif
