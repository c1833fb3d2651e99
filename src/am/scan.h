/*
 * scan.h
 *	  Scanning a stream as a relation.
 */
#ifndef SR_AM_SCAN_H
#define SR_AM_SCAN_H

#include "value/rows.h"
#include "nodes/execnodes.h"

/* Every bound is inclusive. */
typedef struct ScanBounds
{
	int64 first_seq;
	int64 last_seq;
	TimestampTz first_time;
	TimestampTz last_time;
} ScanBounds;

#define WHOLE_STREAM ((ScanBounds){1, PG_INT64_MAX, DT_NOBEGIN, DT_NOEND})

typedef struct StreamScan
{
	Stream stream;
	StateCopy copy;
	Reader reader;
	RowSpace space;
	bool backward;
	int64 first_seq; /* what is left to return */
	int64 last_seq;
	bool started;

	/* A backward scan reads a stretch forward, and returns it from the end. */
	MemoryContext stretch_context;
	List *stretch;
} StreamScan;

extern void scan_begin(StreamScan *scan, Relation rel, Snapshot snapshot,
					   bool backward);
extern void scan_restart(StreamScan *scan, ScanBounds bounds);
extern bool scan_next(StreamScan *scan, TupleTableSlot *slot);
extern bool scan_recheck_nothing(ScanState *node, TupleTableSlot *slot);
extern void scan_end(StreamScan *scan);
extern bool scan_fetch(Relation rel, ItemPointer tid, TupleTableSlot *slot);

#endif
