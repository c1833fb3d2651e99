/*
 * plain.c
 *	  Consuming and acknowledging for a consumer that is not shared.
 *
 * An event is lost if the stream no longer has it, and the consumer was not
 * handed it.  An ack may come long after its events were delivered, and through
 * another backend, so each delivery is noted as a lease that never expires.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "consumer/plain.h"
#include "miscadmin.h"
#include "stream/measure.h"
#include "stream/upkeep.h"
#include "util/seq_set.h"
#include "utils/guc.h"

/* A sink that collects the numbers of events on their way to another. */
typedef struct Witness
{
	EventSink emit;
	void *sink;
	SeqSetBuilder seqs;
} Witness;

/* Where this transaction's WAL ended, while it held nothing but notes. */
static XLogRecPtr notes_end;

/*
 * A consume that waited for the disk would be many times slower than a read.
 * If a crash takes its note, the worst is that a loss is overstated.
 */
void
plain_commit_notes_lazily(void)
{
	if (!XLogRecPtrIsInvalid(notes_end) && notes_end == XactLastRecEnd)
		(void) set_config_option("synchronous_commit", "off", PGC_USERSET,
								 PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0,
								 false);
}

void
plain_end_transaction(void)
{
	notes_end = InvalidXLogRecPtr;
}

/* Note what was handed out, for an ack in a later call. */
static void
note_delivery(Consumer *consumer, const PartitionRow *delivered)
{
	bool only_notes = !TransactionIdIsValid(GetTopTransactionIdIfAny()) ||
					  notes_end == XactLastRecEnd;
	PartitionRow row;

	/* After a longer delivery, either may be the one that is acknowledged. */
	partition_fetch(consumer, 0, &row);
	if (row.head.mine && delivered->lease.through <= row.lease.through)
		return;
	if (delivered->lease.through >= row.lease.through)
		row.lease = delivered->lease;
	row.lease.pid = delivered->lease.pid;
	row.lease.since = delivered->lease.since;
	partition_store(consumer, &row);
	if (only_notes)
		notes_end = XactLastRecEnd;
}

/* How many events after one position and up to another the stream lacks. */
static int64
missing_between(StateCopy *copy, int64 after_seq, int64 seq)
{
	Lag before;
	Lag after;
	int refreshes;

	if (seq <= after_seq)
		return 0;
	do
	{
		refreshes = copy->refreshes;
		copy_measure(copy, after_seq, &before);
		if (before.lost == 0)
			return 0;
		copy_measure(copy, seq, &after);
	} while (refreshes != copy->refreshes);
	return Max(0, before.lost - after.lost);
}

/* The last number before the first of a lease's events from seq on. */
static int64
before_first_handed(const PartitionRow *delivered, int64 seq)
{
	SeqSetCursor cursor = seq_set_open(delivered->lease.seqs);

	seq_set_reach(&cursor, seq);
	return Max(cursor.first, seq) - 1;
}

/*
 * What the consumer loses by moving to seq.  delivered is its last delivery, or
 * NULL to look that up if it matters.
 */
static Range
loss_up_to(Consumer *consumer, StateCopy *copy, int64 seq,
		   const PartitionRow *delivered)
{
	int64 after = Max(consumer->row.acked_seq, consumer->row.counted_through);
	Range loss = {after + 1, seq, missing_between(copy, after, seq)};
	PartitionRow noted;
	int64 end;

	if (loss.count == 0)
		return loss;
	if (delivered == NULL)
	{
		partition_fetch(consumer, 0, &noted);
		delivered = &noted;
	}
	end = Min(seq, delivered->lease.through);
	if (end <= after)
		return loss;

	/* A delivery passes over no event that the stream has. */
	loss.count = Min(loss.count,
					 copy_used(copy, after + 1, end) -
						 seq_set_count(delivered->lease.seqs, after + 1, end) +
						 missing_between(copy, end, seq));
	end = before_first_handed(delivered, after + 1);
	if (loss.count <= copy_used(copy, after + 1, end))
		loss.last = end;
	return loss;
}

/* Record a loss; the caller stores the consumer's row.  Returns its size. */
static int64
record_loss(Consumer *consumer, const StateCopy *copy, Range loss)
{
	LossList losses;

	if (loss.count <= 0)
		return 0;
	losses.length = 0;
	gaps_explain(consumer, copy, loss, &losses);
	gaps_add(consumer, &losses);
	consumer->row.lost_events += loss.count;
	return loss.count;
}

/* For a move by hand, which does not vouch for the last delivery. */
int64
plain_record_loss(Consumer *consumer, StateCopy *copy, int64 seq)
{
	PartitionRow nothing;

	partition_blank(consumer, 0, &nothing);
	return record_loss(consumer, copy,
					   loss_up_to(consumer, copy, seq, &nothing));
}

/* Move the consumer on to seq.  delivered is as for loss_up_to. */
static void
acknowledge(Consumer *consumer, int64 seq, const PartitionRow *delivered)
{
	ConsumerRow *row = &consumer->row;
	StateCopy copy;
	int64 events;
	Lag lag;

	if (seq <= row->acked_seq)
		return;
	copy_take_for_reading(&copy, consumer->stream);
	copy_check_destination(&copy, seq);
	events = copy_used(&copy, row->acked_seq + 1, seq);
	events -= record_loss(consumer, &copy,
						  loss_up_to(consumer, &copy, seq, delivered));
	copy_measure(&copy, seq, &lag);

	row->acked_seq = seq;
	row->unread_since = consumer_unread_since(&copy, &lag, row->unread_since);
	pace_note(&row->pace, Max(0, events), copy.now);
	rows_store_consumer(consumer);
	measure_note_ack(consumer->stream, consumer->def.id, Max(0, events),
					 lag.events);
}

/* A position that the consumer has passed does nothing. */
void
plain_ack(Consumer *consumer, int64 seq)
{
	acknowledge(consumer, seq, NULL);
}

/* The EventSink of a Witness. */
static void
witness_event(void *sink, const StoredEvent *stored, int64 missed)
{
	Witness *witness = sink;

	seq_set_add(&witness->seqs, stored->seq);
	witness->emit(witness->sink, stored, missed);
}

/* Hand out the events after the consumer's position, unless it is paused. */
void
plain_consume(Consumer *consumer, Delivery *delivery, bool auto_ack)
{
	Witness witness = {delivery->emit, delivery->sink};
	PartitionRow delivered;
	DeliveryCursor cursor;
	StateCopy copy;

	delivery->events = 0;
	if (consumer->def.paused)
		return;
	copy_take_for_reading(&copy, consumer->stream);
	copy_check_position(&copy, consumer->row.acked_seq);

	seq_set_begin(&witness.seqs);
	delivery->emit = witness_event;
	delivery->sink = &witness;
	delivery->after_seq = consumer->row.acked_seq;
	deliver_begin_at(&cursor, &copy, consumer->def.name,
					 consumer->def.skip_gaps, delivery);
	while (deliver_next(&cursor))
		;
	delivery->emit = witness.emit;
	delivery->sink = witness.sink;
	if (delivery->events == 0)
		return;

	partition_blank(consumer, 0, &delivered);
	delivered.lease.pid = MyProcPid;
	delivered.lease.since = copy.now;
	delivered.lease.through = delivery->last_seq;
	delivered.lease.seqs = seq_set_finish(&witness.seqs);
	if (auto_ack)
		acknowledge(consumer, delivery->last_seq, &delivered);
	else if (consumer_may_write())
		note_delivery(consumer, &delivered);
}
