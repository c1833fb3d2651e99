/*
 * early_stop.h
 *	  Keeping a query that stops early from acknowledging what it left unread.
 */
#ifndef SR_FUNCTIONS_EARLY_STOP_H
#define SR_FUNCTIONS_EARLY_STOP_H

#include "executor/execdesc.h"

/* A call of ExecutorRun. */
typedef struct QueryRun
{
	QueryDesc *query;
	uint64 count;			/* the most rows that it is to return; 0: all */
	struct QueryRun *outer; /* the one that it is part of, or NULL */
	int64 relayed; /* acknowledged events that its functions have returned */
} QueryRun;

extern void early_stop_enter(QueryRun *run, QueryDesc *query, uint64 count);
extern void early_stop_leave(const QueryRun *run);
extern void early_stop_count_rows(const QueryRun *run, ScanDirection direction);
extern void early_stop_check_query(const QueryDesc *query);
extern void early_stop_pre_commit(void);
extern void early_stop_roll_back(SubTransactionId id);
extern void early_stop_end_transaction(void);

extern int64 early_stop_limit(FunctionCallInfo fcinfo);
extern int64 early_stop_claim_limit(FunctionCallInfo fcinfo, int lease_columns);
extern void early_stop_acknowledged(FunctionCallInfo fcinfo,
									const char *consumer, int64 events);

#endif
