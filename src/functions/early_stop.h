/*
 * early_stop.h
 *	  Keeping a query that stops early from acknowledging what it left unread.
 */
#ifndef SR_FUNCTIONS_EARLY_STOP_H
#define SR_FUNCTIONS_EARLY_STOP_H

#include "fmgr.h"

extern void early_stop_install_hooks(void);
extern int64 early_stop_limit(FunctionCallInfo fcinfo);
extern int64 early_stop_claim_limit(FunctionCallInfo fcinfo, int lease_columns);
extern void early_stop_acknowledged(FunctionCallInfo fcinfo,
									const char *consumer, int64 events);

#endif
