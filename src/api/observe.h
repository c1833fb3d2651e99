/*
 * observe.h
 *	  What the functions behind the views have in common.
 */
#ifndef SR_OBSERVE_H
#define SR_OBSERVE_H

#include "api/args.h"
#include "stream/view.h"

typedef void (*RowMaker)(Output *result, View *view);

extern Datum observe(FunctionCallInfo fcinfo, RowMaker make_rows);
extern Traffic observe_traffic(const Stream *stream);

#endif
