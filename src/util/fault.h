/*
 * fault.h
 *	  Points at which a test build can be made to fail.
 */
#ifndef SR_UTIL_FAULT_H
#define SR_UTIL_FAULT_H

#ifdef STREAM_RING_FAULTS
extern void fault_define_settings(void);
extern void fault_point(const char *name);
#define FAULT_POINT(name) fault_point(name)
#else
#define fault_define_settings() ((void) 0)
#define FAULT_POINT(name) ((void) 0)
#endif

#endif
