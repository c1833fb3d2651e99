/*
 * handle.h
 *	  Handling some events: claim, call, acknowledge.
 */
#ifndef SR_HANDLER_HANDLE_H
#define SR_HANDLER_HANDLE_H

#include "handler/roster.h"

extern bool handle_next(Job *job, Outcome *outcome);
extern void handle_interrupted(bool blame);

#endif
