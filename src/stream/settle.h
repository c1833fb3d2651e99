/*
 * settle.h
 *	  Learning what became of the transactions that wrote batches.
 */
#ifndef SR_STREAM_SETTLE_H
#define SR_STREAM_SETTLE_H

#include "stream/stream.h"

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
extern TransactionId settle_oldest_xid(Stream *stream, TransactionId horizon);
extern bool settle_count_unlisted(Stream *stream, const StreamState *state,
								  const RangeSet *set, int64 first, int64 last,
								  int64 *count);
extern bool settle_plan_split(Stream *stream, const StreamState *state,
							  const RangeSet *set, int64 tail_seq,
							  RangeSplit *split);

#endif
