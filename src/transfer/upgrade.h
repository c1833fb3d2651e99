/*
 * upgrade.h
 *	  Serving a database of an earlier release until its extension is updated.
 */
#ifndef SR_TRANSFER_UPGRADE_H
#define SR_TRANSFER_UPGRADE_H

#include "nodes/plannodes.h"
#include "stream/ack_horizon.h"

extern void upgrade_check_function(Oid function);
extern PlannedStmt *upgrade_complete_grant(PlannedStmt *planned);
extern LowestAck upgrade_lowest_ack(StateCopy *copy, bool moved_here);

#endif
