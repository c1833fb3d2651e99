/*
 * extension.h
 *	  Whether a database's SQL objects are those that this library expects.
 */
#ifndef SR_UTIL_EXTENSION_H
#define SR_UTIL_EXTENSION_H

#define EXTENSION_NAME "stream_ring"
#define INTERNAL_SCHEMA "stream_ring_internal"
#define EXTENSION_VERSION "1.2.0"

#define TEXT_ARGUMENTS 6

/* A call's arguments; a NULL pointer is SQL's NULL. */
typedef const char *Texts[TEXT_ARGUMENTS];

extern const char *extension_installed_version(void);
extern Oid extension_oid(void);
extern bool extension_is_outdated(void);
extern void extension_require_current(void);
extern Oid extension_relation(const char *name);
extern char *extension_ask(const char *function, const char *const *arguments,
						   bool as_owner);

#endif
