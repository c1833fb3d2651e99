/*
 * fire.c
 *	  Publishing the timers that are due.
 *
 * One transaction deletes their rows and publishes their events, so each event
 * is published exactly once.
 *
 * A timer that was scheduled while the clock was a year ahead would wait for a
 * year once that is put right.  So the alarm keeps the latest clock by which
 * any was scheduled, as its lead over one that nobody sets.  A timer whose
 * scheduled_at lies in the future goes by that clock.  No row is changed, so it
 * does no harm if it is the present clock that is wrong.
 */
#include "postgres.h"

#include "catalog/restoring.h"
#include "format/clock.h"
#include "publish/pending.h"
#include "publish/policy.h"
#include "timer/fire.h"
#include "util/background.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* One transaction publishes no more, nor more than a quarter of the stream. */
#define TURN_EVENTS 5000
#define TURN_BYTES (1024 * 1024)

/* The look for the next timer ends after so many that were cancelled. */
#define MAX_CANCELLED 1000

/* How often to look at a timer whose transaction will not say when it ends. */
#define RECHECK_USECS (USECS_PER_SEC / 10)

/* One transaction's work on a stream. */
typedef struct Turn
{
	Stream *stream;
	TimestampTz now;
	Space left;
	int64 events;
	bool is_held_up;
} Turn;

/* What keeps the stream from taking a due timer's event. */
static Holdup
find_holdup(Stream *stream, const Timer *timer, const Event *event, bool first)
{
	if (stream->settings.following || stream->settings.moved)
		return HOLDUP_MOVE;

	/* A stream that has had an event takes no more of a dump. */
	if (first && restoring_may_go_on(stream->relid, timer->restored))
		return HOLDUP_RESTORE;
	if (stream->settings.on_full == ON_FULL_REJECT && !stream->standby &&
		!pending_has_room_for(stream, event))
		return (int64) event_bytes(event) >
					   policy_largest_event(&stream->settings)
				   ? HOLDUP_TOO_LARGE
				   : HOLDUP_FULL;
	return HOLDUP_NONE;
}

/* Publish a scan's timer, unless another has it.  False ends the turn. */
static bool
publish(Turn *turn, TimerScan *scan)
{
	MemoryContext old = MemoryContextSwitchTo(scan->rows.row_context);
	Event event = timer_event(&scan->timer);
	bool fits = turn->events == 0 ||
				space_fits((Space){(int64) event_bytes(&event), 1}, turn->left);

	MemoryContextSwitchTo(old);
	if (!fits || find_holdup(turn->stream, &scan->timer, &event,
							 turn->events == 0) != HOLDUP_NONE)
	{
		turn->is_held_up = turn->events == 0;
		return false;
	}
	if (timer_remove(turn->stream, &scan->tables, &scan->timer, false))
	{
		pending_add(turn->stream, &event, NULL, 0);
		turn->left.bytes -= (int64) event_bytes(&event);
		turn->left.events--;
		turn->events++;
	}
	else
		scan->state = ROW_TAKEN;
	return true;
}

/*
 * Publish the timers from a place on that are due by a clock, which is the
 * present one or is ahead of it.  Returns what is left of them.  *first gets
 * the time of the first that it has met.
 */
static Reminder
fire_from(Turn *turn, Place from, int64 ahead_usecs, bool rechecks,
		  TimestampTz *first)
{
	Reminder next = NO_REMINDER;
	Reminder locked = NO_REMINDER;
	int cancelled = 0;
	TimerScan scan;
	const Place *place = &scan.timer.place;

	*first = DT_NOEND;
	timer_scan_begin(&scan, turn->stream->relid, from, SnapshotAny);
	while (timer_scan_next(&scan))
	{
		bool is_due = place->due_at <= turn->now + ahead_usecs;

		if (ahead_usecs > 0 &&
			!clock_is_behind(turn->now, scan.timer.scheduled_at))
			continue;
		if (scan.state < ROW_ADDING && (is_due || ++cancelled < MAX_CANCELLED))
			continue;
		*first = Min(*first, place->due_at);
		if (!is_due || (scan.state == ROW_FREE && !publish(turn, &scan)))
		{
			reminder_add(&next, *place,
						 is_due ? turn->now : place->due_at - ahead_usecs);
			break;
		}
		if (scan.state != ROW_FREE && rechecks)
			reminder_add(&locked, *place, turn->now);
	}
	timer_scan_end(&scan);
	if (locked.at != DT_NOEND)
		reminder_add(&next, locked.from, GetCurrentTimestamp() + RECHECK_USECS);
	return next;
}

/* If the clock has been set back, publish what is due by the earlier one. */
static TimestampTz
fire_ahead(Turn *turn, const Alarm *taken)
{
	int64 lead = turn->now - background_clock_ms() * 1000;
	Place from = {clock_is_behind(turn->now, taken->set_at)
					  ? DT_NOBEGIN
					  : taken->ahead_from};
	TimestampTz first;
	Reminder next;
	Alarm *alarm;

	if (!clock_is_behind(lead, taken->clock_lead))
		return DT_NOEND;
	next = fire_from(turn, from, taken->clock_lead - lead, true, &first);
	alarm = alarm_lock(turn->stream);
	alarm->ahead_from = first != DT_NOEND ? first : DT_NOBEGIN;
	if (first == DT_NOEND && alarm->clock_lead == taken->clock_lead)
		alarm->clock_lead = lead;
	alarm_unlock();
	return next.at;
}

/* Publish some of what is due, and set the stream's alarm for the rest. */
void
fire_due(Stream *stream)
{
	Space capacity = evict_capacity(&stream->settings);
	Turn turn = {stream, .left = {Min(TURN_BYTES, capacity.bytes / 4),
								  Min(TURN_EVENTS, capacity.events / 4)}};
	AlarmChange *change;
	TimestampTz first;
	Reminder next;
	Alarm taken;

	timers_bytes(stream, SUM_AT_MOST);
	taken = alarm_take(stream);
	stream_refresh_settings(stream);
	turn.now = GetCurrentTimestamp();

	/* A change of its settings sets the alarm again. */
	if (stream->settings.following || stream->settings.moved)
		return;
	next =
		fire_from(&turn, taken.next.from, 0, timers_in_doubt(stream), &first);
	next.at = Min(next.at, fire_ahead(&turn, &taken));

	change = alarm_change(stream);
	change->on_commit = next;
	change->ends_rest = !turn.is_held_up;
}

/* Publish in this transaction the timers due by a time.  Returns how many. */
int64
fire_now(Stream *stream, TimestampTz through)
{
	int64 events = 0;
	TimerScan scan;

	timer_scan_begin(&scan, stream->relid, FIRST_PLACE, NULL);
	while (timer_scan_next(&scan) && scan.timer.place.due_at <= through)
	{
		MemoryContext old = MemoryContextSwitchTo(scan.rows.row_context);
		Event event = timer_event(&scan.timer);

		MemoryContextSwitchTo(old);
		if (!timer_remove(stream, &scan.tables, &scan.timer, true))
			continue;
		pending_add(stream, &event, NULL, 0);
		events++;
	}
	timer_scan_end(&scan);
	return events;
}

/* Since when the stream's first timer has been due, or 0 if it is not. */
TimestampTz
fire_overdue_since(Stream *stream, Holdup *holdup)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz since = 0;
	TimerScan scan;
	const Timer *timer = &scan.timer;

	timer_scan_begin(&scan, stream->relid, FIRST_PLACE, SnapshotAny);
	while (since == 0 && timer_scan_next(&scan) && timer->place.due_at <= now)
	{
		Event event;

		if (scan.state < ROW_TAKEN)
			continue;
		event = timer_event(timer);
		since = Min(now, Max(timer->place.due_at, timer->scheduled_at));
		*holdup = find_holdup(stream, timer, &event, true);
		if (*holdup == HOLDUP_NONE && scan.state == ROW_TAKEN)
			*holdup = HOLDUP_LOCKED;
	}
	timer_scan_end(&scan);
	return since;
}
