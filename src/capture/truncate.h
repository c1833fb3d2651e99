/*
 * truncate.h
 *	  Capturing TRUNCATE.
 */
#ifndef SR_CAPTURE_TRUNCATE_H
#define SR_CAPTURE_TRUNCATE_H

#include "capture/catalog.h"
#include "capture/plan.h"
#include "commands/trigger.h"
#include "stream/stream.h"

extern void truncate_trigger_add(const CaptureTrigger *row_trigger);
extern const Trigger *truncate_row_trigger(const TriggerData *data);
extern void capture_truncate(Stream *stream, const CapturePlan *plan,
							 Relation rel);
extern void truncate_end_transaction(void);

#endif
