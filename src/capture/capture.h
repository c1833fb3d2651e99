/*
 * capture.h
 *	  What the rest of the extension needs of the capture trigger.
 */
#ifndef SR_CAPTURE_CAPTURE_H
#define SR_CAPTURE_CAPTURE_H

extern void capture_trigger_created(Oid trigger_oid);
extern void capture_check_readable(Oid relid);

#endif
