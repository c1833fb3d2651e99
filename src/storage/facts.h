/*
 * facts.h
 *	  What capture stores with an event, so that filtered readers get it right.
 */
#ifndef SR_STORAGE_FACTS_H
#define SR_STORAGE_FACTS_H

#include "format/event.h"
#include "util/json_members.h"

/*
 * An event about a whole table has all of these labels.  Every filter looks for
 * them in every summary, and a single one would often seem to be there.
 */
#define TABLE_LABELS 4
extern const uint32 facts_table_labels[TABLE_LABELS];

/* Stored headers, taken apart.  These point into them. */
typedef struct Facts
{
	JsonbContainer *headers; /* the event's own; never NULL */
	uint32 headers_bytes;

	/*
	 * Set for an event about a whole table.  If it concerns only rows with
	 * certain values in a header, a member of that name lists them.
	 */
	JsonbContainer *table;

	/* An UPDATE has changed its row's headers. */
	bool moved;
	JsonbContainer *old; /* the members that differed; NULL: no reader had it */
	uint32 old_bytes;
	bool whole_rows; /* the payload has "whole_new" and "whole_old" too */
} Facts;

/* What an event is to one reader. */
typedef enum EventView
{
	VIEW_NOTHING,
	VIEW_AS_PUBLISHED,
	VIEW_AS_INSERT,
	VIEW_AS_DELETE
} EventView;

/* Set by a server that follows a stream, which must copy the facts too. */
extern bool facts_are_wanted;

static inline bool
event_has_facts(const Event *event)
{
	uint32 kind = 0;

	if (event->headers_bytes >= sizeof(kind))
		memcpy(&kind, event->headers, sizeof(kind));
	return (kind & JB_FARRAY) != 0;
}

extern void facts_define_setting(void);
extern void facts_add_table(Event *event, Jsonb *values);
extern void facts_add_move(Event *event, Jsonb *old, bool whole_rows);
extern bool facts_read(Jsonb *stored, Facts *facts);
extern void facts_show(Event *event, EventView view);

#endif
