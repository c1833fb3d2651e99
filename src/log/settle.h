/*
 * settle.h
 *	  Learning what became of the transactions that wrote batches.
 */
#ifndef SR_LOG_SETTLE_H
#define SR_LOG_SETTLE_H

#include "log/stream.h"

typedef enum Fate
{
	FATE_RUNNING,
	FATE_COMMITTED,
	FATE_ABORTED,
	FATE_FORGOTTEN /* by the commit log; a newer state has it settled */
} Fate;

extern Fate settle_xid_fate(Stream *stream, TransactionId xid);
extern Fate settle_batch_fate(Stream *stream, const StreamState *state,
							  const Batch *batch);
extern void settle_batches(Stream *stream, RangeSet *voided);
extern TransactionId settle_oldest_xid(Stream *stream, TransactionId horizon);

#endif
