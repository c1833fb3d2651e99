/*
 * visit.h
 *	  Looking at one stream among many.
 */
#ifndef SR_RELATION_VISIT_H
#define SR_RELATION_VISIT_H

#include "relation/open.h"

typedef void (*Visitor)(Stream *stream, void *arg);

extern bool visit_stream(Oid relid, bool wait, Visitor visitor, void *arg);

#endif
