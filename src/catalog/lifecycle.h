/*
 * lifecycle.h
 *	  Making shared memory follow DDL when its transaction ends.
 */
#ifndef SR_CATALOG_LIFECYCLE_H
#define SR_CATALOG_LIFECYCLE_H

#include "catalog/open.h"
#include "format/erasure.h"

extern void lifecycle_created(Oid relid);
extern bool lifecycle_altered(Stream *stream, const StreamSettings *settings);
extern void lifecycle_erased(Stream *stream, const Erasure *erasure);
extern void lifecycle_reset(Stream *stream);
extern void lifecycle_taken_over(Stream *stream, int64 needed_seq);
extern void lifecycle_dropped(Oid relid);
extern void lifecycle_database_dropped(Oid database);

extern bool lifecycle_has_changes(void);
extern bool lifecycle_is_dropped(Oid relid);
extern void lifecycle_apply_erasures(Oid relid, StoredEvent *stored);
extern bool lifecycle_is_reset(Oid relid);
extern void lifecycle_pre_commit(bool events_stored);
extern void lifecycle_end_transaction(bool commit);
extern void lifecycle_roll_back(SubTransactionId id);

#endif
