/*
 * stage.c
 *	  One transaction's events for one stream, in memory and a temporary file.
 *
 * Memory and file belong to the top transaction, so they outlive the
 * subtransaction that made them.  A write that fails leaves the stage as it
 * was.  A transaction of any size keeps about work_mem per stream and twice
 * that in all in memory, plus one large event.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "miscadmin.h"
#include "publish/stage.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/wait_event.h"

#include "util/fault.h"

/* Leaves room in one allocation for the largest event as well. */
#define STAGE_BYTES (Min(work_mem, 256 * 1024) * 1024)

#define ALL_STAGES_BYTES (2 * STAGE_BYTES)
#define MIN_STAGE_BYTES BLCKSZ
#define READ_BYTES (256 * 1024)
#define NO_FILE (-1)

/* A zero written in two bytes, which event_encode never does. */
static const char placeholder[2] = {(char) 0x80, 0};

static const int note_bytes[] = {[STAGE_PLAIN] = 0,
								 [STAGE_IDS] = sizeof(HashedId),
								 [STAGE_RESTORE] = sizeof(RestoreNote)};

static int64 allocated_bytes; /* by all stages */

static void
init_memory(Stage *stage)
{
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);

	initStringInfo(&stage->memory);
	MemoryContextSwitchTo(old);
	allocated_bytes += stage->memory.maxlen;
}

void
stage_init(Stage *stage)
{
	*stage = (Stage){.relid = stage->relid, .level = 1, .file = NO_FILE};
	init_memory(stage);
}

static void
spill(Stage *stage)
{
	StringInfo memory = &stage->memory;

	FAULT_POINT("spill");
	if (stage->file == NO_FILE)
	{
		ResourceOwner owner = CurrentResourceOwner;

		/* An error resets the resource owner. */
		PrepareTempTablespaces();
		CurrentResourceOwner = TopTransactionResourceOwner;
		stage->file = OpenTemporaryFile(false);
		CurrentResourceOwner = owner;
	}
	if (memory->len > 0 &&
		FileWrite(stage->file, memory->data, memory->len, stage->file_bytes,
				  WAIT_EVENT_BUFFILE_WRITE) != memory->len)
		ereport(ERROR,
				(errcode_for_file_access(),
				 errmsg("could not write pending events to file \"%s\": %m",
						FilePathName(stage->file))));
	stage->file_bytes += memory->len;
	resetStringInfo(memory);
}

static void
free_memory(Stage *stage)
{
	char *data = stage->memory.data;

	allocated_bytes -= stage->memory.maxlen;
	init_memory(stage);
	pfree(data);
}

static int64
others_bytes(const Stage *stage)
{
	return allocated_bytes - stage->memory.maxlen;
}

/* How much the stage may hold in memory. */
static int
share_of(const Stage *stage)
{
	return (int) Max(MIN_STAGE_BYTES,
					 Min(STAGE_BYTES, ALL_STAGES_BYTES - others_bytes(stage)));
}

static void
enlarge(Stage *stage, int bytes)
{
	int64 others = others_bytes(stage);

	enlargeStringInfo(&stage->memory, bytes);
	allocated_bytes = others + stage->memory.maxlen;
}

/* Save growing the memory step by step. */
void
stage_expect(Stage *stage, int64 bytes)
{
	enlarge(stage,
			(int) Max(0, Min(bytes, share_of(stage) - stage->memory.len - 1)));
}

/* With event NULL, add a placeholder. */
void
stage_add(Stage *stage, const void *note, const Event *event)
{
	StringInfo memory = &stage->memory;
	StageTotals *totals = &stage->totals;
	int noted = note_bytes[stage->kind];
	int most = noted + MAX_EVENT_PREFIX_BYTES +
			   (event ? (int) (event->key_bytes + event->payload_bytes) : 0);
	char *out;
	int bytes;

	if (memory->maxlen - memory->len <= most)
	{
		if (memory->len > 0 && memory->len + most >= share_of(stage))
			spill(stage);
		enlarge(stage, most);
	}

	out = memory->data + memory->len;
	if (noted > 0)
		memcpy(out, note, noted);
	out += noted;
	if (event == NULL)
	{
		bytes = sizeof(placeholder);
		memcpy(out, placeholder, bytes);
		totals->oversized++;
	}
	else
	{
		bytes = event_encode(event, out);
		totals->event_bytes += bytes;
		totals->largest = Max(totals->largest, bytes);
	}
	totals->events++;
	totals->staged_bytes += noted + bytes;
	memory->len += noted + bytes;

	/* One stage at most keeps an event that is larger than its share. */
	if (others_bytes(stage) >= ALL_STAGES_BYTES &&
		memory->maxlen > 2 * MIN_STAGE_BYTES)
	{
		spill(stage);
		free_memory(stage);
	}
}

void
stage_roll_back(Stage *stage, const StageTotals *totals)
{
	stage->totals = *totals;
	stage->file_bytes = Min(stage->file_bytes, totals->staged_bytes);
	stage->memory.len = (int) (totals->staged_bytes - stage->file_bytes);
}

/* Nothing can be added afterwards: with a file, the memory buffers reads. */
void
stage_rewind(StageCursor *cursor, Stage *stage)
{
	if (stage->file_bytes > 0 && stage->file_bytes < stage->totals.staged_bytes)
		spill(stage);
	if (stage->file_bytes > 0)
		resetStringInfo(&stage->memory);
	*cursor = (StageCursor){.stage = stage};
}

/* Drop from memory what is read and not kept, and read more from the file. */
static void
refill(StageCursor *cursor, int bytes)
{
	Stage *stage = cursor->stage;
	StringInfo memory = &stage->memory;
	int unread = memory->len - cursor->offset;
	int more = (int) Min(Max(bytes - unread, READ_BYTES),
						 stage->file_bytes - cursor->file_offset);

	memmove(memory->data, memory->data + cursor->kept_offset,
			cursor->kept_bytes);
	memmove(memory->data + cursor->kept_bytes, memory->data + cursor->offset,
			unread);
	cursor->kept_offset = 0;
	cursor->offset = cursor->kept_bytes;
	memory->len = cursor->offset + unread;

	enlarge(stage, more);
	if (FileRead(stage->file, memory->data + memory->len, more,
				 cursor->file_offset, WAIT_EVENT_BUFFILE_READ) != more)
		ereport(ERROR,
				(errcode_for_file_access(),
				 errmsg("could not read pending events from file \"%s\": %m",
						FilePathName(stage->file))));
	memory->len += more;
	cursor->file_offset += more;
}

/* Have that many bytes from the cursor on in memory, or all that are left. */
static inline const char *
load(StageCursor *cursor, int bytes)
{
	const Stage *stage = cursor->stage;

	if (cursor->file_offset < stage->file_bytes &&
		stage->memory.len - cursor->offset < bytes)
		refill(cursor, bytes);
	return stage->memory.data + cursor->offset;
}

/* The caller counts the events. */
void
stage_next(StageCursor *cursor)
{
	const StringInfoData *memory = &cursor->stage->memory;
	int noted = note_bytes[cursor->stage->kind];
	const char *start = load(cursor, noted + MAX_EVENT_PREFIX_BYTES) + noted;
	bool oversized = start[0] == placeholder[0] && start[1] == placeholder[1];
	Event event;
	const char *body =
		event_decode_prefix(start, memory->data + memory->len, &event);

	if (body == NULL)
		elog(ERROR, "pending events are corrupt");
	cursor->bytes =
		(int) (body - start + event.key_bytes + event.payload_bytes);
	start = load(cursor, noted + cursor->bytes);
	if (noted > 0)
		memcpy(&cursor->note, start, noted);
	cursor->event = oversized ? NULL : start + noted;
	cursor->offset += noted + cursor->bytes;
}

/*
 * Join the current event to those kept so far.  They are joined where they
 * lie, so the stage cannot be read again.
 */
void
stage_keep(StageCursor *cursor)
{
	char *data = cursor->stage->memory.data;
	char *end;

	if (cursor->kept_bytes == 0)
		cursor->kept_offset = (int) (cursor->event - data);
	end = data + cursor->kept_offset + cursor->kept_bytes;
	if (end != cursor->event)
		memmove(end, cursor->event, cursor->bytes);
	cursor->kept_bytes += cursor->bytes;
}

/* The kept events, good until the cursor is next used. */
const char *
stage_take_kept(StageCursor *cursor, int *bytes)
{
	*bytes = cursor->kept_bytes;
	cursor->kept_bytes = 0;
	return cursor->stage->memory.data + cursor->kept_offset;
}

/* Call before commit; an abort releases everything by itself. */
void
stage_release(Stage *stage)
{
	if (stage->file == NO_FILE)
		return;
	FileClose(stage->file);
	stage->file = NO_FILE;
	free_memory(stage);
}

void
stage_forget_all(void)
{
	allocated_bytes = 0;
}
