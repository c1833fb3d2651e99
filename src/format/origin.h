/*
 * origin.h
 *	  Whether capture made an event, and for which table and operation.
 */
#ifndef SR_FORMAT_ORIGIN_H
#define SR_FORMAT_ORIGIN_H

#include "format/event.h"

/* An ALTER may have one of these directly after its head. */
#define ALTER_ONLY_ADDS_COLUMNS ",\"only_adds_columns\":true"
#define ALTER_RENAMED_FROM ",\"renamed_from\":{"

/* In a backfill's head, this may follow the table. */
#define HEAD_ADDRESSEE ",\"consumer\":"

extern const char *origin_op_name(EventOp op);
extern const char *origin_opening(EventOp op);
extern const char *origin_table(const Event *event, uint32 *bytes);
extern const char *origin_old_table(const Event *event, uint32 *bytes);
extern const char *origin_addressee(const Event *event, uint32 *bytes);
extern bool origin_only_adds_columns(const Event *event);
extern bool origin_read_head(Event *event);
extern void origin_guess_for_old_event(Event *event);
extern bool origin_is_lookalike(const Event *event);

static inline bool
op_is_of_backfill(EventOp op)
{
	return op == OP_READ || op == OP_BACKFILL_START || op == OP_BACKFILL_END;
}

/*
 * Must a shared consumer do the event after all earlier ones, and before any
 * later one?  That is a captured change which may concern any row: it has no
 * key, and does more than add a row.  An erased change to one row may only have
 * lost its key, and says nothing that others must wait for.
 */
static inline bool
event_is_barrier(const Event *event)
{
	return event->op != OP_PUBLISHED && event->key == NULL &&
		   event->op != OP_INSERT && event->op != OP_READ &&
		   !(event->erased &&
			 (event->op == OP_UPDATE || event->op == OP_DELETE));
}

#endif
