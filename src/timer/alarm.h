/*
 * alarm.h
 *	  When each stream's timers next need a look, in shared memory.
 */
#ifndef SR_TIMER_ALARM_H
#define SR_TIMER_ALARM_H

#include "lib/ilist.h"
#include "stream/stream.h"

/* Where a timer stands among those of its stream. */
typedef struct Place
{
	TimestampTz due_at;
	int64 number; /* rises in the order of scheduling */
} Place;

#define FIRST_PLACE ((Place){DT_NOBEGIN, 0})

/* Look at the timers from a place on, at a time. */
typedef struct Reminder
{
	Place from;
	TimestampTz at; /* DT_NOEND: never */
} Reminder;

#define NO_REMINDER ((Reminder){{DT_NOEND, 0}, DT_NOEND})

/* All of it is read and written between alarm_lock and alarm_unlock. */
typedef struct Alarm
{
	StreamKey key;
	dlist_node in_set; /* unless next.at is DT_NOEND */
	Reminder next;
	TimestampTz set_at;
	int rest_ms; /* doubles with each turn that gets nowhere */
	int64 rests_until;
	bool is_reviewed; /* it covers the timers from before the server started */

	/* Of the timers that wait, or that open transactions add; see timers.c. */
	int64 bytes;
	int64 counted_at; /* by background_clock_ms; 0: never */
	int64 last_number;

	/* A prepared transaction may have timers, and its end tells nobody. */
	bool in_doubt;
	bool may_be_high; /* bytes has not been counted since */

	/* For a clock that has been set back; see fire.c. */
	int64 clock_lead;
	TimestampTz ahead_from;
} Alarm;

/* What a subtransaction has done to one stream's timers. */
typedef struct AlarmChange
{
	Alarm *alarm;
	StreamKey key;
	SubTransactionId subtransaction;
	int64 added_bytes;
	int64 removed_bytes;
	Reminder on_commit;
	Reminder on_abort;
	bool ends_rest;
} AlarmChange;

extern void alarm_request_shmem(void);
extern void alarm_init_shmem(void);

extern Alarm *alarm_lock(const Stream *stream);
extern void alarm_unlock(void);
extern void reminder_add(Reminder *reminder, Place from, TimestampTz at);

extern AlarmChange *alarm_change(const Stream *stream);
extern int64 alarm_own_removals(const Stream *stream);
extern bool alarm_has_changes(void);
extern List *alarm_changed_streams(void);
extern Alarm alarm_take(const Stream *stream);
extern void alarm_roll_back(SubTransactionId id);
extern void alarm_end_transaction(bool commit, bool prepared);

extern bool alarm_watch(void);
extern StreamKey alarm_first(Oid database, const List *except, long *wait_ms);
extern void alarm_rest(StreamKey key);
extern void alarm_set_crowded(bool crowded);
extern bool alarm_is_crowded(void);

#endif
