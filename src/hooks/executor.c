/*
 * executor.c
 *	  What happens around the execution of each query.
 */
#include "postgres.h"

#include "capture/statement.h"
#include "functions/early_stop.h"
#include "hooks/hooks.h"
#include "util/compat.h"

static ExecutorRun_hook_type next_run;
static ExecutorFinish_hook_type next_finish;

static void
executor_run(QueryDesc *query, ScanDirection direction,
			 uint64 count COMPAT_RUN_ONCE_PARAMETER)
{
	QueryRun run;

	early_stop_enter(&run, query, count);
	PG_TRY();
	{
		next_run(query, direction, count COMPAT_RUN_ONCE);
	}
	PG_FINALLY();
	{
		early_stop_leave(&run);
	}
	PG_END_TRY();
	early_stop_count_rows(&run, direction);
}

static void
executor_finish(QueryDesc *query)
{
	early_stop_check_query(query);
	statement_finish(query, next_finish);
}

void
executor_install_hooks(void)
{
	next_run = ExecutorRun_hook ? ExecutorRun_hook : standard_ExecutorRun;
	ExecutorRun_hook = executor_run;
	next_finish =
		ExecutorFinish_hook ? ExecutorFinish_hook : standard_ExecutorFinish;
	ExecutorFinish_hook = executor_finish;
}
