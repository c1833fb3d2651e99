/*
 * capture_table.h
 *	  capture_table and drop_capture.
 */
#ifndef SR_MIGRATION_CAPTURE_TABLE_H
#define SR_MIGRATION_CAPTURE_TABLE_H

#include "capture/catalog.h"

extern void capture_table_check(Oid relid);
extern CaptureTrigger *capture_table_find_trigger(Oid relid,
												  const char *stream);

#endif
