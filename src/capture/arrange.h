/*
 * arrange.h
 *	  Putting a transaction's events in an order that reproduces its tables.
 */
#ifndef SR_CAPTURE_ARRANGE_H
#define SR_CAPTURE_ARRANGE_H

#include "publish/pending.h"

extern void arrange_changes(Stream *stream, PendingCursor *in,
							PendingEvents *out);

#endif
