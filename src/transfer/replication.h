/*
 * replication.h
 *	  Streams under logical replication, which cannot carry them.
 */
#ifndef SR_TRANSFER_REPLICATION_H
#define SR_TRANSFER_REPLICATION_H

#include "nodes/plannodes.h"

/* What one command means for subscriptions.  It starts out as zeroes. */
typedef struct ReplicationCommand
{
	const char *subscription; /* that it creates or alters */
	List *streams;			  /* that were subscribed before it */
} ReplicationCommand;

extern PlannedStmt *replication_before(ReplicationCommand *command,
									   PlannedStmt *planned);
extern void replication_after(const ReplicationCommand *command);

#endif
