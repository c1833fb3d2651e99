/*
 * commit.c
 *	  Tying streams to the transaction.
 *
 * Whatever can fail happens at pre-commit.  The transaction may still fail
 * after that, on a serialization conflict or a signal, so its batches count
 * only by its fate.  The commit and abort callbacks spare readers a look at
 * the commit log and wake them; they raise no error and open nothing.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "publish/append.h"
#include "log/reservation.h"
#include "runtime/commit.h"
#include "log/ack_horizon.h"
#include "relation/lifecycle.h"
#include "publish/pending.h"
#include "read/visibility.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "util/fault.h"

typedef struct LastPublished
{
	Oid relid;
	int64 seq;
} LastPublished;

typedef struct Appended
{
	StreamShared *shared;
	bool durable;
	Receipt receipt;
	LastPublished *last;
} Appended;

static HTAB *last_published;
static Appended *appended;
static int appended_count;

static LastPublished *
last_published_entry(Oid relid)
{
	HASHCTL info = {.keysize = sizeof(Oid), .entrysize = sizeof(LastPublished)};
	LastPublished *entry;
	bool found;

	if (last_published == NULL)
		last_published = hash_create("stream_ring last published", 16, &info,
									 HASH_ELEM | HASH_BLOBS);
	entry = hash_search(last_published, &relid, HASH_ENTER, &found);
	if (!found)
		entry->seq = 0;
	return entry;
}

/* 0 if this connection has committed nothing to the stream. */
int64
commit_last_published(Stream *stream)
{
	stream_flush(stream);
	return last_published_entry(stream->relid)->seq;
}

/*
 * A transaction that writes nothing but one batch to one memory-only stream
 * takes no id, and so writes no WAL.  Its callback then gives the verdict.
 */
static bool
needs_xid(const Stream *stream, const Stage *stage, int streams)
{
	return stream->settings.durable || streams > 1 ||
		   TransactionIdIsValid(GetTopTransactionIdIfAny()) ||
		   IsolationIsSerializable() ||
		   !append_is_one_batch(&stream->settings, stage);
}

static void
append_pending(void)
{
	List *stages = pending_close();
	ListCell *cell;

	if (stages == NIL)
		return;
	appended = MemoryContextAlloc(TopTransactionContext,
								  list_length(stages) * sizeof(Appended));
	foreach(cell, stages)
	{
		Stage *stage = lfirst(cell);
		Appended *record = &appended[appended_count];
		Stream stream;

		if (!lifecycle_is_dropped(stage->relid))
		{
			stream_open_locked(&stream, stage->relid);
			reservation_require(&stream);
			*record = (Appended){.shared = stream.shared,
								 .durable = stream.settings.durable,
								 .last = last_published_entry(stage->relid)};
			appended_count++;
			append_stage(&stream, stage,
						 needs_xid(&stream, stage, list_length(stages)),
						 &record->receipt);
			stream_close(&stream);
		}
		stage_release(stage);
	}
	FAULT_POINT("before_commit");
}

static void
confirm(const Appended *record)
{
	StreamShared *shared = record->shared;
	int64 last_seq =
		Max(record->receipt.stored.last, record->receipt.dropped.last);

	/* In this order: whoever sees the verdict must see what to flush. */
	if (record->durable && synchronous_commit == SYNCHRONOUS_COMMIT_OFF)
		atomic_raise(&shared->commit_lsn, XactLastCommitEnd);
	pg_write_barrier();
	if (record->receipt.batches == 1)
		ring_set_state(&shared->ring, record->receipt.batch_pos,
					   BATCH_COMMITTED);
	atomic_raise(&shared->committed_seq, last_seq);
	record->last->seq = last_seq;
}

/* The numbers of dropped or evicted events have no batch to settle them. */
static void
retract(const Appended *record)
{
	StreamShared *shared = record->shared;

	LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	if (record->receipt.batches == 1 && !record->durable)
		ring_set_state(&shared->ring, record->receipt.batch_pos, BATCH_VOID);
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	if (record->receipt.stored.count > 0)
		range_add(&shared->state.cold.voids, record->receipt.stored.first,
				  record->receipt.stored.last);
	if (record->receipt.dropped.count > 0)
		range_add(&shared->state.cold.holes, record->receipt.dropped.first,
				  record->receipt.dropped.last);
	LWLockRelease(&shared->state_lock);
	LWLockRelease(&shared->append_lock);
	pg_atomic_fetch_add_u64(&shared->horizon.changes, 1);
}

/* Nothing else knows the fate of a transaction with no id. */
static void
retract_ids(const Appended *record)
{
	const IdGiver *giver = &record->receipt.giver;

	if (TransactionIdIsValid(giver->xid) ||
		!VirtualTransactionIdIsValid(giver->vxid))
		return;
	LWLockAcquire(&record->shared->append_lock, LW_EXCLUSIVE);
	dedupe_retract(record->shared, giver->vxid);
	LWLockRelease(&record->shared->append_lock);
}

static void
end_transaction(bool commit)
{
	for (int i = 0; i < appended_count; i++)
	{
		if (!commit)
			retract_ids(&appended[i]);

		if (appended[i].receipt.stored.count == 0 &&
			appended[i].receipt.dropped.count == 0)
			continue;
		if (commit)
			confirm(&appended[i]);
		else
			retract(&appended[i]);
		wake_all(appended[i].shared->waiters);
	}
	appended_count = 0;
	pending_forget();
	visibility_end_transaction();
	ack_horizon_end_transaction();
	lifecycle_end_transaction(commit);
}

static void
transaction_callback(XactEvent event, void *arg)
{
	switch (event)
	{
		case XACT_EVENT_PRE_COMMIT:
			lifecycle_pre_commit();
			append_pending();
			break;
		case XACT_EVENT_PRE_PREPARE:
			if (pending_close() != NIL || lifecycle_has_changes())
				ereport(
					ERROR,
					(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					 errmsg(
						 "cannot PREPARE a transaction that has published to or changed a stream"),
					 errhint("Use COMMIT.")));
			break;
		case XACT_EVENT_COMMIT:
		case XACT_EVENT_PREPARE:
		case XACT_EVENT_PARALLEL_COMMIT:
			end_transaction(true);
			break;
		case XACT_EVENT_ABORT:
		case XACT_EVENT_PARALLEL_ABORT:
			end_transaction(false);
			break;
		case XACT_EVENT_PARALLEL_PRE_COMMIT:
			break;
	}
}

static void
subtransaction_callback(SubXactEvent event, SubTransactionId id,
						SubTransactionId parent, void *arg)
{
	if (event != SUBXACT_EVENT_COMMIT_SUB && event != SUBXACT_EVENT_ABORT_SUB)
		return;
	pending_end_subtransaction(event == SUBXACT_EVENT_COMMIT_SUB);
	if (event == SUBXACT_EVENT_ABORT_SUB)
		lifecycle_roll_back(id);
}

static void
release_callback(ResourceReleasePhase phase, bool commit, bool top_level,
				 void *arg)
{
	if (phase == RESOURCE_RELEASE_AFTER_LOCKS && top_level)
		ack_horizon_after_locks();
}

void
commit_register_callbacks(void)
{
	RegisterXactCallback(transaction_callback, NULL);
	RegisterSubXactCallback(subtransaction_callback, NULL);
	RegisterResourceReleaseCallback(release_callback, NULL);
}
