/*
 * repair.h
 *	  Keeping a capture trigger as it was meant, through a migration.
 */
#ifndef SR_FOLLOW_REPAIR_H
#define SR_FOLLOW_REPAIR_H

#include "capture/catalog.h"
#include "follow/shape.h"

extern void repair_trigger(const CaptureTrigger *trigger,
						   const TableShape *before, const TableShape *after);

#endif
