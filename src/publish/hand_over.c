/*
 * hand_over.c
 *	  Handing a transaction's events for one stream to its log, at pre-commit.
 *
 * The dedupe ids are claimed, the other events are cut into batches, and the
 * batches are appended, all or none.  If none, the policy decides: they are cut
 * again for the room that there is, or the transaction fails.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "publish/cut.h"
#include "publish/hand_over.h"
#include "publish/policy.h"
#include "storage/lmgr.h"
#include "stream/ack_horizon.h"
#include "stream/dedupe.h"
#include "stream/reservation.h"
#include "stream/restore.h"
#include "stream/store.h"
#include "utils/memutils.h"

static void
rewind_ids(void *arg)
{
	PendingCursor *cursor = arg;

	pending_cursor_end(cursor);
	pending_cursor_begin(cursor, cursor->events);
}

static bool
next_id(void *arg, HashedId *id)
{
	PendingCursor *cursor = arg;

	while (pending_cursor_next(cursor))
		if (cursor->current.note_kind == NOTE_ID)
		{
			memcpy(id, cursor->current.note, sizeof(*id));
			return true;
		}
	return false;
}

static void
claim_ids(Stream *stream, const PendingEvents *events, int64 checked,
		  bool preparing, IdClaim *claim)
{
	PendingCursor cursor;
	IdSource source = {rewind_ids, next_id, &cursor, checked, preparing};

	claim->repeated = palloc_extended(events->totals.ids / 8 + 1,
									  MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	pending_cursor_begin(&cursor, events);
	dedupe_claim(stream, &source, claim);
	pending_cursor_end(&cursor);
}

/*
 * What the event with that number had as a note, when it was restored into the
 * batch.
 */
static RestoreNote
note_in(const BatchHeader *header, int64 seq, bool has_txn)
{
	return (RestoreNote){seq, header->published_at, has_txn ? header->txn : 0,
						 header->ends_txn && seq == BatchEndSeq(header) - 1};
}

/* Would first have been in the stream's last batch, had they come together? */
static bool
continues_last_batch(Stream *stream, const PendingCursor *first, Batch *last)
{
	RestoreNote note;
	RestoreNote before;

	memcpy(&note, first->current.note, sizeof(note));
	if (!restore_last_batch(stream, last))
		return false;
	before =
		note_in(&last->header, BatchEndSeq(&last->header) - 1, note.txn != 0);
	return restore_note_continues(&before, &note) &&
		   last->header.raw_bytes + first->encoded_bytes <=
			   BATCH_TARGET_BYTES &&
		   last->header.events < policy_batch_limit(&stream->settings).events;
}

/* Add the events of a stored batch, as a restore would. */
static void
add_batch(Stream *stream, const Batch *batch, bool has_txn, PendingEvents *out)
{
	const BatchHeader *header = &batch->header;
	char *stored = palloc(header->stored_bytes);
	bool from_journal = false;
	StreamState state;
	const char *p;
	const char *end;

	store_copy_state(stream, &state);
	if (!store_read(stream, &state, batch->pos + BatchEventsOffset(header),
					header->stored_bytes, stored, &from_journal))
		elog(ERROR, "the last batch of stream \"%s\" is gone", stream->name);
	p = store_unpack(stream, batch, stored, from_journal,
					 palloc(header->raw_bytes));
	end = p + header->raw_bytes;
	for (int64 seq = header->first_seq; seq < BatchEndSeq(header); seq++)
	{
		RestoreNote note = note_in(header, seq, has_txn);
		PendingEvent added = {.note_kind = NOTE_RESTORE,
							  .note = (const char *) &note,
							  .note_bytes = sizeof(note)};

		if ((p = batch_decode_event(header, p, end, &added.event)) == NULL)
			store_report_corruption(stream, batch->pos,
									"a batch's events do not match its header");
		note.guessed = added.event.guessed;
		pending_events_add(out, &added);
	}
}

/*
 * A dump made of INSERT commands restores each event in a transaction of its
 * own.  As batches of one they would take far more room than they did, and a
 * full stream would overflow.  So they join the batch that they came from,
 * which is written anew.  Returns whether events has been given that batch's
 * too.
 */
static bool
rejoin_last_batch(Stream *stream, PendingEvents *events)
{
	PendingCursor cursor;
	PendingEvents joined;
	Batch last;
	bool joins;

	pending_cursor_begin(&cursor, events);
	joins = pending_cursor_next(&cursor) &&
			continues_last_batch(stream, &cursor, &last);
	if (joins)
	{
		LockRelationOid(stream->relid, AccessExclusiveLock);
		joins = continues_last_batch(stream, &cursor, &last);
	}
	if (joins)
	{
		pending_events_init(&joined);
		add_batch(stream, &last, events->totals.restored.txn != 0, &joined);
		do
			pending_events_add(&joined, &cursor.current);
		while (pending_cursor_next(&cursor));
		joined.totals.restored = events->totals.restored;
		pending_events_release(events);
		*events = joined;
	}
	pending_cursor_end(&cursor);
	return joins;
}

/* Decide how to cut again after an append found too little room, or fail. */
static void
plan_for_less(Stream *stream, const CutResult *result, Space room,
			  CutPlan *plan)
{
	const Cut *cut = &result->cut;

	if (!cut->restore &&
		(stream->settings.on_full != ON_FULL_DROP_NEWEST || cut->must_fit))
		policy_report_full(stream, cut->needed,
						   cut->needed.events + result->oversized);

	/*
	 * A restore keeps all that it can: it may have been compressed better
	 * before.
	 */
	plan->tight = true;
	if (!cut->restore)
		plan->budget = room;
}

/* Cut and append, until one cut is stored.  Returns how many ids it dropped. */
static int64
store_events(Stream *stream, const PendingEvents *events, CutPlan *plan,
			 bool replaces_last)
{
	for (;;)
	{
		CutResult result;
		Space room;
		bool stored;

		CHECK_FOR_INTERRUPTS();
		reservation_require(stream);
		cut_events(stream, events, plan, &result);
		result.cut.replaces_last = replaces_last;
		if (result.oversized > 0 &&
			(stream->settings.on_full == ON_FULL_REJECT ||
			 result.cut.must_fit || result.cut.restore))
			policy_report_full(
				stream,
				(Space){evict_capacity(&stream->settings).bytes + 1,
						events->totals.events},
				events->totals.events);

		stored = append_cut(stream, &result.cut,
							result.cut.restore && plan->tight, &room);
		cut_release(&result);
		if (stored)
			return result.dropped_ids;
		if (stream->settings_version == result.cut.settings_version)
			plan_for_less(stream, &result, room, plan);
		else
			plan->budget = UNLIMITED_SPACE;
	}
}

/*
 * Ids are claimed before their events are stored, and a transaction that fails
 * with more than the window's spare room has pushed committed ones out.  On a
 * compressed stream the call could not tell whether its events fit.  So a
 * transaction with that many finds out now, by cutting them once for trial.
 */
static void
require_room_before_ids(Stream *stream, const PendingEvents *events)
{
	const StreamSettings *settings = &stream->settings;
	const PendingTotals *totals = &events->totals;
	CutPlan plan = {.budget = UNLIMITED_SPACE};
	CutResult result;

	if (settings->on_full != ON_FULL_REJECT ||
		totals->ids <=
			layout_id_capacity(settings->dedupe_ids) - settings->dedupe_ids ||
		ack_horizon_leaves_room(
			stream,
			policy_most_needed(settings, totals->event_bytes, totals->events)))
		return;
	cut_events(stream, events, &plan, &result);
	cut_release(&result);
	if (!ack_horizon_leaves_room(stream, result.cut.needed))
		policy_report_full(stream, result.cut.needed, totals->events);
}

/* checked_ids is what dedupe_find_seen first returned. */
void
hand_over(Stream *stream, PendingEvents *events, int64 checked_ids,
		  bool preparing)
{
	static MemoryContext context;
	MemoryContext old;
	CutPlan plan = {.budget = UNLIMITED_SPACE};
	IdClaim claim = {0};
	int64 dropped_ids;

	/* It keeps its first block, so most commits call no malloc. */
	if (context == NULL)
		context = AllocSetContextCreate(TopMemoryContext, "stream_ring batches",
										ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(context);
	old = MemoryContextSwitchTo(context);

	if (events->totals.ids > 0)
	{
		require_room_before_ids(stream, events);
		claim_ids(stream, events, checked_ids, preparing, &claim);
	}
	plan.repeated = claim.repeated;
	plan.repeats = claim.repeats;
	dropped_ids = store_events(stream, events, &plan,
							   events->totals.restored.seq > 0 &&
								   rejoin_last_batch(stream, events));
	if (dropped_ids > 0)
		dedupe_give_back(stream, &claim, dropped_ids);

	MemoryContextSwitchTo(old);
	MemoryContextReset(context);
}
