/*
 * consumer_ddl.h
 *	  What the server's own commands do to consumers.
 */
#ifndef SR_DDL_CONSUMER_DDL_H
#define SR_DDL_CONSUMER_DDL_H

#include "nodes/plannodes.h"
#include "util/object_event.h"

/* What one command means for consumers.  It starts out as zeroes. */
typedef struct ConsumerCommand
{
	Node *statement;
	bool restricts_drop; /* it is a drop that was not told to CASCADE */
	bool rewrites_function;

	/* If it may change owners: all consumers, and their handlers' owners. */
	List *defs;
	List *authors;
} ConsumerCommand;

extern PlannedStmt *consumer_ddl_before(ConsumerCommand *command,
										PlannedStmt *planned);
extern void consumer_ddl_object(const ConsumerCommand *command,
								const ObjectEvent *event);
extern void consumer_ddl_after(const ConsumerCommand *command);

#endif
