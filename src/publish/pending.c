/*
 * pending.c
 *	  Events that the current transaction has published but not committed.
 *
 * Publishing checks what it can and stages the events; commit.c stores them.
 * Each subtransaction saves a stage's totals before it first adds to it, and
 * its abort restores them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "log/reservation.h"
#include "relation/lifecycle.h"
#include "publish/local_ids.h"
#include "publish/pending.h"
#include "publish/policy.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "util/fault.h"

/* A stage may always reach this, or twice its stream's max_bytes. */
#define MAX_STAGED_BYTES ((int64) 64 * 1024 * 1024 * 1024)

#define PREFETCHED_IDS 128

/* Up to this many stages are found without a hash table. */
#define FEW_STAGES 8

/* JavaScript's integers end here. */
#define MAX_RESTORED_SEQ ((int64) 1 << 53)

typedef struct StageEntry
{
	Oid relid;
	Stage *stage;
} StageEntry;

typedef struct SavedTotals
{
	Stage *stage;
	int level;
	int outer_level; /* the stage's level before */
	StageTotals totals;
} SavedTotals;

/* All in TopTransactionContext. */
static List *stages;
static HTAB *stage_table;
static List *saved_totals; /* by level, ascending */
static bool closed;

static Stage *
find_stage(Oid relid)
{
	StageEntry *entry =
		stage_table ? hash_search(stage_table, &relid, HASH_FIND, NULL) : NULL;

	for (int i = 0; i < Min(list_length(stages), FEW_STAGES); i++)
		if (((Stage *) list_nth(stages, i))->relid == relid)
			return list_nth(stages, i);
	return entry ? entry->stage : NULL;
}

static Stage *
new_stage(Oid relid)
{
	Stage *stage = palloc(sizeof(Stage));

	stage->relid = relid;
	stage_init(stage);
	stages = lappend(stages, stage);
	if (list_length(stages) > FEW_STAGES)
	{
		HASHCTL info = {.keysize = sizeof(Oid),
						.entrysize = sizeof(StageEntry),
						.hcxt = TopTransactionContext};

		if (stage_table == NULL)
			stage_table = hash_create("stream_ring stages", 64, &info,
									  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
		((StageEntry *) hash_search(stage_table, &relid, HASH_ENTER, NULL))
			->stage = stage;
	}
	return stage;
}

static bool
stage_has_work(const Stage *stage)
{
	return stage != NULL &&
		   (stage->totals.events > 0 || stage->totals.duplicates > 0);
}

/* The stream's stage, ready for the current subtransaction to add to. */
static Stage *
open_stage(Stream *stream, bool restore)
{
	StageKind kind = restore						   ? STAGE_RESTORE
					 : stream->settings.dedupe_ids > 0 ? STAGE_IDS
													   : STAGE_PLAIN;
	int level = GetCurrentTransactionNestLevel();
	Stage *stage = find_stage(stream->relid);
	MemoryContext old;

	if (closed)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg(
				 "cannot publish to stream \"%s\" while the transaction is committing",
				 stream->name)));
	FAULT_POINT("publish");
	reservation_require(stream);
	if (!stage_has_work(stage))
		stream_keep_lock(stream->relid, RowExclusiveLock);

	old = MemoryContextSwitchTo(TopTransactionContext);
	if (stage == NULL)
		stage = new_stage(stream->relid);
	if (stage->level < level)
	{
		SavedTotals *saved = palloc(sizeof(SavedTotals));

		*saved = (SavedTotals){stage, level, stage->level, stage->totals};
		saved_totals = lappend(saved_totals, saved);
		stage->level = level;
	}
	MemoryContextSwitchTo(old);

	if (stage->totals.events > 0 && stage->kind != kind)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "cannot both restore and publish events of stream \"%s\" in one transaction",
				 stream->name),
			 errhint("Give seq and published_at for every row, or for none.")));
	if (stage->totals.staged_bytes >
		Max(MAX_STAGED_BYTES, 2 * stream->settings.max_bytes))
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("transaction has published too much to stream \"%s\"",
						stream->name),
				 errdetail("The limit is %s.",
						   format_bytes(Max(MAX_STAGED_BYTES,
											2 * stream->settings.max_bytes))),
				 errhint("Commit more often.")));
	stage->kind = kind;
	return stage;
}

/* What the event takes, or 0 if the stream can never store it. */
static int64
storable_bytes(const Event *event, int64 largest)
{
	int64 bytes;

	if (event->key_bytes > MAX_KEY_BYTES ||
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
	ereport(
		ERROR,
		(errcode(code),
		 errmsg("event is too large for stream \"%s\"", stream->name),
		 errdetail(
			 "Its key and payload have %u bytes. With max_bytes at %s, the limit is %lld.",
			 event->key_bytes + event->payload_bytes,
			 format_bytes(stream->settings.max_bytes),
			 (long long) Min(MAX_PAYLOAD_BYTES + event->key_bytes,
							 policy_largest_event(&stream->settings) -
								 (int64) (event_bytes(event) -
										  event->key_bytes -
										  event->payload_bytes))),
		 errhint(
			 "Raise max_bytes with stream_ring.alter_stream, or publish a reference to the data.")));
}

static Space
needed_with(Stream *stream, const Stage *stage, int64 bytes, int64 events)
{
	if (stage != NULL)
	{
		bytes += stage->totals.event_bytes;
		events += stage->totals.events;
	}
	return policy_needed(&stream->settings, bytes, events);
}

static void
require_room(Stream *stream, Stage *stage, int64 bytes, int64 events)
{
	Space needed;

	if (stream->settings.on_full != ON_FULL_REJECT || events == 0)
		return;
	needed = needed_with(stream, stage, bytes, events);
	if (!policy_has_room(stream, needed))
		policy_report_full(stream, needed, events);
}

/* Mark the ids that are committed, or that this transaction has used. */
static bool *
find_repeats(Stream *stream, Stage *stage, const HashedId *ids, int count)
{
	bool *repeats = palloc0(count * sizeof(bool));
	IdGiver rival;

	if (stage->ids == NULL)
		stage->ids = local_ids_create(count);
	for (int i = 0; i < count; i++)
	{
		if (!DedupeIdIsSet(&ids[i].id))
			continue;
		repeats[i] = !local_ids_add(stage->ids, &ids[i]);
		stage->totals.local_ids += !repeats[i];
	}

	registry_lock_append(stream->shared);
	dedupe_prepare(stream, !lifecycle_is_altered(stream->relid));
	if (stage->checked.build == 0)
		stage->checked = dedupe_check_point(stream);
	for (int i = 0; i < count; i++)
	{
		if (i % PREFETCHED_IDS == 0)
			dedupe_prefetch(stream, ids + i, Min(count - i, PREFETCHED_IDS));
		if (DedupeIdIsSet(&ids[i].id) && !repeats[i])
			repeats[i] =
				dedupe_lookup(stream, &ids[i], (IdCheck){0}, &rival) == ID_SEEN;
	}
	LWLockRelease(&stream->shared->append_lock);
	return repeats;
}

static const HashedId no_id;

/* ids may be NULL.  Returns how many events were not repeats. */
int
pending_publish(Stream *stream, const Event *events, const HashedId *ids,
				int count)
{
	Stage *stage = open_stage(stream, false);
	int64 largest = policy_largest_event(&stream->settings);
	bool *repeats = NULL;
	int64 bytes = 0;
	int taken = count;

	if (ids != NULL && stage->kind != STAGE_IDS)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("stream \"%s\" keeps no dedupe ids", stream->name),
			 errhint(
				 "Say how many it should keep, with stream_ring.alter_stream(%s, dedupe_ids => ...).",
				 quote_literal_cstr(stream->name))));
	for (int i = 0; i < count; i++)
	{
		int64 more = storable_bytes(&events[i], largest);

		if (more == 0)
			report_oversized(stream, &events[i],
							 ERRCODE_PROGRAM_LIMIT_EXCEEDED);
		bytes += more;
	}
	if (ids != NULL)
		repeats = find_repeats(stream, stage, ids, count);
	for (int i = 0; repeats != NULL && i < count; i++)
	{
		bytes -= repeats[i] ? (int64) event_bytes(&events[i]) : 0;
		taken -= repeats[i];
	}
	require_room(stream, stage, bytes, taken);

	stage_expect(stage, bytes + MAX_EVENT_PREFIX_BYTES +
							(ids ? (int64) sizeof(HashedId) * count : 0));
	for (int i = 0; i < count; i++)
		if (repeats == NULL || !repeats[i])
			stage_add(stage, ids ? &ids[i] : &no_id, &events[i]);
	stage->totals.duplicates += count - taken;
	return taken;
}

/* As pending_publish, but an event that is too large follows the policy. */
void
pending_capture(Stream *stream, const Event *event)
{
	Stage *stage = open_stage(stream, false);
	int64 bytes =
		storable_bytes(event, policy_largest_event(&stream->settings));

	if (bytes == 0 && stream->settings.on_full == ON_FULL_REJECT)
	{
		policy_count_rejected(stream, 1);
		report_oversized(stream, event, ERRCODE_STREAM_FULL);
	}
	require_room(stream, stage, bytes, 1);
	stage_add(stage, &no_id, bytes > 0 ? event : NULL);
}

/* Would the stream store the event, with what is pending, as things stand? */
bool
pending_has_room_for(Stream *stream, const Event *event)
{
	int64 bytes =
		storable_bytes(event, policy_largest_event(&stream->settings));

	return bytes > 0 && reservation_claim(stream) &&
		   (stream->settings.on_full == ON_FULL_DROP_OLDEST ||
			policy_has_room(
				stream,
				needed_with(stream, find_stage(stream->relid), bytes, 1)));
}

/* If the room is gone by then, the commit fails, even under drop_newest. */
void
pending_publish_undroppable(Stream *stream, const Event *event)
{
	Stage *stage = open_stage(stream, false);

	stage_add(stage, &no_id, event);
	stage->totals.must_fit = true;
}

/* Stage an event with the number and time that it had in a dump. */
void
pending_restore(Stream *stream, const Event *event, int64 seq,
				TimestampTz published_at)
{
	Stage *stage = open_stage(stream, true);
	RestoreNote note = {seq, published_at};
	const RestoreNote *last = &stage->totals.last;

	if (seq <= last->seq || seq > MAX_RESTORED_SEQ ||
		TIMESTAMP_NOT_FINITE(published_at) ||
		(last->seq > 0 && published_at < last->published_at))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("event %lld is out of order for stream \"%s\"",
					(long long) seq, stream->name),
			 errdetail(
				 "seq must rise from 1 to at most 2^53, and published_at must be finite and never fall."),
			 errhint("To publish new events, give only key and payload.")));
	if (storable_bytes(event, policy_largest_event(&stream->settings)) == 0)
		report_oversized(stream, event, ERRCODE_PROGRAM_LIMIT_EXCEEDED);
	stage_add(stage, &note, event);
	stage->totals.last = note;
}

bool
pending_exists(Oid relid)
{
	return stage_has_work(find_stage(relid));
}

static int
compare_stages(const ListCell *a, const ListCell *b)
{
	Oid x = ((const Stage *) lfirst(a))->relid;
	Oid y = ((const Stage *) lfirst(b))->relid;

	return (x > y) - (x < y);
}

/* End publishing.  Returns the stages to commit, in their streams' order. */
List *
pending_close(void)
{
	ListCell *cell;

	closed = true;
	foreach(cell, stages)
	{
		if (stage_has_work(lfirst(cell)))
			continue;
		stage_release(lfirst(cell));
		stages = foreach_delete_current(stages, cell);
	}
	list_sort(stages, compare_stages);
	return stages;
}

void
pending_end_subtransaction(bool commit)
{
	int level = GetCurrentTransactionNestLevel();

	for (int i = list_length(saved_totals) - 1; i >= 0; i--)
	{
		SavedTotals *saved = list_nth(saved_totals, i);
		Stage *stage = saved->stage;

		if (saved->level < level)
			break;
		if (commit && saved->outer_level < level - 1)
		{
			/* The parent has saved nothing of this stage, and takes these. */
			stage->level = saved->level = level - 1;
			continue;
		}
		if (!commit)
		{
			local_ids_forget(stage->ids,
							 stage->totals.local_ids - saved->totals.local_ids);
			stage_roll_back(stage, &saved->totals);
		}
		stage->level = saved->outer_level;
		saved_totals = list_delete_nth_cell(saved_totals, i);
		pfree(saved);
	}
}

void
pending_forget(void)
{
	stages = saved_totals = NIL;
	stage_table = NULL;
	closed = false;
	stage_forget_all();
}
