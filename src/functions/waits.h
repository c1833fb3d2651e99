/*
 * waits.h
 *	  Waiting on behalf of an SQL function.
 */
#ifndef SR_FUNCTIONS_WAITS_H
#define SR_FUNCTIONS_WAITS_H

#include "functions/sleep.h"
#include "nodes/nodes.h"

extern bool wait_before_read(Watch *watch, int64 usecs, const Node *caller);

#endif
