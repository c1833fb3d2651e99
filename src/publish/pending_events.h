/*
 * pending_events.h
 *	  One transaction's events for one stream, in memory and a temporary file.
 */
#ifndef SR_PUBLISH_PENDING_EVENTS_H
#define SR_PUBLISH_PENDING_EVENTS_H

#include "format/event.h"
#include "lib/stringinfo.h"
#include "storage/fd.h"

#define MAX_NOTE_BYTES 255

/* What an event may carry until its commit, and no further. */
typedef enum NoteKind
{
	NOTE_NONE,
	NOTE_ID,	  /* a HashedId */
	NOTE_RESTORE, /* a RestoreNote */
	NOTE_CAPTURE  /* whatever the PendingArranger needs */
} NoteKind;

/* What a restored event had where it came from. */
typedef struct RestoreNote
{
	int64 seq;
	int64 published_at;
	int64 txn; /* 0: unknown, as in a dump of format 1 */
	bool last_in_txn;
	bool guessed; /* as in Event, whose encoding does not have it */
} RestoreNote;

/* Were the two events next to each other in one batch? */
static inline bool
restore_note_continues(const RestoreNote *last, const RestoreNote *next)
{
	return next->seq == last->seq + 1 &&
		   next->published_at == last->published_at && next->txn == last->txn &&
		   (last->txn == 0 || !last->last_in_txn);
}

typedef struct PendingEvent
{
	Event event;
	bool oversized; /* too large to store: event is empty, and will be a gap */
	NoteKind note_kind;
	const char *note; /* not aligned */
	int note_bytes;
} PendingEvent;

/* What a rollback to a savepoint restores. */
typedef struct PendingTotals
{
	int64 start; /* TRUNCATE has discarded the records before this offset */
	int64 end;
	int64 event_bytes;
	int64 events;		  /* oversized ones too */
	int64 optional;		  /* events that the transaction can commit without */
	int64 ids;			  /* events with a NOTE_ID */
	int64 duplicates;	  /* dropped already, and only to be counted */
	int64 local_ids;	  /* ever put in the transaction's set of ids */
	bool must_fit;		  /* fail rather than drop, whatever the policy */
	RestoreNote restored; /* of the latest event; its seq is 0 for new ones */
} PendingTotals;

typedef struct PendingEvents
{
	PendingTotals totals;

	/*
	 * The first file_bytes of the records are in the file, the rest in memory.
	 */
	File file;
	int64 file_bytes;
	StringInfoData memory;
} PendingEvents;

/* Reads the events in order.  None may be added meanwhile. */
typedef struct PendingCursor
{
	/* Good until the next call. */
	PendingEvent current;
	const char *encoded; /* the event as a batch holds it */
	int encoded_bytes;

	/* The rest is private. */
	const PendingEvents *events;
	int64 offset;
	StringInfoData buffer; /* for records in the file */
	int64 buffer_offset;
	MemoryContext context;
} PendingCursor;

#define PendingIsInMemory(events) ((events)->file_bytes == 0)

extern void pending_events_init(PendingEvents *events);
extern void pending_events_expect(PendingEvents *events, int64 bytes);
extern void pending_events_add(PendingEvents *events,
							   const PendingEvent *added);
extern void pending_events_discard(PendingEvents *events);
extern void pending_events_roll_back(PendingEvents *events,
									 const PendingTotals *totals);
extern void pending_events_release(PendingEvents *events);
extern void pending_events_forget_all(void);

extern void pending_cursor_begin(PendingCursor *cursor,
								 const PendingEvents *events);
extern bool pending_cursor_next(PendingCursor *cursor);
extern void pending_cursor_end(PendingCursor *cursor);

#endif
