/*
 * make_way.h
 *	  Leaving a database that a command needs to itself.
 */
#ifndef SR_WORKER_MAKE_WAY_H
#define SR_WORKER_MAKE_WAY_H

#include "nodes/nodes.h"

extern void make_way_for(const Node *statement);

#endif
