/*
 * mend_trigger.h
 *	  Keeping a capture trigger as it was meant, through a migration.
 */
#ifndef SR_MIGRATION_MEND_TRIGGER_H
#define SR_MIGRATION_MEND_TRIGGER_H

#include "capture/catalog.h"

extern void mend_trigger_column(Oid relid, int attnum, bool dropped);
extern void mend_trigger(const CaptureTrigger *trigger);

#endif
