/*
 * restoring.h
 *	  Whether a dump is being restored into a stream.
 */
#ifndef SR_CATALOG_RESTORING_H
#define SR_CATALOG_RESTORING_H

#include "nodes/nodes.h"

typedef enum RestoreState
{
	RESTORE_OVER, /* something has been published, so none can begin */
	RESTORE_NONE, /* there was none, or its sessions have finished */
	RESTORE_RUNNING
} RestoreState;

extern RestoreState restoring_state(Oid relid);
extern bool restoring_by_this_command(Oid relid);
extern bool restoring_awaits_data(Oid relid);
extern bool restoring_may_go_on(Oid relid, bool until_end_of_dump);

extern void restoring_note_created(Oid relid);
extern void restoring_note_data(Oid relid);
extern void restoring_forget(Oid relid);

extern bool restoring_is_end_of_dump(const Node *statement);
extern void restoring_end_of_dump(void);
extern void restoring_view_refreshed(void);

#endif
