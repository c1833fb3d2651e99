/*
 * alarm.c
 *	  When each stream's timers next need a look, in shared memory.
 *
 * A stream's alarm says when to look at its timers, and from which of them on.
 * So nobody polls the table, and a look passes no rows of timers long gone.
 *
 * The worker that looks takes the alarm, which clears it, and sets it again for
 * the first timer that it has left.  It passes over the timers that an open
 * transaction has added, locked or removed.  That transaction sets the alarm
 * for them when it ends.
 */
#include "postgres.h"

#include "access/xact.h"
#include "format/clock.h"
#include "miscadmin.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "timer/alarm.h"
#include "util/background.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#define TRANCHE_NAME "StreamRingAlarms"
#define MIN_REST_MS 4
#define MAX_REST_MS 1000

/* Nothing tells of a change of the clock, so a sleep is no longer than this. */
#define MAX_WAIT_MS 10000

typedef struct Alarms
{
	LWLock *lock;
	dlist_head set;
	bool crowded; /* a database with due timers is waiting for a worker */
	Alarm slots[FLEXIBLE_ARRAY_MEMBER]; /* one for each of the registry's */
} Alarms;

static Alarms *alarms;
static pg_atomic_uint64 *waiters; /* the launcher and the workers */

static List *changes; /* oldest first, in TopTransactionContext */

static Size
shmem_bytes(void)
{
	return offsetof(Alarms, slots) + registry_max_streams * sizeof(Alarm) +
		   wake_set_words() * sizeof(pg_atomic_uint64);
}

/* For shmem_request_hook. */
void
alarm_request_shmem(void)
{
	RequestAddinShmemSpace(shmem_bytes());
	RequestNamedLWLockTranche(TRANCHE_NAME, 1);
}

/* For shmem_startup_hook. */
void
alarm_init_shmem(void)
{
	bool found;

	alarms = ShmemInitStruct("stream_ring alarms", shmem_bytes(), &found);
	waiters = (pg_atomic_uint64 *) &alarms->slots[registry_max_streams];
	if (found)
		return;
	alarms->lock = &GetNamedLWLockTranche(TRANCHE_NAME)->lock;
	alarms->crowded = false;
	dlist_init(&alarms->set);
	for (int i = 0; i < registry_max_streams; i++)
		alarms->slots[i] = (Alarm){.next = NO_REMINDER};
	for (int i = 0; i < wake_set_words(); i++)
		pg_atomic_init_u64(&waiters[i], 0);
}

static bool
same_stream(StreamKey a, StreamKey b)
{
	return a.database == b.database && a.relid == b.relid;
}

static void
clear(Alarm *alarm)
{
	if (alarm->next.at != DT_NOEND)
		dlist_delete(&alarm->in_set);
	alarm->next = NO_REMINDER;
	alarm->set_at = 0;
}

/* The stream's alarm.  Hold it only for a moment: the lock is that of all. */
Alarm *
alarm_lock(const Stream *stream)
{
	StreamKey key = {MyDatabaseId, stream->relid};
	Alarm *alarm = &alarms->slots[registry_number(stream->shared)];

	LWLockAcquire(alarms->lock, LW_EXCLUSIVE);
	if (!same_stream(alarm->key, key))
	{
		clear(alarm);

		/* It may have timers, and prepared ones, from before the start. */
		*alarm = (Alarm){key, .next = {FIRST_PLACE, DT_NOEND}, .in_doubt = true,
						 .ahead_from = DT_NOBEGIN};
	}
	return alarm;
}

void
alarm_unlock(void)
{
	LWLockRelease(alarms->lock);
}

/* Make a reminder cover another as well. */
void
reminder_add(Reminder *reminder, Place from, TimestampTz at)
{
	if (from.due_at < reminder->from.due_at ||
		(from.due_at == reminder->from.due_at &&
		 from.number < reminder->from.number))
		reminder->from = from;
	reminder->at = Min(reminder->at, at);
}

/* The current subtransaction's record for a stream, to be added to. */
AlarmChange *
alarm_change(const Stream *stream)
{
	AlarmChange *change = changes != NIL ? llast(changes) : NULL;
	MemoryContext old;

	if (change != NULL && change->key.relid == stream->relid &&
		change->subtransaction == GetCurrentSubTransactionId())
		return change;
	old = MemoryContextSwitchTo(TopTransactionContext);
	change = palloc(sizeof(AlarmChange));
	*change = (AlarmChange){alarm_lock(stream),
							{MyDatabaseId, stream->relid},
							GetCurrentSubTransactionId(),
							.on_commit = NO_REMINDER,
							.on_abort = NO_REMINDER};
	alarm_unlock();
	changes = lappend(changes, change);
	MemoryContextSwitchTo(old);
	return change;
}

/* The bytes that this transaction has removed, which count until it commits. */
int64
alarm_own_removals(const Stream *stream)
{
	int64 bytes = 0;
	ListCell *cell;

	foreach(cell, changes)
		if (((const AlarmChange *) lfirst(cell))->key.relid == stream->relid)
			bytes += ((const AlarmChange *) lfirst(cell))->removed_bytes;
	return bytes;
}

/* Has this transaction done anything to timers? */
bool
alarm_has_changes(void)
{
	return changes != NIL;
}

/* The OIDs of the streams for which it has. */
List *
alarm_changed_streams(void)
{
	List *streams = NIL;
	ListCell *cell;

	foreach(cell, changes)
		streams = list_append_unique_oid(
			streams, ((const AlarmChange *) lfirst(cell))->key.relid);
	return streams;
}

/* Clear the alarm, unless this transaction fails.  Returns it as it was. */
Alarm
alarm_take(const Stream *stream)
{
	AlarmChange *change = alarm_change(stream);
	Alarm *alarm = alarm_lock(stream);
	Alarm taken = *alarm;

	reminder_add(&change->on_abort, taken.next.from, DT_NOBEGIN);
	clear(alarm);
	alarm_unlock();
	return taken;
}

/* Returns whether the alarm now rings sooner. */
static bool
set(Alarm *alarm, Reminder reminder)
{
	TimestampTz before = alarm->next.at;
	TimestampTz now;

	if (reminder.at == DT_NOEND)
		return false;
	now = GetCurrentTimestamp();
	if (before == DT_NOEND)
		dlist_push_tail(&alarms->set, &alarm->in_set);

	/* Alarms that have rung are served in turn, however old their timers. */
	reminder_add(&alarm->next, reminder.from, Max(reminder.at, now));
	alarm->set_at = Max(alarm->set_at, now);
	return alarm->next.at < before;
}

/* Apply the outcome of the changes since a subtransaction began. */
static void
settle(SubTransactionId since, bool commit, bool prepared)
{
	bool sooner = false;

	for (; changes != NIL &&
		   ((AlarmChange *) llast(changes))->subtransaction >= since;
		 changes = list_delete_last(changes))
	{
		const AlarmChange *change = llast(changes);
		Alarm *alarm = change->alarm;

		LWLockAcquire(alarms->lock, LW_EXCLUSIVE);
		if (same_stream(alarm->key, change->key))
		{
			if (!prepared)
				alarm->bytes -=
					commit ? change->removed_bytes : change->added_bytes;
			if (commit && change->ends_rest)
				alarm->rests_until = alarm->rest_ms = 0;
			alarm->in_doubt |= prepared;
			alarm->may_be_high |= prepared;
			sooner |= commit && set(alarm, change->on_commit);
			sooner |= (prepared || !commit) && set(alarm, change->on_abort);
		}
		LWLockRelease(alarms->lock);
	}
	if (sooner)
		wake_all(waiters);
}

/* After a subtransaction has failed. */
void
alarm_roll_back(SubTransactionId id)
{
	settle(id, false, false);
}

/* After the transaction has ended, or has been prepared.  Cannot fail. */
void
alarm_end_transaction(bool commit, bool prepared)
{
	settle(TopSubTransactionId, commit, prepared);
}

/*
 * Ask to be woken from wake_nap when an alarm is set for sooner.  Returns
 * whether the last such request still stood.
 */
bool
alarm_watch(void)
{
	return wake_watch(waiters);
}

/* The milliseconds until an alarm rings; negative if it has. */
static int64
time_left(const Alarm *alarm, TimestampTz now, int64 clock_ms)
{
	int64 usecs =
		clock_is_behind(now, alarm->set_at) ? 0 : alarm->next.at - now;
	int64 left = usecs / 1000 + (usecs > 0);

	return alarm->rests_until > clock_ms
			   ? Max(left, alarm->rests_until - clock_ms)
			   : left;
}

/*
 * The stream whose alarm has rung for longest: in a database, or with
 * InvalidOid in any but those listed.  If there is none, its relid is invalid,
 * and *wait_ms is lowered to when to ask again.
 */
StreamKey
alarm_first(Oid database, const List *except, long *wait_ms)
{
	TimestampTz now = GetCurrentTimestamp();
	int64 clock_ms = background_clock_ms();
	StreamKey first = {0};
	int64 least = 1;
	dlist_mutable_iter iter;

	LWLockAcquire(alarms->lock, LW_EXCLUSIVE);
	dlist_foreach_modify(iter, &alarms->set)
	{
		Alarm *alarm = dlist_container(Alarm, in_set, iter.cur);
		int64 left = time_left(alarm, now, clock_ms);

		if (OidIsValid(database) ? alarm->key.database != database
								 : list_member_oid(except, alarm->key.database))
			continue;
		if (left > 0)
			*wait_ms = (long) Min(Min(left, MAX_WAIT_MS), *wait_ms);
		else if (left < least &&
				 registry_number_of(alarm->key) != alarm - alarms->slots)
			clear(alarm);
		else if (left < least)
		{
			least = left;
			first = alarm->key;
		}
	}
	LWLockRelease(alarms->lock);
	return first;
}

/*
 * Have a stream's alarm rest, for twice as long as the last time.  Each turn
 * begins with this, and one that gets somewhere ends the rest.  So a stream
 * that is full, locked or damaged is tried less and less often.
 */
void
alarm_rest(StreamKey key)
{
	int slot = registry_number_of(key);

	LWLockAcquire(alarms->lock, LW_EXCLUSIVE);
	if (slot >= 0)
	{
		Alarm *alarm = &alarms->slots[slot];

		alarm->rest_ms = Min(Max(2 * alarm->rest_ms, MIN_REST_MS), MAX_REST_MS);
		alarm->rests_until = background_clock_ms() + alarm->rest_ms;
	}
	LWLockRelease(alarms->lock);
}

/* Only the launcher calls this.  A stale value is put right by the waking. */
void
alarm_set_crowded(bool crowded)
{
	if (crowded == alarms->crowded)
		return;
	alarms->crowded = crowded;
	wake_all(waiters);
}

/* Should a worker leave, for another database's sake? */
bool
alarm_is_crowded(void)
{
	return *(volatile bool *) &alarms->crowded;
}
