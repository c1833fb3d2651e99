/*
 * catalog.h
 *	  Capture triggers as pg_trigger has them.
 */
#ifndef SR_CAPTURE_CATALOG_H
#define SR_CAPTURE_CATALOG_H

#include "nodes/pg_list.h"
#include "utils/reltrigger.h"
#include "utils/snapshot.h"

/* The option that marks a trigger as capture_table's. */
#define OPTION_MANAGED "managed"

/* One of its triggers has this instead if it only stands for others. */
#define OPTION_DISTRIBUTED "distributed="

typedef struct CaptureTrigger
{
	Trigger trigger; /* its arguments are the stream's name, then options */
	Oid relid;
	Oid parent; /* the trigger that this is a partition's copy of, if any */
} CaptureTrigger;

extern Oid capture_function(void);
extern CaptureTrigger *capture_trigger_fetch(Oid oid, Snapshot snapshot);
extern CaptureTrigger *capture_trigger_top(CaptureTrigger *trigger,
										   Snapshot snapshot);
extern List *capture_triggers_of(Oid relid, Snapshot snapshot);
extern bool capture_has_the_only_internal_triggers(Oid relid);
extern bool capture_trigger_is_managed(const Trigger *trigger,
									   const char *stream);
extern bool capture_trigger_is_distributed(const Trigger *trigger);
extern bool capture_trigger_is_of_capture_table(const Trigger *trigger);
extern bool capture_trigger_depends_on(Oid trigger, Oid relid);
extern void capture_trigger_depend_on(Oid trigger, Oid relid);

#endif
