/*
 * upkeep.h
 *	  Keeping a stream within its bounds while nobody publishes.
 */
#ifndef SR_UPKEEP_H
#define SR_UPKEEP_H

#include "stream/view.h"

extern void upkeep_view(View *view, Stream *stream);
extern void upkeep_stream(Stream *stream, bool wait);
extern TransactionId upkeep_freeze(Stream *stream, TransactionId horizon);
extern void upkeep_rewrite(Stream *stream, Relation to);

#endif
