/*
 * scope.h
 *	  Which values of their headers the rows that meet a condition can have.
 */
#ifndef SR_CAPTURE_SCOPE_H
#define SR_CAPTURE_SCOPE_H

#include "capture/plan.h"
#include "utils/jsonb.h"

extern Jsonb *scope_of_condition(const CapturePlan *plan, Relation rel,
								 Node *condition);

#endif
