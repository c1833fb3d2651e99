/*
 * cut.h
 *	  Cutting a transaction's events into batches, and encoding them.
 */
#ifndef SR_PUBLISH_CUT_H
#define SR_PUBLISH_CUT_H

#include "publish/pending_events.h"
#include "stream/append.h"

typedef struct CutPlan
{
	const uint8
		*repeated; /* a bit for each event with an id; NULL: none is set */
	int64 repeats;
	Space budget; /* the events beyond this are dropped */
	bool tight; /* room is short: write no summaries, and compress a restore as
				   well as can be */
} CutPlan;

typedef struct CutResult
{
	Cut cut;
	int64 oversized;   /* events that no room would be enough for */
	int64 dropped_ids; /* events beyond the budget that have a dedupe id */
} CutResult;

extern void cut_events(Stream *stream, const PendingEvents *events,
					   const CutPlan *plan, CutResult *result);
extern void cut_release(CutResult *result);

#endif
