/*
 * tidy.h
 *	  Giving back the disk, and blanking the bytes, that a stream no longer
 *	  uses.
 */
#ifndef SR_CATALOG_TIDY_H
#define SR_CATALOG_TIDY_H

#include "catalog/open.h"

typedef enum TidyExtent
{
	TIDY_WITHOUT_WAITING, /* as much as can be done now */
	TIDY_LOCKED_STEP,	  /* one step of what takes the exclusive lock */
	TIDY_AT_ONCE,		  /* the first, and all of the blanking */
	TIDY_BLANKING		  /* only that blanking, which keeps nobody out */
} TidyExtent;

extern bool tidy_stream(Stream *stream, TidyExtent extent);
extern void tidy_for_vacuum(Stream *stream);
extern bool tidy_queue_for_lock(Oid relid);

#endif
