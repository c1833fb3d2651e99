/*
 * restoring.h
 *	  Whether a dump is being restored into a stream.
 */
#ifndef SR_CATALOG_RESTORING_H
#define SR_CATALOG_RESTORING_H

#include "nodes/nodes.h"

typedef enum RestoreState
{
	RESTORE_NONE,	 /* there was none, or it has ended */
	RESTORE_STOPPED, /* its sessions have gone, and its dump marks no end */
	RESTORE_RUNNING	 /* or it has been cut off */
} RestoreState;

extern RestoreState restoring_state(Oid relid);
extern bool restoring_is_possible(Oid relid);
extern bool restoring_awaits_data(Oid relid);

extern void restoring_note_created(Oid relid);
extern void restoring_note_events(Oid relid);
extern void restoring_note_saved_state(Oid relid, bool marks_end);
extern void restoring_finish(Oid relid);

extern bool restoring_is_end_of_dump(const Node *statement);
extern void restoring_end_of_dump(void);
extern void restoring_view_refreshed(void);

#endif
