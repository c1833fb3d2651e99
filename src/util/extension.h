/*
 * extension.h
 *	  Whether a database's SQL objects are those that this library expects.
 */
#ifndef SR_UTIL_EXTENSION_H
#define SR_UTIL_EXTENSION_H

#define EXTENSION_NAME "stream_ring"
#define EXTENSION_VERSION "1.2.0"

extern const char *extension_installed_version(void);
extern Oid extension_oid(void);
extern bool extension_is_outdated(void);
extern void extension_require_current(void);
extern Oid extension_relation(const char *name);

#endif
