/*
 * xids.h
 *	  Transaction ids: with their epochs, and of those who have a lock.
 */
#ifndef SR_UTIL_XIDS_H
#define SR_UTIL_XIDS_H

#include "nodes/pg_list.h"
#include "storage/lock.h"

extern uint64 xid_widen(TransactionId xid);
extern List *xids_with_lock(const LOCKTAG *tag, bool only_prepared);

#endif
