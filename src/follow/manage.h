/*
 * manage.h
 *	  capture_table and drop_capture.
 */
#ifndef SR_FOLLOW_MANAGE_H
#define SR_FOLLOW_MANAGE_H

#include "capture/catalog.h"

extern void manage_check_table(Oid relid);
extern CaptureTrigger *manage_find_trigger(Oid relid, const char *stream);

#endif
