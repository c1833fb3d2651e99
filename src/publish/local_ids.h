/*
 * local_ids.h
 *	  The dedupe ids that one transaction has given for one stream.
 */
#ifndef SR_PUBLISH_LOCAL_IDS_H
#define SR_PUBLISH_LOCAL_IDS_H

#include "stream/dedupe.h"

typedef struct LocalIds LocalIds;

extern LocalIds *local_ids_create(int expected);
extern bool local_ids_add(LocalIds *ids, const HashedId *id);
extern void local_ids_forget(LocalIds *ids, int64 count);

#endif
