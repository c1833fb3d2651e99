/*
 * observe.h
 *	  What the functions behind the views have in common.
 */
#ifndef SR_MONITOR_OBSERVE_H
#define SR_MONITOR_OBSERVE_H

#include "stream/measure.h"
#include "stream/state_copy.h"
#include "value/args.h"

typedef void (*RowMaker)(Output *result, StateCopy *copy);

extern Datum observe(FunctionCallInfo fcinfo, RowMaker make_rows);

#endif
