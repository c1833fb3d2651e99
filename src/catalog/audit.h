/*
 * audit.h
 *	  Showing auditing extensions that a function has used a stream.
 */
#ifndef SR_CATALOG_AUDIT_H
#define SR_CATALOG_AUDIT_H

#include "nodes/parsenodes.h"
#include "utils/relcache.h"

extern void audit_access(Relation rel, AclMode rights);

#endif
