/*
 * guard.h
 *	  Deciding which commands a stream's relation takes.
 */
#ifndef SR_DDL_GUARD_H
#define SR_DDL_GUARD_H

#include "nodes/plannodes.h"
#include "util/object_event.h"

/* What one command does to streams.  It starts out as zeroes. */
typedef struct StreamCommand
{
	bool may_create; /* it is a plain CREATE TABLE with the access method */
	List *options;	 /* of the stream that it is to create */
	bool from_dump;	 /* create_stream did not make up the command */
	Oid created;
	List *dropped;
	List *locked; /* the relations that LOCK TABLE names */
} StreamCommand;

extern PlannedStmt *guard_before(StreamCommand *command, PlannedStmt *planned);
extern void guard_object(StreamCommand *command, const ObjectEvent *event);
extern void guard_after(const StreamCommand *command);

#endif
