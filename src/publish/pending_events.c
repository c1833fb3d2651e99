/*
 * pending_events.c
 *	  One transaction's events for one stream, in memory and a temporary file.
 *
 * The events are a run of records.  Most are just the event as a batch will
 * hold it, so a small transaction's memory is stored without another copy.
 * A record with a note starts with a mark that no event starts with.
 *
 * Memory and file belong to the top transaction, so they outlive the
 * subtransaction that made them.  A write that fails leaves the events as they
 * were.  A transaction of any size keeps about work_mem per stream and twice
 * that in all in memory, plus one large event.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "miscadmin.h"
#include "publish/pending_events.h"
#include "util/fault.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

/* Leaves room in one allocation for the largest event as well. */
#define STREAM_BYTES (Min(work_mem, 256 * 1024) * 1024)

#define ALL_STREAMS_BYTES (2 * STREAM_BYTES)
#define MIN_STREAM_SHARE BLCKSZ
#define READ_BYTES (256 * 1024)
#define NO_FILE (-1)

/*
 * A note follows a zero written in two bytes; then its kind, and its length.
 * Only an erased event can start like that, so each of those has a note.
 */
#define MARK_FIRST ((char) 0x80)
#define MARK_SECOND 0
#define MARK_BYTES 4
#define MARK_OVERSIZED 0x40

static int64 allocated_bytes; /* for all streams */

static void
init_memory(PendingEvents *events)
{
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);

	initStringInfo(&events->memory);
	MemoryContextSwitchTo(old);
	allocated_bytes += events->memory.maxlen;
}

void
pending_events_init(PendingEvents *events)
{
	*events = (PendingEvents){.file = NO_FILE};
	init_memory(events);
}

/* Move the records that are in memory to the file. */
static void
spill(PendingEvents *events)
{
	StringInfo memory = &events->memory;

	FAULT_POINT("spill");
	if (events->file == NO_FILE)
	{
		ResourceOwner owner = CurrentResourceOwner;

		/* An error resets the resource owner. */
		PrepareTempTablespaces();
		CurrentResourceOwner = TopTransactionResourceOwner;
		events->file = OpenTemporaryFile(false);
		CurrentResourceOwner = owner;
	}
	if (memory->len > 0 &&
		FileWrite(events->file, memory->data, memory->len, events->file_bytes,
				  WAIT_EVENT_BUFFILE_WRITE) != memory->len)
		ereport(ERROR,
				(errcode_for_file_access(),
				 errmsg("could not write pending events to file \"%s\": %m",
						FilePathName(events->file))));
	events->file_bytes += memory->len;
	resetStringInfo(memory);
}

static void
free_memory(PendingEvents *events)
{
	char *data = events->memory.data;

	allocated_bytes -= events->memory.maxlen;
	init_memory(events);
	pfree(data);
}

static int64
others_bytes(const PendingEvents *events)
{
	return allocated_bytes - events->memory.maxlen;
}

/* How much of these events may stay in memory. */
static int
share_of(const PendingEvents *events)
{
	return (int) Max(
		MIN_STREAM_SHARE,
		Min(STREAM_BYTES, ALL_STREAMS_BYTES - others_bytes(events)));
}

static void
enlarge(PendingEvents *events, int bytes)
{
	int64 others = others_bytes(events);

	enlargeStringInfo(&events->memory, bytes);
	allocated_bytes = others + events->memory.maxlen;
}

/*
 * Say how much is about to be added, to save growing the memory step by step.
 */
void
pending_events_expect(PendingEvents *events, int64 bytes)
{
	enlarge(events, (int) Max(0, Min(bytes, share_of(events) -
												events->memory.len - 1)));
}

/* Returns the bytes written. */
static int
write_note(const PendingEvent *added, char *out)
{
	Assert(added->note_bytes <= MAX_NOTE_BYTES);
	out[0] = MARK_FIRST;
	out[1] = MARK_SECOND;
	out[2] =
		(char) (added->note_kind | (added->oversized ? MARK_OVERSIZED : 0));
	out[3] = (char) added->note_bytes;
	if (added->note_bytes > 0)
		memcpy(out + MARK_BYTES, added->note, added->note_bytes);
	return MARK_BYTES + added->note_bytes;
}

void
pending_events_add(PendingEvents *events, const PendingEvent *added)
{
	StringInfo memory = &events->memory;
	PendingTotals *totals = &events->totals;
	int most = MARK_BYTES + added->note_bytes + MAX_EVENT_PREFIX_BYTES +
			   (added->oversized ? 0 : (int) EventContentBytes(&added->event));
	int noted = 0;
	int bytes = 0;

	if (memory->maxlen - memory->len <= most)
	{
		if (memory->len > 0 && memory->len + most >= share_of(events))
			spill(events);
		enlarge(events, most);
	}

	if (added->note_kind != NOTE_NONE || added->oversized ||
		added->event.erased)
		noted = write_note(added, memory->data + memory->len);
	if (!added->oversized)
		bytes = event_encode(&added->event, memory->data + memory->len + noted);
	totals->events++;
	totals->ids += added->note_kind == NOTE_ID;
	totals->event_bytes += bytes;
	totals->end += noted + bytes;
	memory->len += noted + bytes;

	/* One stream at most keeps an event that is larger than its share. */
	if (others_bytes(events) >= ALL_STREAMS_BYTES &&
		memory->maxlen > 2 * MIN_STREAM_SHARE)
	{
		spill(events);
		free_memory(events);
	}
}

/* Leave no event, but keep the records, which a rollback may bring back. */
void
pending_events_discard(PendingEvents *events)
{
	events->totals = (PendingTotals){.start = events->totals.end,
									 .end = events->totals.end,
									 .local_ids = events->totals.local_ids};
}

void
pending_events_roll_back(PendingEvents *events, const PendingTotals *totals)
{
	events->totals = *totals;
	events->file_bytes = Min(events->file_bytes, totals->end);
	events->memory.len = (int) (totals->end - events->file_bytes);
}

/* Call before the commit; an abort releases everything by itself. */
void
pending_events_release(PendingEvents *events)
{
	if (events->file != NO_FILE)
		FileClose(events->file);
	allocated_bytes -= events->memory.maxlen;
	pfree(events->memory.data);
	*events = (PendingEvents){.file = NO_FILE};
}

void
pending_events_forget_all(void)
{
	allocated_bytes = 0;
}

void
pending_cursor_begin(PendingCursor *cursor, const PendingEvents *events)
{
	*cursor = (PendingCursor){.events = events,
							  .offset = events->totals.start,
							  .context = CurrentMemoryContext};
}

/* Fill the buffer from the cursor on, with at least that much of the file. */
static void
read_file(PendingCursor *cursor, int bytes)
{
	const PendingEvents *events = cursor->events;
	StringInfo buffer = &cursor->buffer;
	int wanted =
		(int) Min(Max(bytes, READ_BYTES), events->file_bytes - cursor->offset);

	if (wanted > buffer->maxlen)
	{
		pending_cursor_end(cursor);
		buffer->data = MemoryContextAlloc(cursor->context, wanted);
		buffer->maxlen = wanted;
	}
	if (FileRead(events->file, buffer->data, wanted, cursor->offset,
				 WAIT_EVENT_BUFFILE_READ) != wanted)
		ereport(ERROR,
				(errcode_for_file_access(),
				 errmsg("could not read pending events from file \"%s\": %m",
						FilePathName(events->file))));
	buffer->len = wanted;
	cursor->buffer_offset = cursor->offset;
}

/*
 * The cursor's record, with that many bytes of it in memory or all that are
 * left; *end is where those stop.  No record is partly in the file.
 */
static inline const char *
load(PendingCursor *cursor, int bytes, const char **end)
{
	const PendingEvents *events = cursor->events;

	if (cursor->offset >= events->file_bytes)
	{
		*end = events->memory.data + events->memory.len;
		return events->memory.data + (cursor->offset - events->file_bytes);
	}
	if (Min(cursor->offset + bytes, events->file_bytes) >
		cursor->buffer_offset + cursor->buffer.len)
		read_file(cursor, bytes);
	*end = cursor->buffer.data + cursor->buffer.len;
	return cursor->buffer.data + (cursor->offset - cursor->buffer_offset);
}

/* Make the record the cursor's current one.  Returns its bytes. */
static inline int
parse_record(PendingCursor *cursor, const char *record, const char *end)
{
	PendingEvent *current = &cursor->current;
	bool noted = record[0] == MARK_FIRST && record[1] == MARK_SECOND;

	current->note_kind =
		noted ? (NoteKind) (record[2] & ~MARK_OVERSIZED) : NOTE_NONE;
	current->oversized = noted && (record[2] & MARK_OVERSIZED);
	current->note = record + MARK_BYTES;
	current->note_bytes = noted ? (uint8) record[3] : 0;
	cursor->encoded = noted ? current->note + current->note_bytes : record;
	cursor->encoded_bytes = 0;
	if (current->oversized)
		current->event = (Event){0};
	else if ((cursor->encoded_bytes = (int) event_decode_prefix(
				  cursor->encoded, end, &current->event)) == 0)
		elog(ERROR, "pending events are corrupt");
	return (int) (cursor->encoded - record) + cursor->encoded_bytes;
}

/* Move to the next event.  False at the end. */
bool
pending_cursor_next(PendingCursor *cursor)
{
	const char *end;
	const char *record;
	int bytes;

	if (cursor->offset >= cursor->events->totals.end)
		return false;
	record = load(cursor, MARK_BYTES + MAX_NOTE_BYTES + MAX_EVENT_PREFIX_BYTES,
				  &end);
	bytes = parse_record(cursor, record, end);
	if (bytes > end - record)
	{
		record = load(cursor, bytes, &end);
		parse_record(cursor, record, end);
	}
	cursor->offset += bytes;
	return true;
}

void
pending_cursor_end(PendingCursor *cursor)
{
	if (cursor->buffer.data != NULL)
		pfree(cursor->buffer.data);
	cursor->buffer = (StringInfoData){0};
}
