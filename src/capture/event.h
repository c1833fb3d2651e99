/*
 * event.h
 *	  A row, or a change to one, as an event.
 */
#ifndef SR_CAPTURE_EVENT_H
#define SR_CAPTURE_EVENT_H

#include "capture/plan.h"
#include "executor/tuptable.h"
#include "stream/stream.h"
#include "utils/jsonb.h"

/* A row version as capture sees it.  Points into the slot that it came from. */
typedef struct CapturedRow
{
	RowValues values;
	uint64 image;	 /* a hash of its captured columns, or 0 if only read */
	const char *key; /* NULL: none */
	int key_bytes;
	List *failed; /* names of the virtual columns that could not be computed */
} CapturedRow;

extern void captured_row_read(CapturedRow *row, const CapturePlan *plan,
							  Relation rel, TupleTableSlot *slot);
extern void captured_row_load(CapturedRow *row, const CapturePlan *plan,
							  Relation rel, TupleTableSlot *slot);
extern void captured_row_find_key(CapturedRow *row, const CapturePlan *plan);
extern bool captured_rows_differ(Relation rel, List *attnums,
								 const CapturedRow *a, const CapturedRow *b);

extern Event event_of_read(const CapturePlan *plan, const char *table,
						   const CapturedRow *row);
extern Event event_of_row(const CapturePlan *plan, EventOp op,
						  const CapturedRow *row, bool key_changed);
extern bool event_of_update(Event *event, const CapturePlan *plan, Relation rel,
							const CapturedRow *old_row,
							const CapturedRow *new_row);
extern Event event_of_some_rows(EventOp op, const char *table,
								const char *members, Jsonb *scope);

#endif
