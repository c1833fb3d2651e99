/*
 * pending.c
 *	  Events that the current transaction has published but not committed.
 *
 * Publishing checks what it can and keeps the events; pre-commit hands them to
 * their streams.  Each subtransaction saves the totals of a stream's events
 * before it first changes them, and its abort restores them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/lifecycle.h"
#include "catalog/restoring.h"
#include "format/erasure.h"
#include "miscadmin.h"
#include "publish/hand_over.h"
#include "publish/local_ids.h"
#include "publish/pending.h"
#include "publish/policy.h"
#include "publish/session_headers.h"
#include "replication/logicalworker.h"
#include "storage/predicate.h"
#include "stream/ack_horizon.h"
#include "stream/reservation.h"
#include "util/fault.h"
#include "util/subtransaction.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/* A transaction may always publish this to a stream, or twice its max_bytes. */
#define MAX_PENDING_BYTES ((int64) 64 * 1024 * 1024 * 1024)

/* Up to this many streams are found without a hash table. */
#define FEW_STREAMS 8

/* An event's time goes into gaps and holds, which a dump must carry in turn. */
#define MAX_RESTORED_TIME (1000 * INT64CONST(365) * USECS_PER_DAY)

/* What the transaction has for one stream. */
typedef struct Pending
{
	Oid relid;
	PendingEvents events;
	int level;		 /* the latest subtransaction to have saved the totals */
	bool may_refuse; /* its policy was reject when it was last published to */
	PendingArranger arranger;
	List *optional_tables; /* those that its optional events were about */
	LossReporter report_loss;
	LocalIds *ids;
	int64 checked_ids;
} Pending;

typedef struct PendingEntry
{
	Oid relid;
	Pending *pending;
} PendingEntry;

typedef struct SavedTotals
{
	Pending *pending;
	int level;
	int outer_level; /* the level that it had before */
	PendingTotals totals;
} SavedTotals;

/* All in TopTransactionContext. */
static List *pendings;
static HTAB *pending_table;
static List *saved_totals; /* by level, ascending */
static bool closed;
static bool preparing;

static Pending *
find_pending(Oid relid)
{
	PendingEntry *entry =
		pending_table ? hash_search(pending_table, &relid, HASH_FIND, NULL)
					  : NULL;

	for (int i = 0; i < Min(list_length(pendings), FEW_STREAMS); i++)
		if (((Pending *) list_nth(pendings, i))->relid == relid)
			return list_nth(pendings, i);
	return entry ? entry->pending : NULL;
}

static Pending *
new_pending(Oid relid)
{
	Pending *pending = palloc(sizeof(Pending));

	*pending = (Pending){.relid = relid, .level = 1};
	pending_events_init(&pending->events);
	pendings = lappend(pendings, pending);
	if (list_length(pendings) > FEW_STREAMS)
	{
		HASHCTL info = {.keysize = sizeof(Oid),
						.entrysize = sizeof(PendingEntry),
						.hcxt = TopTransactionContext};

		if (pending_table == NULL)
			pending_table = hash_create("stream_ring pending", 64, &info,
										HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
		((PendingEntry *) hash_search(pending_table, &relid, HASH_ENTER, NULL))
			->pending = pending;
	}
	return pending;
}

static bool
has_work(const Pending *pending)
{
	return pending != NULL && (pending->events.totals.events > 0 ||
							   pending->events.totals.duplicates > 0);
}

/* The stream's events, ready for the current subtransaction to change. */
static Pending *
open_pending(Stream *stream)
{
	int level = GetCurrentTransactionNestLevel();
	Pending *pending = find_pending(stream->relid);
	MemoryContext old;

	if (closed)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg(
				 "cannot publish to stream \"%s\" while the transaction is committing",
				 stream->name)));
	if (!has_work(pending))
		stream_keep_lock(stream->relid, RowExclusiveLock);

	old = MemoryContextSwitchTo(TopTransactionContext);
	if (pending == NULL)
		pending = new_pending(stream->relid);
	if (pending->level < level)
	{
		SavedTotals *saved = palloc(sizeof(SavedTotals));

		*saved = (SavedTotals){pending, level, pending->level,
							   pending->events.totals};
		saved_totals = lappend(saved_totals, saved);
		pending->level = level;
	}
	MemoryContextSwitchTo(old);
	pending->may_refuse = stream->settings.on_full == ON_FULL_REJECT;
	return pending;
}

/* As open_pending, for one who is about to add new events or restored ones. */
static Pending *
open_to_add(Stream *stream, bool restore)
{
	int64 limit = Max(MAX_PENDING_BYTES, 2 * stream->settings.max_bytes);
	const PendingTotals *totals;
	Pending *pending;

	FAULT_POINT("publish");
	if (!restore)
		stream_require_in_service(stream);
	reservation_require(stream);
	pending = open_pending(stream);
	totals = &pending->events.totals;
	if (totals->events > 0 && (totals->restored.seq > 0) != restore)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot both restore and publish events of stream \"%s\" in one transaction",
				 stream->name),
			 errhint("Give seq and published_at for every row, or for none.")));
	if (totals->end > limit)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("transaction has published too much to stream \"%s\"",
						stream->name),
				 errdetail("The limit is %s.", format_bytes(limit)),
				 errhint("Commit more often.")));
	return pending;
}

/* What the event takes, or 0 if the stream can never store it. */
static int64
storable_bytes(const Event *event, int64 largest)
{
	int64 bytes;

	if (event->key_bytes > MAX_KEY_BYTES ||
		event->headers_bytes > MAX_HEADERS_BYTES ||
		event->payload_bytes > MAX_PAYLOAD_BYTES)
		return 0;
	bytes = (int64) event_bytes(event);
	return bytes <= largest ? bytes : 0;
}

static void
report_oversized(Stream *stream, const Event *event, int code)
{
	if (event->key_bytes > MAX_KEY_BYTES)
		ereport(ERROR,
				(errcode(code),
				 errmsg("key is too long for stream \"%s\"", stream->name),
				 errdetail("It has %u bytes, and the limit is %d.",
						   event->key_bytes, MAX_KEY_BYTES),
				 errhint("Use a hash of it as the key.")));
	if (event->headers_bytes > MAX_HEADERS_BYTES)
		ereport(
			ERROR,
			(errcode(code),
			 errmsg("headers are too large for stream \"%s\"", stream->name),
			 errdetail(
				 "As jsonb, with any from stream_ring.headers, they have %u bytes, and the limit is %d.",
				 event->headers_bytes, MAX_HEADERS_BYTES),
			 errhint("Put the rest in the payload.")));
	if (event->payload_bytes > MAX_PAYLOAD_BYTES)
		ereport(
			ERROR,
			(errcode(code),
			 errmsg("payload is too large for stream \"%s\"", stream->name),
			 errdetail("It has %u bytes, and the limit for any stream is %d.",
					   event->payload_bytes, MAX_PAYLOAD_BYTES),
			 errhint("Split it, or publish a reference to the data.")));
	ereport(
		ERROR,
		(errcode(code),
		 errmsg("event is too large for stream \"%s\"", stream->name),
		 errdetail(
			 "Its key and payload have %u bytes. With max_bytes at %s, the limit is %lld.",
			 event->key_bytes + event->payload_bytes,
			 format_bytes(stream->settings.max_bytes),
			 (long long) (policy_largest_event(&stream->settings) -
						  (int64) (event_bytes(event) - event->key_bytes -
								   event->payload_bytes))),
		 errhint(
			 "Raise max_bytes with stream_ring.alter_stream, or publish a reference to the data.")));
}

/* Raise the error that publishing the event would, whatever max_bytes is. */
void
pending_check_limits(Stream *stream, const Event *event)
{
	if (storable_bytes(event, PG_INT64_MAX) == 0)
		report_oversized(stream, event, ERRCODE_PROGRAM_LIMIT_EXCEEDED);
}

/* Raise the error that publishing the event would for its size. */
void
pending_check_size(Stream *stream, const Event *event)
{
	if (storable_bytes(event, policy_largest_event(&stream->settings)) == 0)
		report_oversized(stream, event, ERRCODE_PROGRAM_LIMIT_EXCEEDED);
}

/*
 * Under reject, fail now if it is already certain that the events will not fit.
 */
static void
require_room(Stream *stream, const Pending *pending, int64 bytes, int64 events)
{
	const PendingTotals *totals = &pending->events.totals;
	Space needed;

	if (stream->settings.on_full != ON_FULL_REJECT || events == 0)
		return;
	needed = policy_least_needed(&stream->settings, totals->event_bytes + bytes,
								 totals->events + events);
	if (!ack_horizon_leaves_room(stream, needed))
		policy_report_full(stream, needed, events);
}

/* Mark the ids that are committed, or that this transaction has used. */
static bool *
find_repeats(Stream *stream, Pending *pending, const HashedId *ids, int count)
{
	bool *repeats = palloc0(count * sizeof(bool));
	bool first = pending->ids == NULL;
	int64 checked;

	if (stream->settings.dedupe_ids == 0 &&
		settings_of_relation(stream->rel).dedupe_ids == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("stream \"%s\" keeps no dedupe ids", stream->name),
			 errhint(
				 "Say how many it should keep, with stream_ring.alter_stream(%s, dedupe_ids => ...).",
				 quote_literal_cstr(stream->name))));
	if (first)
		pending->ids = local_ids_create(count);
	for (int i = 0; i < count; i++)
	{
		if (!DedupeIdIsSet(&ids[i].id))
			continue;
		repeats[i] = !local_ids_add(pending->ids, &ids[i]);
		pending->events.totals.local_ids += !repeats[i];
	}
	checked = lifecycle_is_reset(stream->relid)
				  ? 0
				  : dedupe_find_seen(stream, ids, count, repeats);
	if (first)
		pending->checked_ids = checked;
	return repeats;
}

/*
 * ids may be NULL.  The events get the session's headers too.  Returns how many
 * were not repeats.
 */
int
pending_publish(Stream *stream, Event *events, const HashedId *ids, int count)
{
	Pending *pending = open_to_add(stream, false);
	int64 largest = policy_largest_event(&stream->settings);
	bool *repeats = NULL;
	int64 bytes = 0;
	int taken = count;

	if (session_headers_are_set())
		session_headers_add(events, count);
	for (int i = 0; i < count; i++)
	{
		int64 more = storable_bytes(&events[i], largest);

		if (more == 0)
			report_oversized(stream, &events[i],
							 ERRCODE_PROGRAM_LIMIT_EXCEEDED);
		bytes += more;
	}
	if (ids != NULL)
		repeats = find_repeats(stream, pending, ids, count);
	for (int i = 0; repeats != NULL && i < count; i++)
	{
		bytes -= repeats[i] ? (int64) event_bytes(&events[i]) : 0;
		taken -= repeats[i];
	}
	require_room(stream, pending, bytes, taken);

	pending_events_expect(
		&pending->events,
		bytes + 2 * MAX_EVENT_PREFIX_BYTES +
			(ids ? (int64) (sizeof(HashedId) + sizeof(int32)) * count : 0));
	for (int i = 0; i < count; i++)
		if (ids == NULL || !DedupeIdIsSet(&ids[i].id))
			pending_events_add(&pending->events, &(PendingEvent){events[i]});
		else if (!repeats[i])
			pending_events_add(&pending->events,
							   &(PendingEvent){events[i], false, NOTE_ID,
											   (const char *) &ids[i],
											   sizeof(HashedId)});
	pending->events.totals.duplicates += count - taken;
	return taken;
}

/*
 * Add an event just as it is.  One that is too large follows the policy.  note
 * may be NULL, and is for the stream's PendingArranger.
 */
void
pending_add(Stream *stream, const Event *event, const void *note,
			int note_bytes)
{
	Pending *pending = open_to_add(stream, false);
	PendingEvent added = {*event, false, note ? NOTE_CAPTURE : NOTE_NONE, note,
						  note ? note_bytes : 0};
	int64 bytes =
		storable_bytes(event, policy_largest_event(&stream->settings));

	added.oversized = bytes == 0;
	if (added.oversized && stream->settings.on_full == ON_FULL_REJECT)
	{
		stream_count(stream, COUNT_REJECTED, 1);
		report_oversized(stream, &added.event, ERRCODE_STREAM_FULL);
	}
	require_room(stream, pending, bytes, 1);
	pending_events_add(&pending->events, &added);
}

/* As pending_add, with the session's headers. */
void
pending_capture(Stream *stream, const Event *event, const void *note,
				int note_bytes)
{
	Event added = *event;

	/* The event of a row that a subscription brings is copied from there. */
	if (stream->settings.following && IsLogicalWorker())
		return;
	if (session_headers_are_set())
		session_headers_add(&added, 1);
	pending_add(stream, &added, note, note_bytes);
}

/*
 * For the event that was just added.  If a transaction has only such events for
 * a stream, and cannot store them, it reports that and commits all the same.
 */
void
pending_make_optional(Stream *stream, Oid table, LossReporter report)
{
	Pending *pending = open_pending(stream);
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);

	pending->events.totals.optional++;
	pending->optional_tables =
		list_append_unique_oid(pending->optional_tables, table);
	pending->report_loss = report;
	MemoryContextSwitchTo(old);
}

static bool
is_optional(const Pending *pending)
{
	const PendingTotals *totals = &pending->events.totals;

	return totals->optional > 0 && totals->optional == totals->events;
}

static void
give_up(Pending *pending)
{
	ListCell *cell;

	foreach(cell, pending->optional_tables)
		pending->report_loss(pending->relid, lfirst_oid(cell));
	pending_events_discard(&pending->events);
}

/* The transaction's events for the stream may be out of order. */
void
pending_arrange_with(Stream *stream, PendingArranger arranger)
{
	open_pending(stream)->arranger = arranger;
}

/*
 * Would the stream store the event, with what is pending, and evict nothing
 * that is unacknowledged?  Only the event's lengths are looked at.
 */
bool
pending_has_room_for(Stream *stream, const Event *event)
{
	const Pending *pending = find_pending(stream->relid);
	PendingTotals totals =
		pending ? pending->events.totals : (PendingTotals){0};
	int64 bytes =
		storable_bytes(event, policy_largest_event(&stream->settings));

	return bytes > 0 && reservation_claim(stream) &&
		   ack_horizon_leaves_room(
			   stream,
			   policy_most_needed(&stream->settings, totals.event_bytes + bytes,
								  totals.events + 1));
}

/* If the room is gone by then, the commit fails, whatever the policy. */
void
pending_publish_undroppable(Stream *stream, const Event *event)
{
	Pending *pending = open_to_add(stream, false);

	pending_events_add(&pending->events, &(PendingEvent){*event});
	pending->events.totals.must_fit = true;
}

/*
 * Add an event with the numbers and time that it had in a dump.  Its txn may be
 * 0.
 */
void
pending_restore(Stream *stream, const StoredEvent *stored)
{
	Pending *pending = open_to_add(stream, true);
	RestoreNote note = {stored->seq, stored->published_at, stored->txn,
						stored->last_in_txn, stored->event.guessed};
	const RestoreNote *last = &pending->events.totals.restored;

	if (note.seq <= last->seq || note.seq > MAX_RESTORED_SEQ || note.txn < 0 ||
		note.txn > note.seq || note.published_at < -MAX_RESTORED_TIME ||
		note.published_at > MAX_RESTORED_TIME ||
		(last->seq > 0 && note.published_at < last->published_at))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("event %lld is out of order for stream \"%s\"",
					(long long) note.seq, stream->name),
			 errdetail(
				 "seq must rise from 1 to at most 2^53, txn must not be above it, and published_at must lie between the years 1001 and 2998 and never fall."),
			 errhint(
				 "To publish new events, give only key, payload and headers.")));
	pending_check_size(stream, &stored->event);

	/* A follower is out of service already, until take_over. */
	if (last->seq == 0 && !stream->settings.following)
		restoring_note_data(stream->relid);
	pending_events_add(&pending->events,
					   &(PendingEvent){stored->event, false, NOTE_RESTORE,
									   (const char *) &note, sizeof(note)});
	pending->events.totals.restored = note;
}

/* For TRUNCATE: forget what has been published so far, and its ids. */
void
pending_discard(Stream *stream)
{
	Pending *pending;

	if (!has_work(find_pending(stream->relid)))
		return;
	pending = open_pending(stream);
	pending_events_discard(&pending->events);
	if (pending->ids != NULL)
		local_ids_forget(pending->ids, PG_INT64_MAX);
}

/*
 * Streams that may refuse come first, so that a refusal finds nothing evicted
 * yet.
 */
static int
compare_pendings(const ListCell *a, const ListCell *b)
{
	const Pending *x = lfirst(a);
	const Pending *y = lfirst(b);

	if (x->may_refuse != y->may_refuse)
		return y->may_refuse - x->may_refuse;
	return (x->relid > y->relid) - (x->relid < y->relid);
}

/* End publishing.  Returns whether there is anything to hand over. */
static bool
close_pendings(void)
{
	ListCell *cell;

	closed = true;
	foreach(cell, pendings)
	{
		Pending *pending = lfirst(cell);

		if (has_work(pending) && !lifecycle_is_dropped(pending->relid))
			continue;
		pending_events_release(&pending->events);
		pendings = foreach_delete_current(pendings, cell);
	}
	return pendings != NIL;
}

/* Fill out with the events in their final order. */
static void
arrange(Stream *stream, const Pending *pending, PendingEvents *out)
{
	PendingCursor cursor;

	pending_events_init(out);
	pending_cursor_begin(&cursor, &pending->events);
	pending->arranger(stream, &cursor, out);
	pending_cursor_end(&cursor);
	out->totals.duplicates = pending->events.totals.duplicates;
	out->totals.must_fit = pending->events.totals.must_fit;
}

/*
 * Hand each event that the transaction has for the stream to the sink, in its
 * final order.
 */
void
pending_list(Stream *stream,
			 void (*emit)(void *sink, const Event *event, bool last),
			 void *sink)
{
	const Pending *pending = find_pending(stream->relid);
	PendingEvents arranged;
	PendingCursor cursor;

	if (!has_work(pending))
		return;
	if (pending->arranger != NULL)
		arrange(stream, pending, &arranged);
	pending_cursor_begin(&cursor, pending->arranger != NULL ? &arranged
															: &pending->events);
	for (int64 left = cursor.events->totals.events;
		 pending_cursor_next(&cursor); left--)
	{
		CHECK_FOR_INTERRUPTS();
		if (!cursor.current.oversized)
			emit(sink, &cursor.current.event, left == 1);
	}
	pending_cursor_end(&cursor);
	if (pending->arranger != NULL)
		pending_events_release(&arranged);
}

/* Put others in the place of the events.  A rollback brings those back. */
static void
replace_events(Stream *stream, const PendingEvents *others)
{
	PendingEvents *events = &open_pending(stream)->events;
	PendingTotals *totals = &events->totals;
	PendingCursor cursor;

	totals->start = totals->end;
	totals->event_bytes = totals->events = totals->ids = 0;
	pending_cursor_begin(&cursor, others);
	while (pending_cursor_next(&cursor))
		pending_events_add(events, &cursor.current);
	pending_cursor_end(&cursor);
}

/* Erase some of the transaction's events for the stream.  Returns how many. */
int64
pending_erase(Stream *stream, bool (*is_meant)(void *arg, const Event *event),
			  void *arg, bool keep_key)
{
	const Pending *pending = find_pending(stream->relid);
	PendingEvents erased;
	PendingCursor cursor;
	int64 events = 0;

	if (!has_work(pending))
		return 0;
	pending_events_init(&erased);
	pending_cursor_begin(&cursor, &pending->events);
	while (pending_cursor_next(&cursor))
	{
		PendingEvent added = cursor.current;

		CHECK_FOR_INTERRUPTS();
		if (!added.oversized && erase_would_change(&added.event, keep_key) &&
			is_meant(arg, &added.event))
		{
			added.event = erase_event(&added.event, keep_key);
			events++;
		}
		pending_events_add(&erased, &added);
	}
	pending_cursor_end(&cursor);
	if (events > 0)
		replace_events(stream, &erased);
	pending_events_release(&erased);
	return events;
}

/* Tell SERIALIZABLE readers of the streams that these are being written. */
static void
check_conflicts(void)
{
	ListCell *cell;

	foreach(cell, pendings)
	{
		Stream stream;

		stream_open_locked(&stream, ((Pending *) lfirst(cell))->relid);
		CheckForSerializableConflictIn(stream.rel, NULL, InvalidBlockNumber);
		stream_close(&stream);
	}
}

static void
hand_over_one(void *arg)
{
	Pending *pending = arg;
	Stream stream;

	stream_open_locked(&stream, pending->relid);
	if (pending->arranger != NULL)
	{
		PendingEvents arranged;

		arrange(&stream, pending, &arranged);
		pending_events_release(&pending->events);
		pending->events = arranged;
	}
	hand_over(&stream, &pending->events, pending->checked_ids, preparing);
	stream_close(&stream);
}

/*
 * A transaction that is left prepared stops a stream's readers, so its owner
 * must have agreed.  All streams are asked before any evicts for it.
 */
static void
require_two_phase(Pending *pending)
{
	Stream stream;

	stream_open_locked(&stream, pending->relid);
	if (pending->events.totals.restored.seq > 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction that has restored events of stream \"%s\"",
				 stream.name),
			 errhint("Use COMMIT.")));
	if (!stream.settings.two_phase && !is_optional(pending))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction that has published to stream \"%s\"",
				 stream.name),
			 errdetail(
				 "Its readers would stop at these events until the transaction has ended."),
			 errhint(
				 "To allow that, run stream_ring.alter_stream(%s, two_phase => true).",
				 quote_literal_cstr(stream.name))));
	if (!stream.settings.two_phase)
		give_up(pending);
	stream_close(&stream);
}

/* Ahead of pending_hand_over, in a transaction that is being prepared. */
void
pending_check_prepare(void)
{
	ListCell *cell;

	if (lifecycle_has_changes())
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot PREPARE a transaction that has created, changed or dropped a stream"),
			 errdetail("Trimming and erasing are changes too."),
			 errhint("Do that in a transaction of its own, and use COMMIT.")));
	preparing = true;
	close_pendings();
	foreach(cell, pendings)
		require_two_phase(lfirst(cell));
}

/*
 * Store the transaction's events, just before it commits or is prepared.
 *
 * Storing may evict, and a failure does not bring those events back.  So the
 * server's own check for a serialization failure, which comes after this, is
 * run first as well.  Once it has passed, other transactions give way to this
 * one.  A reader may come between it and the append, so conflicts are looked
 * for a second time.
 */
void
pending_hand_over(void)
{
	ListCell *cell;

	if (!close_pendings() && !lifecycle_has_changes())
		return;
	list_sort(pendings, compare_pendings);
	if (IsolationIsSerializable())
	{
		check_conflicts();
		PreCommit_CheckForSerializationFailure();
	}
	lifecycle_pre_commit(false);
	foreach(cell, pendings)
	{
		Pending *pending = lfirst(cell);

		if (!is_optional(pending))
			hand_over_one(pending);
		else if (!subtransaction_try(hand_over_one, pending))
			give_up(pending);
		pending_events_release(&pending->events);
	}
	lifecycle_pre_commit(true);
	if (IsolationIsSerializable())
		check_conflicts();
	if (pendings != NIL)
		FAULT_POINT("before_commit");
}

void
pending_end_subtransaction(bool commit)
{
	int level = GetCurrentTransactionNestLevel();

	for (int i = list_length(saved_totals) - 1; i >= 0; i--)
	{
		SavedTotals *saved = list_nth(saved_totals, i);
		Pending *pending = saved->pending;

		if (saved->level < level)
			break;
		if (commit && saved->outer_level < level - 1)
		{
			/* The parent has saved nothing of this stream, and takes these. */
			pending->level = saved->level = level - 1;
			continue;
		}
		if (!commit)
		{
			local_ids_forget(pending->ids, pending->events.totals.local_ids -
											   saved->totals.local_ids);
			pending_events_roll_back(&pending->events, &saved->totals);
		}
		pending->level = saved->outer_level;
		saved_totals = list_delete_nth_cell(saved_totals, i);
		pfree(saved);
	}
}

void
pending_forget(void)
{
	pendings = saved_totals = NIL;
	pending_table = NULL;
	closed = preparing = false;
	pending_events_forget_all();
}
