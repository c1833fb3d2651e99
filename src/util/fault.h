/*
 * fault.h
 *	  Points at which a test build can be made to fail.
 */
#ifndef SR_UTIL_FAULT_H
#define SR_UTIL_FAULT_H

#ifdef STREAM_RING_FAULTS
extern void fault_define_settings(void);
extern void fault_point(const char *name);
extern bool fault_forgets_boards(void);
#define FAULT_POINT(name) fault_point(name)
#else
#define fault_define_settings() ((void) 0)
#define fault_forgets_boards() false
#define FAULT_POINT(name) ((void) 0)
#endif

#endif
