/*
 * timers.c
 *	  Events that wait to be published.
 *
 * A timer is a row of _timer, so it commits, replicates and recovers as any
 * row does.  Whoever deletes the row has it: to publish, cancel or replace it.
 * No row is updated, and each gets a higher number than any before.  So only an
 * id's latest row can be waiting, however many an old snapshot keeps.
 *
 * The bound is kept by a sum in the stream's alarm.  The table is counted once
 * after the server starts, and again only if that sum may have become too high.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/open.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/lock.h"
#include "timer/timers.h"
#include "util/background.h"
#include "util/compat.h"
#include "util/pause.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* About what a row and its index entries take besides the event. */
#define ROW_BYTES 200

/* A dump has it as one JSON string. */
#define MAX_TIMER_BYTES (32 * 1024 * 1024)

/* Someone may have emptied the table, so an older count does not refuse. */
#define TRUSTED_COUNT_MS 10000

#define MAKE_WAY_MS 500

/* Of an advisory lock.  The SQL functions cannot name this field. */
#define TIMER_LOCK_FIELD 0x5355
#define COUNT_LOCK 0
#define PREPARED_LOCK 2 /* odd numbers are for ids */

#define COLUMN(name, kind, field) \
	{ \
		name, COLUMN_##kind, offsetof(Timer, field) \
	}

static const Column columns[] = {COLUMN("stream", OID, head.stream),
								 COLUMN("id", STRING, head.consumer),
								 COLUMN("due_at", WORD, place.due_at),
								 COLUMN("number", COUNT, place.number),
								 COLUMN("scheduled_at", TIME, scheduled_at),
								 COLUMN("bytes", COUNT, bytes),
								 COLUMN("owner", OID, owner),
								 COLUMN("restored", BOOL, restored),
								 COLUMN("key", VALUE, key),
								 COLUMN("headers", VALUE, headers),
								 COLUMN("payload", VALUE, payload)};

const Table timer_table = {CONSUMER_TABLES, "_timer", "_timer_by_time", 0,
						   sizeof(Timer),	columns,  lengthof(columns)};

/* Scan in the order of publishing.  With SnapshotAny, see scan->state. */
void
timer_scan_begin(TimerScan *scan, Oid stream, Place from, Snapshot snapshot)
{
	ScanKey keys = palloc0(3 * sizeof(ScanKeyData));
	Timer pattern = {.head.stream = stream};

	/* (due_at, number) >= from */
	keys[0] = (ScanKeyData){SK_ROW_HEADER, 2, BTGreaterEqualStrategyNumber,
							.sk_argument = PointerGetDatum(&keys[1])};
	ScanKeyInit(&keys[1], 2, BTGreaterEqualStrategyNumber, F_TIMESTAMPTZ_CMP,
				TimestampTzGetDatum(from.due_at));
	ScanKeyInit(&keys[2], 3, BTGreaterEqualStrategyNumber, F_BTINT8CMP,
				Int64GetDatum(from.number));
	keys[1].sk_flags = SK_ROW_MEMBER;
	keys[2].sk_flags = SK_ROW_MEMBER | SK_ROW_END;

	scan->tables = (Tables){0};
	row_scan_begin(&scan->rows, &scan->tables,
				   (RowQuery){&timer_table, NULL, &pattern, 1,
							  .snapshot = snapshot, .further = keys});
}

/* The timer lasts until the next call, as does scan->rows.row_context. */
bool
timer_scan_next(TimerScan *scan)
{
	if (!row_scan_next(&scan->rows, &scan->timer))
		return false;
	scan->state = scan->rows.query.snapshot == SnapshotAny
					  ? row_scan_state(&scan->rows, &scan->timer.head)
					  : ROW_FREE;
	return true;
}

void
timer_scan_end(TimerScan *scan)
{
	row_scan_end(&scan->rows);
	tables_close(&scan->tables);
}

/* A timer's event, in the current memory context. */
Event
timer_event(const Timer *timer)
{
	Event event = {0};

	event.key = row_value_bytes(timer->key, &event.key_bytes);
	event.headers = row_value_bytes(timer->headers, &event.headers_bytes);
	event.payload = row_value_bytes(timer->payload, &event.payload_bytes);
	return event;
}

static LOCKTAG
lock_tag(Oid stream, uint32 what)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, stream, what, TIMER_LOCK_FIELD);
	return tag;
}

/* Held for one step, which waits for no transaction. */
static LOCKTAG
lock_briefly(const Stream *stream, uint32 what)
{
	LOCKTAG tag = lock_tag(stream->relid, what);

	LockAcquire(&tag, ExclusiveLock, false, false);
	return tag;
}

/* The end of a prepared transaction tells nobody, but it releases this lock. */
void
timers_pre_prepare(void)
{
	ListCell *cell;

	foreach(cell, alarm_changed_streams())
	{
		LOCKTAG tag = lock_tag(lfirst_oid(cell), PREPARED_LOCK);

		LockAcquire(&tag, ShareLock, false, false);
	}
}

/* Might a prepared transaction still have some of the stream's timers? */
bool
timers_in_doubt(const Stream *stream)
{
	LOCKTAG tag = lock_tag(stream->relid, PREPARED_LOCK);
	bool in_doubt = alarm_lock(stream)->in_doubt;

	alarm_unlock();
	if (!in_doubt ||
		LockAcquire(&tag, ExclusiveLock, false, true) == LOCKACQUIRE_NOT_AVAIL)
		return in_doubt;
	alarm_lock(stream)->in_doubt = false;
	alarm_unlock();
	LockRelease(&tag, ExclusiveLock, false);
	return false;
}

/* Note the time by which a timer was scheduled; see fire.c. */
static void
note_clock(Alarm *alarm, TimestampTz time)
{
	alarm->clock_lead =
		Max(alarm->clock_lead, time - background_clock_ms() * 1000);
}

/* Add up a stream's rows, as the fields of an alarm. */
static Alarm
count_rows(const Stream *stream)
{
	Alarm sum = {.bytes = alarm_own_removals(stream),
				 .clock_lead = PG_INT64_MIN};
	TimestampTz latest = 0;
	TimerScan scan;

	timer_scan_begin(&scan, stream->relid, FIRST_PLACE, SnapshotAny);
	while (timer_scan_next(&scan))
	{
		sum.last_number = Max(sum.last_number, scan.timer.place.number);
		if (scan.state < ROW_ADDING)
			continue;
		sum.bytes += scan.timer.bytes;
		latest = Max(latest, scan.timer.scheduled_at);
	}
	timer_scan_end(&scan);
	note_clock(&sum, latest);
	return sum;
}

/* Does the alarm's sum need counting? */
static bool
needs_count(const Stream *stream, Accuracy accuracy)
{
	const Alarm *alarm = alarm_lock(stream);
	bool needs = alarm->counted_at == 0 ||
				 (accuracy >= SUM_EXACT && alarm->may_be_high) ||
				 (accuracy == SUM_RECENT &&
				  background_clock_ms() > alarm->counted_at + TRUSTED_COUNT_MS);

	alarm_unlock();
	return needs;
}

/*
 * Count the rows for the alarm.  Nobody changes timers before the first count.
 * A later one can be out by what others do meanwhile, until the next.
 */
static void
count(const Stream *stream)
{
	bool in_doubt = timers_in_doubt(stream);
	Alarm *alarm = alarm_lock(stream);
	Alarm before = *alarm;
	Alarm sum;

	alarm_unlock();
	sum = count_rows(stream);

	/* Rows that a vacuum may yet leave have numbers below this position. */
	sum.last_number = Max(sum.last_number, (int64) GetXLogInsertRecPtr());
	alarm = alarm_lock(stream);
	alarm->bytes = sum.bytes + Max(0, alarm->bytes - before.bytes);
	alarm->counted_at = background_clock_ms() + 1;
	alarm->may_be_high = in_doubt || alarm->in_doubt;
	if (before.counted_at == 0)
	{
		alarm->last_number = sum.last_number;
		alarm->clock_lead = sum.clock_lead;
	}
	alarm_unlock();
}

/* What counts against max_scheduled_bytes. */
int64
timers_bytes(Stream *stream, Accuracy accuracy)
{
	int64 bytes;

	if (stream->standby)
		return count_rows(stream).bytes;
	if (needs_count(stream, accuracy))
	{
		LOCKTAG lock = lock_briefly(stream, COUNT_LOCK);

		if (needs_count(stream, accuracy))
			count(stream);
		LockRelease(&lock, ExclusiveLock, false);
	}
	bytes = alarm_lock(stream)->bytes;
	alarm_unlock();
	return Max(0, bytes);
}

/* The record for a change.  The stream's lock is to last as long. */
static AlarmChange *
begin_change(Stream *stream)
{
	stream_keep_lock(stream->relid, RowExclusiveLock);
	timers_bytes(stream, SUM_AT_MOST);
	return alarm_change(stream);
}

/* Give a timer its number and its part of the bound, unless that is passed. */
static bool
try_to_admit(Stream *stream, Timer *timer, int64 limit)
{
	AlarmChange *change = begin_change(stream);
	Alarm *alarm = alarm_lock(stream);
	bool fits = alarm->bytes + timer->bytes <= limit;

	if (fits)
	{
		timer->place.number = ++alarm->last_number;
		alarm->bytes += timer->bytes;
		change->added_bytes += timer->bytes;
		reminder_add(&change->on_commit, timer->place, timer->place.due_at);
		note_clock(alarm, timer->scheduled_at);
	}
	alarm_unlock();
	return fits;
}

/* As try_to_admit, or raise SR003.  A restore keeps all that it brings. */
static void
admit(Stream *stream, Timer *timer)
{
	int64 limit =
		timer->restored ? PG_INT64_MAX : stream->settings.max_scheduled_bytes;
	int64 bytes;

	if (try_to_admit(stream, timer, limit))
		return;
	limit = settings_of_relation(stream->rel).max_scheduled_bytes;
	if (try_to_admit(stream, timer, limit + alarm_own_removals(stream)))
		return;
	bytes = timers_bytes(stream, SUM_RECENT) - alarm_own_removals(stream);
	if (!try_to_admit(stream, timer, limit + alarm_own_removals(stream)))
		ereport(
			ERROR,
			(errcode(ERRCODE_STREAM_FULL),
			 errmsg("stream \"%s\" has no room for another scheduled event",
					stream->name),
			 errdetail(
				 "Those that wait take %s, this one takes %s, and max_scheduled_bytes is %s.",
				 format_bytes(bytes), format_bytes(timer->bytes),
				 format_bytes(limit)),
			 errhint(
				 "Raise the bound with stream_ring.alter_stream(%s, max_scheduled_bytes => ...).",
				 quote_literal_cstr(stream->name))));
}

/* Delete a timer's row.  False if another has, or unless wait, may yet. */
bool
timer_remove(Stream *stream, Tables *tables, const Timer *timer, bool wait)
{
	AlarmChange *change = begin_change(stream);

	reminder_add(&change->on_abort, timer->place, timer->place.due_at);
	if (!row_try_delete(tables, &timer_table, &timer->head, wait))
		return false;
	change->removed_bytes += timer->bytes;
	return true;
}

/* An id's latest row that is not void, or NULL. */
static Timer *
latest_row(Tables *tables, Oid stream, const char *id, RowState *state)
{
	Timer timer = {.head = {.stream = stream, .consumer = id}};
	Timer *found = NULL;
	RowScan scan;

	*state = ROW_VOID;
	row_scan_begin(
		&scan, tables,
		(RowQuery){&timer_table, "_timer_by_id", &timer, 2, true, SnapshotAny});
	while (*state == ROW_VOID && row_scan_next(&scan, &timer))
		*state = row_scan_state(&scan, &timer.head);
	if (*state == ROW_GONE)
		timer = (Timer){.place = timer.place};
	if (*state != ROW_VOID)
		found = row_copy(&timer_table, &timer);
	row_scan_end(&scan);
	return found;
}

/*
 * An id's timer, which another transaction may be adding or have; or NULL.
 * Whoever deleted the latest row may have added another since the index was
 * read, so only a second look can tell that there is none.
 */
static Timer *
timer_find(Tables *tables, Oid stream, const char *id, RowState *state)
{
	for (int64 gone = -1;;)
	{
		Timer *timer = latest_row(tables, stream, id, state);

		if (*state != ROW_GONE)
			return timer;
		if (timer->place.number == gone)
			return NULL;
		gone = timer->place.number;
	}
}

/* Remove an id's timer, or wait for whoever is adding it and return false. */
static bool
take_away(Stream *stream, Tables *tables, const Timer *timer, RowState state)
{
	if (state == ROW_ADDING)
	{
		XactLockTableWait(timer->head.xmin, NULL, NULL, XLTW_None);
		return false;
	}
	if (!has_privs_of_role(GetUserId(), timer->owner) &&
		!stream_permits(stream->relid, STREAM_ALTER, GetUserId()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("another role has scheduled event \"%s\" of stream \"%s\"",
					timer->head.consumer, stream->name),
			 errhint(
				 "Only that role, its members and the stream's owner can cancel or replace it.")));
	return timer_remove(stream, tables, timer, true);
}

/*
 * Keep a timer waiting until this transaction ends, so that whoever gets its
 * event sees all that the transaction has done.  False if it has gone.
 *
 * Transactions that overlap would keep it for ever.  So once it is due, a
 * newcomer first gives the others time to end, and the worker to publish it.
 */
static bool
keep_waiting(Stream *stream, Tables *tables, const Timer *timer, RowState state)
{
	bool makes_way = state == ROW_TAKEN && !alarm_has_changes() &&
					 timer->place.due_at <= GetCurrentTimestamp();
	AlarmChange *change;

	for (int64 end = makes_way ? background_clock_ms() + MAKE_WAY_MS : 0;
		 makes_way && background_clock_ms() < end;)
	{
		const Timer *latest;

		pause_usecs(1000);
		latest =
			timer_find(tables, stream->relid, timer->head.consumer, &state);
		if (latest == NULL || latest->place.number != timer->place.number)
			return false;
	}
	change = begin_change(stream);
	reminder_add(&change->on_commit, timer->place, timer->place.due_at);
	reminder_add(&change->on_abort, timer->place, timer->place.due_at);
	return row_try_share(tables, &timer_table, &timer->head);
}

/* Store a new timer.  An id's lock, or its deleted row, keeps rivals out. */
static void
add(Stream *stream, Tables *tables, Timer *timer)
{
	admit(stream, timer);
	row_write(tables, &timer_table, timer);
}

/* Store a timer that has an id.  False if the id's earlier one stays. */
static bool
add_named(Stream *stream, Tables *tables, Timer *timer, bool replace)
{
	const char *id = timer->head.consumer;
	uint32 hash = hash_bytes((const unsigned char *) id, (int) strlen(id));

	for (;;)
	{
		LOCKTAG lock = lock_briefly(stream, hash | 1);
		RowState state;
		const Timer *old = timer_find(tables, stream->relid, id, &state);

		if (old == NULL)
			add(stream, tables, timer);
		LockRelease(&lock, ExclusiveLock, false);
		if (old == NULL)
			return true;
		if (!replace && state != ROW_ADDING)
		{
			if (keep_waiting(stream, tables, old, state))
				return false;
		}
		else if (take_away(stream, tables, old, state))
		{
			add(stream, tables, timer);
			return true;
		}
	}
}

/*
 * Have an event published when the timer is due.  The caller fills in the id,
 * the times and the owner.  Returns false if an earlier timer stays instead.
 */
bool
timer_schedule(Stream *stream, Timer *timer, const Event *event, bool replace)
{
	const char *id = timer->head.consumer;
	Tables tables = {0};
	bool added = true;

	if (EventContentBytes(event) > MAX_TIMER_BYTES && !timer->restored)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("event is too large to be scheduled for stream \"%s\"",
						stream->name),
				 errdetail("The limit is %s.", format_bytes(MAX_TIMER_BYTES)),
				 errhint("Schedule a reference to the data.")));
	timer->head.stream = stream->relid;
	timer->bytes = (int64) (ROW_BYTES + EventContentBytes(event) +
							(id != NULL ? 2 * strlen(id) : 0));
	timer->key = row_value(event->key, event->key_bytes);
	timer->headers = row_value(event->headers, event->headers_bytes);
	timer->payload = row_value(event->payload, event->payload_bytes);
	if (id == NULL)
		add(stream, &tables, timer);
	else
		added = add_named(stream, &tables, timer, replace);
	tables_close(&tables);
	return added;
}

/* Cancel an id's timer.  Returns whether it had one. */
bool
timer_unschedule(Stream *stream, const char *id)
{
	Tables tables = {0};
	const Timer *timer;
	RowState state;

	do
		timer = timer_find(&tables, stream->relid, id, &state);
	while (timer != NULL && !take_away(stream, &tables, timer, state));
	tables_close(&tables);
	return timer != NULL;
}

/* Does the timer's event match? */
static bool
is_wanted(TimerScan *scan, Filter *filter)
{
	MemoryContext old = MemoryContextSwitchTo(scan->rows.row_context);
	Event event = {.payload = ""};
	bool wanted;

	event.key = row_value_bytes(scan->timer.key, &event.key_bytes);
	event.headers = row_value_bytes(scan->timer.headers, &event.headers_bytes);
	wanted = filter_judge(filter, &event) != VIEW_NOTHING;
	MemoryContextSwitchTo(old);
	return wanted;
}

/*
 * Cancel the timers that match, and return how many.  With NULL that is all,
 * and the caller has the stream to itself.
 */
int64
timers_remove(Stream *stream, Filter *filter)
{
	int64 events = 0;
	TimerScan scan;

	timer_scan_begin(&scan, stream->relid, FIRST_PLACE, NULL);
	while (timer_scan_next(&scan))
		if (filter == NULL || is_wanted(&scan, filter))
			events += timer_remove(stream, &scan.tables, &scan.timer, true);
	timer_scan_end(&scan);

	/* A test's cleaner may have truncated the table before. */
	if (filter == NULL)
		count(stream);
	return events;
}

/* Has the stream any row, even a dead one? */
bool
timers_exist(Oid stream)
{
	TimerScan scan;
	bool exist;

	timer_scan_begin(&scan, stream, FIRST_PLACE, SnapshotAny);
	exist = timer_scan_next(&scan);
	timer_scan_end(&scan);
	return exist;
}

/* Delete the rows of a stream that has been dropped. */
void
timers_forget(Oid stream)
{
	Tables tables = {0};

	row_delete_all(&tables, &timer_table, stream, NULL);
	tables_close(&tables);
}

/*
 * Have the stream's timers looked at once this transaction commits.  Nothing in
 * shared memory knows of them after a restart, a promotion or a copy.
 */
void
timers_review(Stream *stream, bool only_if_unknown)
{
	bool known;

	if (stream->standby)
		return;
	known = alarm_lock(stream)->is_reviewed;
	alarm_unlock();
	if (known && only_if_unknown)
		return;
	if (timers_exist(stream->relid))
	{
		AlarmChange *change = alarm_change(stream);

		reminder_add(&change->on_commit, FIRST_PLACE, DT_NOBEGIN);
		change->on_abort = change->on_commit;
		change->ends_rest = true;
	}
	alarm_lock(stream)->is_reviewed = true;
	alarm_unlock();
}
