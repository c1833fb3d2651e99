/*
 * restore_order.h
 *	  Making pg_restore load every partition before it creates a trigger.
 */
#ifndef SR_CAPTURE_RESTORE_ORDER_H
#define SR_CAPTURE_RESTORE_ORDER_H

#include "capture/catalog.h"

extern void restore_order_add(CaptureTrigger *clone);
extern void restore_order_before(const Node *statement);
extern void restore_order_trigger_dropped(Oid trigger);

#endif
