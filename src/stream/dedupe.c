/*
 * dedupe.c
 *	  The window of recent dedupe ids.
 *
 * Ids are kept apart from the events, which may be evicted long before them.
 * A committing transaction claims its ids first, so that it knows which events
 * to store before it cuts them into batches.  Like batches, ids are written
 * before their transaction commits and settled later; a failed transaction's
 * are blanked, and taken back if none follow them.  Only committed ids push
 * older ones out, until the circle's spare room is full.
 *
 * A durable stream has the entries in its journal too, and builds the index
 * from there when it is first needed.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/procarray.h"
#include "stream/dedupe.h"
#include "stream/reservation.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/store.h"
#include "util/pause.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* How many entries pass between index and journal at a time. */
#define TRANSFER_ENTRIES 256

#define PREFETCHED_IDS 128
#define RIVAL_POLL_USECS 500

/* Entries from the index if it is built, or else from the journal. */
static void
read_entries(Stream *stream, int64 first, IdEntry *entries, int64 count)
{
	StreamShared *shared = stream->shared;

	AssertAppendLocked(shared);
	if (shared->ids.capacity == 0)
		journal_read_ids(stream->rel, &shared->state.cold.layout, first,
						 entries, count);
	else
		for (int64 i = 0; i < count; i++)
			entries[i] = *id_index_entry(&shared->ids, first + i);
}

/* The transaction that claimed an entry; invalid if the entry is blank. */
static TransactionId
xid_of(Stream *stream, int64 number)
{
	IdEntry entry;

	read_entries(stream, number, &entry, 1);
	return DedupeIdIsSet(&entry.id) ? entry.xid : InvalidTransactionId;
}

static void
forget_oldest(Stream *stream)
{
	IdWindow *ids = &stream->shared->state.hot.ids;

	if (ids->oldest == ids->settled)
		ids->settled++;
	else if (TransactionIdIsValid(xid_of(stream, ids->oldest)))
		ids->live--;
	/* Entries may have gone blank in a crash, leaving live too high. */
	if (++ids->oldest == ids->settled)
		ids->live = 0;
}

static void
blank_entry(Stream *stream, int64 number)
{
	StreamShared *shared = stream->shared;
	IdEntry blank = {.number = (uint32) number};

	AssertAppendLocked(stream->shared);
	if (stream->settings.durable)
		journal_write_ids(&shared->journal, stream->rel,
						  &shared->state.cold.layout, number, &blank, 1);
	if (shared->ids.capacity > 0)
		*id_index_entry(&shared->ids, number) = blank;
}

/* A transaction's entries are together, so halving finds where they end. */
static int64
run_end(Stream *stream, int64 first, TransactionId xid)
{
	int64 end = stream->shared->state.hot.ids.next;

	for (int64 probe = end - 1; probe > first; probe = (first + end) / 2)
		if (xid_of(stream, probe) == xid)
			first = probe;
		else
			end = probe;
	return end;
}

/* Pass the entries of transactions that have ended. */
static void
settle_entries(Stream *stream)
{
	IdIndex *index = &stream->shared->ids;
	IdWindow *ids = &stream->shared->state.hot.ids;
	int64 blank_from = ids->settled;

	AssertAppendLocked(stream->shared);
	while (ids->settled < ids->next)
	{
		TransactionId xid = xid_of(stream, ids->settled);
		Fate fate;
		int64 end;

		if (!TransactionIdIsValid(xid))
		{
			ids->settled++;
			continue;
		}
		if ((fate = settle_xid_fate(stream, xid)) == FATE_RUNNING)
			return;
		end = run_end(stream, ids->settled, xid);
		if (fate != FATE_ABORTED)
		{
			ids->live += end - ids->settled;
			blank_from = end;
		}
		for (; fate == FATE_ABORTED && ids->settled < end; ids->settled++)
			blank_entry(stream, ids->settled);
		ids->settled = end;
	}

	/*
	 * Undo the latest entries if they are blank, so that they push out no
	 * others.
	 */
	for (int64 number = ids->next - 1;
		 index->capacity > 0 && number >= blank_from; number--)
		id_index_take_back(index, number);
	ids->settled = ids->next = blank_from;
}

/* Forget the oldest ids until no more than limit are committed. */
static void
keep_latest(Stream *stream, int64 limit)
{
	IdWindow *ids = &stream->shared->state.hot.ids;

	/* Where no entry is blank, none need be read. */
	if (ids->live == ids->settled - ids->oldest && ids->live > limit)
	{
		ids->live = limit;
		ids->oldest = ids->settled - limit;
	}
	while (ids->live > limit)
		forget_oldest(stream);
}

/* Every entry of the window. */
static IdEntry *
read_window(Stream *stream)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;
	IdEntry *entries = palloc((ids->next - ids->oldest + 1) * sizeof(IdEntry));

	if (ids->next > ids->oldest)
		read_entries(stream, ids->oldest, entries, ids->next - ids->oldest);
	return entries;
}

static void
build_index(Stream *stream, const IdEntry *entries)
{
	StreamShared *shared = stream->shared;
	const IdWindow *ids = &shared->state.hot.ids;

	AssertAppendLocked(stream->shared);
	id_index_create(&shared->ids, shared->state.cold.layout.dedupe_ids);

	/* A dump may look at these, and they have the pool's earlier bytes. */
	for (int64 number = Max(0, ids->next - shared->ids.capacity);
		 number < ids->oldest; number++)
		*id_index_entry(&shared->ids, number) = (IdEntry){0};
	for (int64 number = ids->oldest; number < ids->next; number++, entries++)
		id_index_add(&shared->ids, ids->oldest, number, entries,
					 id_hash(&entries->id));
}

/*
 * Put the window in a circle for that many ids, which it must fit.  In the
 * file, that is the lowest run of free blocks, and the meta page turns to it
 * only when it is whole.
 */
void
dedupe_relocate(Stream *stream, int64 dedupe_ids)
{
	StreamShared *shared = stream->shared;
	const StreamState *state = &shared->state;
	Layout layout = state->cold.layout;
	IdEntry *entries = read_window(stream);
	int64 free_blocks;

	AssertAppendLocked(stream->shared);
	layout.dedupe_ids = dedupe_ids;
	layout.id_block = 0;
	if (stream->settings.durable && dedupe_ids > 0)
	{
		layout.id_block =
			layout_find_free(&state->cold.layout, stream_pages_in_use(stream),
							 layout_id_blocks(dedupe_ids), &free_blocks);
		journal_blank_ids(&shared->journal, stream->rel, &layout);
		journal_write_ids(&shared->journal, stream->rel, &layout,
						  state->hot.ids.oldest, entries,
						  state->hot.ids.next - state->hot.ids.oldest);
	}
	shared_begin_change(shared)->cold.layout = layout;
	shared_end_change(shared);

	/*
	 * A durable stream builds its index from the file, when it next needs it.
	 */
	if (stream->settings.durable)
	{
		id_index_drop(&shared->ids, 0);
		stream_save(stream);
	}
	else
		build_index(stream, entries);
	pfree(entries);
}

/*
 * The numbers skip a lap, so that no dump takes a forgotten entry for one that
 * later commits have pushed out.
 */
static void
forget_all(Stream *stream)
{
	StreamState *state = &stream->shared->state;
	int64 next = state->hot.ids.next;

	AssertAppendLocked(stream->shared);
	if (next > state->hot.ids.oldest)
		next += layout_id_capacity(state->cold.layout.dedupe_ids);
	state->hot.ids = (IdWindow){next, next, next, 0};
}

/* Forget every id, at once and whatever becomes of the transaction. */
void
dedupe_forget_all(Stream *stream)
{
	stream_lock_to_save(stream);
	forget_all(stream);
	stream_unlock(stream);
}

/*
 * Settle the ids, and give the window the size that the settings ask for.  A
 * window that is to go is not read, so that a damaged one can be discarded.
 */
void
dedupe_settle(Stream *stream)
{
	StreamShared *shared = stream->shared;
	const IdWindow *ids = &shared->state.hot.ids;
	const Layout *layout = &shared->state.cold.layout;

	/*
	 * A window may grow before its alter_stream commits, since that loses
	 * nothing.
	 */
	int64 wanted =
		Max(stream->settings.dedupe_ids, shared->promised.dedupe_ids);

	AssertAppendLocked(shared);
	if (wanted == 0)
		forget_all(stream);
	settle_entries(stream);
	keep_latest(stream, wanted);

	/*
	 * A larger index must wait for its reservation.  Any circle must wait while
	 * the list of extents is full, or it could be put in the last one's way.
	 */
	if (wanted == layout->dedupe_ids ||
		(wanted > 0 && layout->length == MAX_EXTENTS) ||
		(wanted > layout->dedupe_ids && !stream->settings.durable &&
		 !reservation_adjust(shared)))
		return;
	while (ids->next - ids->oldest > layout_id_capacity(wanted))
		forget_oldest(stream);
	dedupe_relocate(stream, wanted);
	reservation_adjust(shared);
}

/*
 * Take the append lock, with the index ready.  False if there are no ids to
 * keep.
 */
static bool
lock_index(Stream *stream)
{
	StreamShared *shared = stream->shared;

	reservation_require(stream);
	stream_lock(stream);
	dedupe_settle(stream);
	if (shared->ids.capacity == 0 && shared->state.cold.layout.dedupe_ids > 0)
	{
		IdEntry *entries = read_window(stream);

		build_index(stream, entries);
		pfree(entries);
	}
	return shared->ids.capacity > 0;
}

/* The oldest id that an unsettled entry has, or horizon if that is older. */
TransactionId
dedupe_oldest_xid(Stream *stream, TransactionId horizon)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;

	AssertAppendLocked(stream->shared);
	for (int64 number = ids->settled; number < ids->next; number++)
	{
		TransactionId xid = xid_of(stream, number);

		if (TransactionIdIsNormal(xid) && TransactionIdPrecedes(xid, horizon))
			horizon = xid;
	}
	return horizon;
}

/*
 * The fate of whoever has claimed an id in an entry from first on; aborted if
 * nobody has.  This transaction's own claims count as committed.
 */
static Fate
look_up(Stream *stream, const HashedId *id, int64 first, TransactionId *xid)
{
	const IdIndex *index = &stream->shared->ids;
	const IdWindow *ids = &stream->shared->state.hot.ids;
	int64 number = id_index_find(index, id, Max(first, ids->oldest), ids->next);

	AssertAppendLocked(stream->shared);

	/* An id is claimed again only once every earlier claim has failed. */
	if (number < 0)
		return FATE_ABORTED;
	*xid = id_index_entry(index, number)->xid;
	if (number < ids->settled || *xid == GetTopTransactionIdIfAny())
		return FATE_COMMITTED;
	return settle_xid_fate(stream, *xid);
}

/*
 * Set seen for each id that has committed.  Returns what IdSource.checked may
 * be for the others.
 */
int64
dedupe_find_seen(Stream *stream, const HashedId *ids, int count, bool *seen)
{
	bool any = lock_index(stream);
	int64 checked = stream->shared->state.hot.ids.settled;

	for (int i = 0; any && i < count; i++)
	{
		TransactionId xid;

		for (int ahead = i;
			 i % PREFETCHED_IDS == 0 && ahead < Min(count, i + PREFETCHED_IDS);
			 ahead++)
			id_index_prefetch(&stream->shared->ids, &ids[ahead]);
		if (DedupeIdIsSet(&ids[i].id) && !seen[i])
			seen[i] = look_up(stream, &ids[i], 0, &xid) == FATE_COMMITTED;
	}
	stream_unlock(stream);
	return checked;
}

/* A transaction that is committing one of the ids, or invalid. */
static TransactionId
find_rival(Stream *stream, IdSource *source)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;
	TransactionId xid;
	HashedId id;

	source->rewind(source->arg);
	while (ids->settled < ids->next && source->next(source->arg, &id))
		if (look_up(stream, &id, ids->settled, &xid) == FATE_RUNNING)
			return xid;
	return InvalidTransactionId;
}

/* Write a durable stream's entries from first on to its journal. */
static void
log_entries(Stream *stream, int64 first)
{
	StreamShared *shared = stream->shared;
	const IdWindow *ids = &shared->state.hot.ids;
	IdEntry entries[TRANSFER_ENTRIES];

	for (first = Max(first, ids->oldest);
		 stream->settings.durable && first < ids->next;
		 first += TRANSFER_ENTRIES)
	{
		int64 count = Min(ids->next - first, TRANSFER_ENTRIES);

		read_entries(stream, first, entries, count);
		journal_write_ids(&shared->journal, stream->rel,
						  &shared->state.cold.layout, first, entries, count);
	}
}

/* Add an id to the window unless it is there.  Returns whether it was new. */
static bool
remember(Stream *stream, const HashedId *id, int64 checked)
{
	IdIndex *index = &stream->shared->ids;
	IdWindow *ids = &stream->shared->state.hot.ids;
	TransactionId xid;

	Assert(TransactionIdIsValid(GetTopTransactionIdIfAny()));
	if (look_up(stream, id, checked, &xid) != FATE_ABORTED)
		return false;
	if (ids->next - ids->oldest == index->capacity)
		forget_oldest(stream);
	id_index_add(
		index, ids->oldest, ids->next,
		&(IdEntry){id->id, GetTopTransactionIdIfAny(), (uint32) ids->next},
		id->hash);
	ids->next++;
	return true;
}

/*
 * A transaction that is being prepared may be one part of a larger one, and its
 * rival another part, or a part of one that waits for it on another server.  No
 * deadlock detector sees that, and readers are stopped meanwhile.
 */
static void
await_rival_briefly(Stream *stream, TransactionId rival)
{
	TimestampTz began = GetCurrentTimestamp();

	while (TransactionIdIsInProgress(rival))
	{
		if (TimestampDifferenceExceeds(began, GetCurrentTimestamp(),
									   DeadlockTimeout))
			ereport(
				ERROR,
				(errcode(ERRCODE_T_R_DEADLOCK_DETECTED),
				 errmsg(
					 "cannot PREPARE while transaction %u is committing the same dedupe id to stream \"%s\"",
					 rival, stream->name),
				 errhint(
					 "Retry the transaction. If it spans several shards, give each its own ids.")));
		pause_usecs(RIVAL_POLL_USECS);
		CHECK_FOR_INTERRUPTS();
	}
}

/*
 * Claim the ids for this transaction, which is about to commit.  The append
 * that follows writes the meta page.
 *
 * A rival is waited for without the lock.  Rivals cannot deadlock: one has
 * claimed all of its ids in this stream already, and streams are taken in
 * order.
 */
void
dedupe_claim(Stream *stream, IdSource *source, IdClaim *claim)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;
	TransactionId rival;
	HashedId id;
	bool any;

	GetTopTransactionId();
	while ((any = lock_index(stream)) &&
		   TransactionIdIsValid(rival = find_rival(stream, source)))
	{
		stream_unlock(stream);
		if (source->preparing)
			await_rival_briefly(stream, rival);
		else
			XactLockTableWait(rival, NULL, NULL, XLTW_None);
	}

	claim->first = ids->next;
	source->rewind(source->arg);
	for (int64 i = 0; any && source->next(source->arg, &id); i++)
		if (!remember(stream, &id, source->checked))
		{
			claim->repeated[i / 8] |= 1 << (i % 8);
			claim->repeats++;
		}
	claim->end = ids->next;
	log_entries(stream, claim->first);
	stream_unlock(stream);
}

/* The last count of the claimed ids belong to events that were dropped. */
void
dedupe_give_back(Stream *stream, const IdClaim *claim, int64 count)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;

	stream_lock(stream);
	for (int64 number =
			 Max(Max(claim->end - count, claim->first), ids->settled);
		 number < claim->end; number++)
		blank_entry(stream, number);
	stream_unlock(stream);
}

/* Had the transaction that claimed an entry committed, for the snapshot? */
static bool
is_dumped(Stream *stream, const IdEntry *entry, bool settled, Snapshot snapshot)
{
	if (!DedupeIdIsSet(&entry->id))
		return false;

	/* A settled entry may be so old that its id seems to lie in the future. */
	if (TransactionIdPrecedes(entry->xid, ReadNextTransactionId()) &&
		XidInMVCCSnapshot(entry->xid, snapshot))
		return false;
	return settled || settle_xid_fate(stream, entry->xid) != FATE_ABORTED;
}

/*
 * Read up to count entries from first on, and the state that goes with them.
 * An entry that has left the window is there until the circle comes round, and
 * is blank after that.  Returns how many were read.
 */
static int64
read_for_dump(Stream *stream, StreamState *state, int64 first, IdEntry *entries,
			  int64 count)
{
	if (!stream->standby)
		stream_lock(stream);
	store_copy_state(stream, state);
	count = Max(0, Min(count, state->hot.ids.next - first));
	if (state->cold.layout.dedupe_ids == 0)
		memset(entries, 0, count * sizeof(IdEntry));
	else if (stream->standby)
		journal_read_ids(stream->rel, &state->cold.layout, first, entries,
						 count);
	else
		read_entries(stream, first, entries, count);
	if (!stream->standby)
		stream_unlock(stream);
	for (int64 i = 0; i < count; i++)
		if (entries[i].number != (uint32) (first + i))
			entries[i] = (IdEntry){0};
	return count;
}

/* The lowest number that the circle can still have. */
static int64
circle_start(const StreamState *state)
{
	return Max(0, state->hot.ids.next -
					  layout_id_capacity(state->cold.layout.dedupe_ids));
}

/*
 * Find where the window began for the snapshot.  Each id that has committed
 * since may have pushed an older one out, into the circle's spare room.
 */
void
dedupe_export_begin(Stream *stream, Snapshot snapshot, IdExport *export)
{
	IdEntry entries[TRANSFER_ENTRIES];
	StreamState state;
	IdWindow ids;
	int64 wanted;
	int64 later = 0;
	bool is_set = false;

	read_for_dump(stream, &state, 0, entries, 0);
	ids = state.hot.ids;
	wanted = state.cold.layout.dedupe_ids;
	*export = (IdExport){snapshot, ids.next, ids.next};
	while (wanted > 0 &&
		   export->next > (later > 0 ? circle_start(&state) : ids.oldest))
	{
		int64 first =
			Max(export->next - TRANSFER_ENTRIES,
				export->next > ids.oldest ? ids.oldest : circle_start(&state));
		int64 count =
			read_for_dump(stream, &state, first, entries, export->next - first);

		CHECK_FOR_INTERRUPTS();
		for (export->next = first + count; wanted > 0 && export->next > first;)
		{
			const IdEntry *entry = &entries[--export->next - first];

			is_set = DedupeIdIsSet(&entry->id);
			if (is_dumped(stream, entry, export->next < ids.settled, snapshot))
				wanted--;
			else
				later += is_set;
		}
	}
	export->incomplete = wanted > 0 && later > 0 && export->next > 0 &&
						 (is_set || export->next < circle_start(&state));
}

/* Up to most of the snapshot's ids, oldest first.  Returns 0 at the end. */
int
dedupe_export(Stream *stream, IdExport *export, DedupeId *ids, int most)
{
	IdEntry entries[TRANSFER_ENTRIES];
	StreamState state;
	int found = 0;
	int64 count = 1;

	while (found < most && count > 0)
	{
		count = read_for_dump(stream, &state, export->next, entries,
							  Min(export->end - export->next,
								  Min(most - found, TRANSFER_ENTRIES)));
		export->incomplete |= count > 0 && export->next < circle_start(&state);
		for (int i = 0; i < count; i++, export->next++)
			if (is_dumped(stream, &entries[i],
						  export->next < state.hot.ids.settled,
						  export->snapshot))
				ids[found++] = entries[i].id;
	}
	return found;
}

/* For a restore: add ids, in this transaction.  Any bytes are safe to give. */
void
dedupe_import(Stream *stream, const DedupeId *ids, int count)
{
	int64 first;
	bool any;

	GetTopTransactionId();
	any = lock_index(stream);
	first = stream->shared->state.hot.ids.next;
	for (int i = 0; any && i < count; i++)
		if (DedupeIdIsSet(&ids[i]))
			remember(stream, &(HashedId){ids[i], id_hash(&ids[i])}, 0);
	log_entries(stream, first);
	stream_save(stream);
	stream_unlock(stream);
}
