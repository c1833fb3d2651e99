/*
 * scan.h
 *	  Scanning a stream as a relation.
 */
#ifndef SR_SCAN_SCAN_H
#define SR_SCAN_SCAN_H

#include "nodes/execnodes.h"
#include "value/event_rows.h"

/* Every bound is inclusive. */
typedef struct ScanBounds
{
	int64 first_seq;
	int64 last_seq;
	TimestampTz first_time;
	TimestampTz last_time;
	Filter *filter; /* may be NULL */
	int64 position; /* the highest N of any "seq > N", or 0 */
} ScanBounds;

#define WHOLE_STREAM ((ScanBounds){1, PG_INT64_MAX, DT_NOBEGIN, DT_NOEND, NULL})

/* What a scan does on reaching a commit in flight, or a gap. */
typedef enum ScanMode
{
	SCAN_ALL,	 /* passes both, since it gives no position to go on from */
	SCAN_COPY,	 /* passes both, since it may be a dump's */
	SCAN_PREFIX, /* stops at a commit in flight */
	SCAN_POLL	 /* reads on from a position, and meets gaps as read does */
} ScanMode;

typedef struct StreamScan
{
	Stream stream;
	StateCopy copy;
	Reader reader;
	RowSpace space;
	ScanMode mode;
	bool backward;
	int64 first_seq; /* what is left to return */
	int64 last_seq;
	bool from_oldest; /* a poll's position is 0 */
	bool started;
	bool gave_row; /* set by the caller: one has passed all of its conditions */

	/* A backward scan reads a stretch forward, and returns it from the end. */
	MemoryContext stretch_context;
	List *stretch;
	int64 first_tail_seq;
} StreamScan;

extern void scan_begin(StreamScan *scan, Relation rel, Snapshot snapshot,
					   ScanMode mode, bool backward);
extern void scan_restart(StreamScan *scan, ScanBounds bounds);
extern bool scan_next(StreamScan *scan, TupleTableSlot *slot);
extern bool scan_recheck_nothing(ScanState *node, TupleTableSlot *slot);
extern void scan_end(StreamScan *scan);
extern bool scan_fetch(Relation rel, ItemPointer tid, TupleTableSlot *slot);

#endif
