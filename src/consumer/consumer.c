/*
 * consumer.c
 *	  Using a named position: locking it, reading from it, and moving it on.
 *
 * A consumer is held by a heavyweight lock until its transaction ends.  That
 * writes nothing, and the deadlock detector sees it.  Its row is read after
 * the lock is granted, so a second caller starts where the first one ended.
 */
#include "postgres.h"

#include "log/measure.h"
#include "miscadmin.h"
#include "consumer/consumer.h"
#include "log/ack_horizon.h"
#include "log/upkeep.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/resowner.h"

/* The last field of an advisory lock's tag; SQL's own locks use 1 and 2. */
#define LOCK_FIELD_BASE 0x5352

static LOCKTAG
lock_tag(const Stream *stream, const char *name, int part)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, stream->relid, catalog_id(name),
						 LOCK_FIELD_BASE + part);
	return tag;
}

/* The lock is the subtransaction's, for the reason at stream_keep_lock. */
bool
consumer_lock(const Stream *stream, const char *name, int part, LOCKMODE mode,
			  bool wait)
{
	LOCKTAG tag = lock_tag(stream, name, part);
	ResourceOwner owner = CurrentResourceOwner;
	LockAcquireResult result;

	CurrentResourceOwner = CurTransactionResourceOwner;
	result = LockAcquire(&tag, mode, false, !wait);
	CurrentResourceOwner = owner;
	return result != LOCKACQUIRE_NOT_AVAIL;
}

void
consumer_unlock(const Stream *stream, const char *name, int part, LOCKMODE mode)
{
	LOCKTAG tag = lock_tag(stream, name, part);
	ResourceOwner owner = CurrentResourceOwner;

	CurrentResourceOwner = CurTransactionResourceOwner;
	LockRelease(&tag, mode, false);
	CurrentResourceOwner = owner;
}

static void
hold_consumer(const Stream *stream, const char *name, ConsumerUse use)
{
	stream_keep_lock(stream->relid, AccessShareLock);
	consumer_lock(stream, name, PART_HEAD,
				  use == USE_LEASE ? ShareLock : ExclusiveLock, true);

	/* A cursor may also go on returning events after a rollback. */
	if (use == USE_CONSUME || use == USE_ACK)
	{
		LOCKTAG tag = lock_tag(stream, name, PART_HEAD);

		LockAcquire(&tag, ExclusiveLock, false, false);
	}
}

static void
report_no_consumer(const Stream *stream, const char *name)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_UNDEFINED_OBJECT),
		 errmsg("consumer \"%s\" of stream \"%s\" does not exist", name,
				stream->name),
		 errhint("Create it with stream_ring.create_consumer(%s, %s).",
				 quote_literal_cstr(stream->name), quote_literal_cstr(name))));
}

static void
check_use(const Stream *stream, const Row *head, ConsumerUse use)
{
	bool shared = head->f.partitions > 0;

	if (!has_privs_of_role(GetUserId(), head->f.owner) &&
		!stream_permits(stream->relid, STREAM_ALTER, GetUserId()))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("must be owner of consumer \"%s\" or of stream \"%s\"",
						head->name, stream->name)));
	if (shared ? use == USE_CONSUME || use == USE_ACK : use == USE_LEASE)
		ereport(
			ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 shared ? errmsg("consumer \"%s\" of stream \"%s\" is shared",
							 head->name, stream->name)
					: errmsg("consumer \"%s\" of stream \"%s\" is not shared",
							 head->name, stream->name),
			 shared
				 ? errhint("Use stream_ring.claim and stream_ring.ack_lease.")
				 : errhint(
					   "Use stream_ring.consume and stream_ring.ack, or create a consumer with partitions.")));
}

/* Returns false, with nothing open, if it is missing and that is allowed. */
bool
consumer_open(OpenConsumer *open, Stream *stream, const char *name,
			  ConsumerUse use, bool missing_ok)
{
	bool write = use != USE_WATCH && use != USE_CONSUME;
	bool found;

	if (write)
		PreventCommandIfReadOnly("a change to a consumer");
	deliver_require_events(stream);
	if (use != USE_WATCH)
		hold_consumer(stream, name, use);

	open->stream = stream;
	open->rows.id = catalog_id(name);
	catalog_open(&open->catalog, stream->relid, write);
	found = use == USE_WATCH ? catalog_load(&open->catalog, name, &open->rows)
							 : catalog_fetch(&open->catalog, name, PART_HEAD,
											 &open->rows.head);
	if (found)
		check_use(stream, &open->rows.head, use);
	else if (missing_ok)
		consumer_close(open);
	else
		report_no_consumer(stream, name);
	return found;
}

/*
 * For one about to create a consumer.  Opens the table either way, and holds
 * the name if it is free.  Does not wait for whoever uses an existing one.
 */
bool
consumer_exists(OpenConsumer *open, Stream *stream, const char *name)
{
	PreventCommandIfReadOnly("a change to a consumer");
	open->stream = stream;
	catalog_open(&open->catalog, stream->relid, true);
	if (catalog_load(&open->catalog, name, &open->rows))
		return true;
	hold_consumer(stream, name, USE_MANAGE);
	return catalog_load(&open->catalog, name, &open->rows);
}

void
consumer_close(OpenConsumer *open)
{
	catalog_close(&open->catalog);
}

void
consumer_count_ack(OpenConsumer *open, int64 events, int64 lag_after)
{
	measure_note_ack(open->stream, open->rows.id, events, lag_after);
}

void
consumer_consume(OpenConsumer *open, Delivery *delivery)
{
	const Row *head = &open->rows.head;
	StateCopy copy;

	copy_take_for_reading(&copy, open->stream);
	copy_check_position(&copy, head->f.acked_seq);
	deliver_to_consumer(&copy, head->name, head->f.acked_seq, head->f.skip_gaps,
						delivery);
}

/* Write down what the consumer loses by moving to seq; the caller stores it. */
void
consumer_record_loss(OpenConsumer *open, StateCopy *copy, int64 seq)
{
	Row *head = &open->rows.head;
	int64 after_seq = Max(head->f.acked_seq, head->f.counted_through);
	Row gaps;
	Range loss;

	if (seq <= after_seq)
		return;
	if (!deliver_known_loss(copy, head->name, after_seq, seq, &loss))
	{
		Lag before;
		Lag after;
		int refreshes;

		do
		{
			refreshes = copy->refreshes;
			copy_measure(copy, after_seq, &before);
			copy_measure(copy, seq, &after);
		} while (refreshes != copy->refreshes);
		loss = (Range){after_seq + 1, seq, before.lost - after.lost};
	}
	if (loss.count <= 0)
		return;

	catalog_fetch(&open->catalog, head->name, PART_GAPS, &gaps);
	progress_add_gaps(copy, head, loss.first, loss.last, loss.count, gaps.gaps);
	catalog_store(&open->catalog, &gaps);
	head->f.lost_events += loss.count;
}

void
consumer_ack(OpenConsumer *open, int64 seq)
{
	ConsumerRow *row = &open->rows.head.f;
	int64 lost = row->lost_events;
	int64 events;
	StateCopy copy;
	Lag lag;

	if (seq <= row->acked_seq)
		return;
	copy_take_for_reading(&copy, open->stream);
	copy_check_destination(&copy, seq);
	consumer_record_loss(open, &copy, seq);
	copy_measure(&copy, seq, &lag);
	events = Max(0, state_used(&copy.state, row->acked_seq + 1, seq) -
						(row->lost_events - lost));

	ack_horizon_moving(open->stream, row->acked_seq, false);
	row->acked_seq = seq;
	row->unread_since = progress_unread_since(&copy, &lag, row->unread_since);
	progress_note_ack(row, events, copy.now);
	catalog_store(&open->catalog, &open->rows.head);
	consumer_count_ack(open, events, lag.events);
}
