/*
 * waits.h
 *	  Waiting on behalf of an SQL function.
 */
#ifndef SR_WAITS_H
#define SR_WAITS_H

#include "nodes/nodes.h"
#include "stream/wait.h"

extern bool wait_before_read(Watch *watch, int64 usecs, const Node *caller);

#endif
