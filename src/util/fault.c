/*
 * fault.c
 *	  Points at which a test build can be made to fail.
 *
 * With stream_ring.fault_countdown set to n, the nth point that the backend
 * passes takes stream_ring.fault_action.  stream_ring.fault_point limits the
 * count to points of one name.  Other builds have none of this.
 */
#include "postgres.h"

#include "util/fault.h"

#ifdef STREAM_RING_FAULTS

#include <signal.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/fmgrprotos.h"
#include "utils/guc.h"

typedef enum FaultAction
{
	FAULT_ERROR,
	FAULT_FATAL,
	FAULT_CRASH, /* flush the WAL, so that recovery meets the half-done work */
	FAULT_HOLD	 /* wait for advisory lock 0; under an LWLock, with no cancel */
} FaultAction;

static const struct config_enum_entry fault_actions[] = {
	{"error", FAULT_ERROR, false},
	{"fatal", FAULT_FATAL, false},
	{"crash", FAULT_CRASH, false},
	{"hold", FAULT_HOLD, false},
	{NULL, 0, false}};

static bool forget_boards;
static char *fault_name;
static int fault_countdown;
static int fault_action;
static int points_left;

static void
assign_countdown(int value, void *extra)
{
	points_left = value;
}

void
fault_define_settings(void)
{
	DefineCustomStringVariable(
		"stream_ring.fault_point",
		"Names the fault points to count; empty counts all.", NULL, &fault_name,
		"", PGC_SUSET, GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
	DefineCustomIntVariable("stream_ring.fault_countdown",
							"Fails the nth fault point from now; 0 fails none.",
							NULL, &fault_countdown, 0, 0, PG_INT32_MAX,
							PGC_SUSET, GUC_NOT_IN_SAMPLE, NULL,
							assign_countdown, NULL);
	DefineCustomEnumVariable("stream_ring.fault_action",
							 "Sets how a fault point fails.", NULL,
							 &fault_action, FAULT_ERROR, fault_actions,
							 PGC_SUSET, GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
	DefineCustomBoolVariable("stream_ring.forget_boards",
							 "Makes each call load its consumer's board anew.",
							 NULL, &forget_boards, false, PGC_USERSET,
							 GUC_NOT_IN_SAMPLE, NULL, NULL, NULL);
}

bool
fault_forgets_boards(void)
{
	return forget_boards;
}

void
fault_point(const char *name)
{
	if (points_left == 0 ||
		(fault_name[0] != '\0' && strcmp(fault_name, name) != 0) ||
		--points_left > 0)
		return;

	if (fault_action == FAULT_HOLD)
		DirectFunctionCall1(pg_advisory_xact_lock_shared_int8,
							Int64GetDatum(0));
	else if (fault_action == FAULT_CRASH)
	{
		XLogFlush(XactLastRecEnd);
		kill(MyProcPid, SIGKILL);
	}
	else
		ereport(fault_action == FAULT_FATAL ? FATAL : ERROR,
				(errmsg("fault at point \"%s\"", name)));
}

#endif
