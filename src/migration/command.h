/*
 * command.h
 *	  What a utility command has touched that capture may care about.
 */
#ifndef SR_MIGRATION_COMMAND_H
#define SR_MIGRATION_COMMAND_H

#include "nodes/plannodes.h"
#include "util/object_event.h"

extern PlannedStmt *command_spare_internal_triggers(PlannedStmt *planned);
extern bool command_may_migrate(const Node *statement, bool is_subcommand);
extern void command_run(void (*work)(void *), void *arg, const Node *statement);
extern void command_object(const ObjectEvent *event);
extern void command_committed(void);

#endif
