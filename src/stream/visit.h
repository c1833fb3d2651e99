/*
 * visit.h
 *	  Looking at one stream among many.
 */
#ifndef SR_VISIT_H
#define SR_VISIT_H

#include "stream/stream.h"

typedef void (*Visitor)(Stream *stream, void *arg);

extern bool visit_stream(Oid relid, bool wait, Visitor visitor, void *arg);

#endif
