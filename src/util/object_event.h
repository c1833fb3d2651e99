/*
 * object_event.h
 *	  The server's report that it has created, altered or dropped an object.
 */
#ifndef SR_UTIL_OBJECT_EVENT_H
#define SR_UTIL_OBJECT_EVENT_H

#include "catalog/objectaccess.h"

typedef struct ObjectEvent
{
	ObjectAccessType access; /* OAT_POST_CREATE, OAT_POST_ALTER or OAT_DROP */
	Oid class;				 /* the catalog that the object is in */
	Oid object;
	int column;			   /* of a relation, or 0 for all of it */
	bool is_internal_drop; /* no user asked for it */
	Oid parent;			   /* for a change to pg_inherits */
} ObjectEvent;

#endif
