/*
 * repair.h
 *	  Keeping a capture trigger as it was meant, through a migration.
 */
#ifndef SR_FOLLOW_REPAIR_H
#define SR_FOLLOW_REPAIR_H

#include "capture/catalog.h"

extern void repair_column(Oid relid, int attnum, bool dropped);
extern void repair_trigger(const CaptureTrigger *trigger);

#endif
