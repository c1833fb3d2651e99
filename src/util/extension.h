/*
 * extension.h
 *	  Whether a database's SQL objects are those that this library expects.
 */
#ifndef SR_UTIL_EXTENSION_H
#define SR_UTIL_EXTENSION_H

#define EXTENSION_NAME "stream_ring"
#define EXTENSION_VERSION "1.2.0"

extern bool extension_is_outdated(void);
extern bool extension_is_at_1_0(void);
extern void extension_require_current(void);

#endif
