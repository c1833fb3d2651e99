/*
 * plain.c
 *	  Consuming and acknowledging for a consumer that is not shared.
 *
 * An event is lost if the stream no longer has it, and the consumer was not
 * handed it.  An ack may come long after its events were delivered, and through
 * another backend, so each delivery is noted.
 *
 * A consumer with a filter may go long without an event to acknowledge.  Its
 * position is moved past unwanted events for it, since they would hold up
 * publishers, and count as lost once they were evicted.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "consumer/plain.h"
#include "consumer/selection.h"
#include "miscadmin.h"
#include "stream/measure.h"
#include "stream/upkeep.h"
#include "util/seq_set.h"
#include "utils/guc.h"

/*
 * A waiter has work once unwanted events take one part in so many of a bound.
 */
#define UNWANTED_SHARE 4

/* A sink that collects the numbers of events on their way to another. */
typedef struct Witness
{
	EventSink emit;
	void *sink;
	SeqSetBuilder seqs;

	/* With a filter, the numbers of the events that it passes count too. */
	const Reader *reader;
	int64 through_seq; /* seqs is complete up to here */
	int64 missed;	   /* to add to the first event's */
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

/* Has this transaction written nothing that a crash must not undo? */
static bool
has_only_notes(void)
{
	return !TransactionIdIsValid(GetTopTransactionIdIfAny()) ||
		   notes_end == XactLastRecEnd;
}

/* The note of the consumer's last delivery.  It is blank if there is none. */
static StepRow
last_delivery(Consumer *consumer)
{
	StepRow row = step_blank(consumer, 0);

	if (consumer->row.run != 0)
		row_fetch(&consumer->tables, &step_table, &row);
	return row;
}

/* Store what last_delivery has returned, with changes. */
static void
store_delivery(Consumer *consumer, StepRow *row)
{
	Assert(definition_is_locked(&consumer->def, LOCK_USE, ExclusiveLock));
	row->kind = STEP_DELIVERY;
	row_write(&consumer->tables, &step_table, row);
}

/* Note what was handed out, for an ack in a later call. */
static void
note_delivery(Consumer *consumer, const StepRow *delivered)
{
	bool only_notes = has_only_notes();
	StepRow row;

	/* After a longer delivery, either may be the one that is acknowledged. */
	row = last_delivery(consumer);
	if (row.head.mine && delivered->number <= row.number)
		return;
	if (delivered->number >= row.number)
	{
		row.number = delivered->number;
		row.passed = delivered->passed;
	}
	row.pid = delivered->pid;
	row.at = delivered->at;
	store_delivery(consumer, &row);
	if (only_notes)
		notes_end = XactLastRecEnd;
}

/* The last number before the first of a delivery's events from seq on. */
static int64
before_first_handed(const StepRow *delivered, int64 seq)
{
	SeqSetCursor cursor = seq_set_open(delivered->passed);

	seq_set_reach(&cursor, seq);
	return Max(cursor.first, seq) - 1;
}

/*
 * What the consumer loses by moving to seq.  delivered is its last delivery, or
 * NULL to look that up if it matters.
 */
static Range
loss_up_to(Consumer *consumer, StateCopy *copy, int64 seq,
		   const StepRow *delivered)
{
	int64 after = Max(consumer->row.acked_seq, consumer->row.counted_through);
	Range loss = {after + 1, seq, copy_missing(copy, after, seq)};
	StepRow noted;
	int64 end;

	if (loss.count == 0)
		return loss;
	if (delivered == NULL)
	{
		noted = last_delivery(consumer);
		delivered = &noted;
	}
	end = Min(seq, delivered->number);
	if (end <= after)
		return loss;

	/* A delivery passes over no event that the stream has. */
	loss.count =
		Min(loss.count, copy_used(copy, after + 1, end) -
							seq_set_count(delivered->passed, after + 1, end) +
							copy_missing(copy, end, seq));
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
	StepRow nothing;

	nothing = step_blank(consumer, 0);
	return record_loss(consumer, copy,
					   loss_up_to(consumer, copy, seq, &nothing));
}

/*
 * The loss that a filtered consumer has been moved past, and that is reported
 * with its next event until that is acknowledged.
 */
static int64
carried_missed(Consumer *consumer)
{
	StepRow row;

	if (consumer->def.filter == NULL &&
		store_addressed_seq(consumer->stream, false) == 0)
		return 0;
	row = last_delivery(consumer);
	return row.missed;
}

/* Change what carried_missed returns. */
static void
carry_missed(Consumer *consumer, int64 missed)
{
	StepRow row;

	row = last_delivery(consumer);
	row.missed = missed;
	store_delivery(consumer, &row);
}

/*
 * Store a new position, which is so many retained or handed events further on.
 */
static void
store_position(Consumer *consumer, StateCopy *copy, int64 seq, int64 events)
{
	ConsumerRow *row = &consumer->row;
	Lag lag;

	copy_measure(copy, seq, &lag);
	row->acked_seq = seq;
	row->unread_since = consumer_unread_since(copy, &lag, row->unread_since);
	rows_store_consumer(consumer);
	measure_note_ack(consumer->stream, consumer->def.id, Max(0, events),
					 lag.events);
}

/* Move the consumer on to seq.  delivered is as for loss_up_to. */
static void
acknowledge(Consumer *consumer, int64 seq, const StepRow *delivered)
{
	ConsumerRow *row = &consumer->row;
	StateCopy copy;
	int64 events;

	if (seq <= row->acked_seq)
		return;
	copy_take_for_reading(&copy, consumer->stream);
	copy_check_destination(&copy, seq);
	events = copy_used(&copy, row->acked_seq + 1, seq);
	events -= record_loss(consumer, &copy,
						  loss_up_to(consumer, &copy, seq, delivered));
	pace_note(&row->pace, Max(0, events), copy.now);
	store_position(consumer, &copy, seq, events);
	if (carried_missed(consumer) > 0)
		carry_missed(consumer, 0);
}

/*
 * Look for the first wanted event after a position, and set *position to just
 * before it, or to the end.  *gap is what was lost on the way.
 */
static bool
find_wanted(StateCopy *copy, const Consumer *consumer, Filter *filter,
			int64 *position, Range *gap)
{
	Reader reader;
	bool found;

	reader_begin(&reader, copy, NULL, *position);
	reader.filter = filter;
	reader.name = consumer->def.name;
	if ((found = reader_next(&reader)))
		*position = Max(*position,
						state_position(&copy->state, reader.current.seq - 1));
	else
	{
		reader_finish_gap(&reader);
		*position = Max(*position, reader_position(&reader));
	}
	*gap = reader.gap;
	reader_end(&reader);
	return found;
}

/*
 * Move a consumer past the unwanted events before its next wanted one, and past
 * gaps among them if over_gaps.  The caller has it to itself.  filter may be
 * NULL.  A crash that undoes the move loses nothing, so it counts as a note.
 */
static void
pass_unwanted(Consumer *consumer, Filter *filter, bool over_gaps)
{
	ConsumerRow *row = &consumer->row;
	bool only_notes = has_only_notes();
	int64 position = row->acked_seq;
	int64 before_gap;
	int64 events;
	StateCopy copy;
	Range gap;

	if (filter == NULL)
		return;
	copy_take_for_reading(&copy, consumer->stream);

	/* After a failover, only a seek may take it out of a lost history. */
	if (range_holding(&copy.state.cold.forks, position) != NULL)
		return;
	find_wanted(&copy, consumer, filter, &position, &gap);
	before_gap = position;
	if (gap.count > 0)
		before_gap =
			Max(row->acked_seq, state_position(&copy.state, gap.first - 1));
	if (!over_gaps)
		position = before_gap;
	if (position <= row->acked_seq)
		return;

	events = copy_used(&copy, row->acked_seq + 1, position);
	if (position > before_gap)
	{
		row->acked_seq = before_gap;
		events -= record_loss(consumer, &copy,
							  loss_up_to(consumer, &copy, position, NULL));
		carry_missed(consumer, carried_missed(consumer) + gap.count);
	}
	store_position(consumer, &copy, position, events);
	if (only_notes)
		notes_end = XactLastRecEnd;
}

/*
 * Put a consumer that is open for USE_REPAIR just before its next event or gap.
 * Does nothing unless it is a plain one with a filter.
 */
void
plain_pass_to_next(Consumer *consumer)
{
	if (consumer->def.partitions == 0)
		pass_unwanted(consumer, selection_filter(consumer), false);
}

/*
 * Move an attached consumer past unwanted events, if it is a plain one with a
 * filter and nobody is using it.  Waits for no lock, and keeps the consumer's
 * only if it has moved, which it returns.
 */
bool
plain_pass_unwanted(Consumer *consumer)
{
	const Definition *def = &consumer->def;
	Stream *stream = consumer->stream;
	ConsumerRow *row = &consumer->row;
	Definition latest;
	bool moved = false;

	if (def->partitions > 0 || !consumer_may_write() ||
		!selection_is_partial(consumer) || stream->settings.following ||
		stream->settings.moved ||
		!definition_lock(def, LOCK_USE, ExclusiveLock, false))
		return false;

	/* It may have been used or dropped since it was attached. */
	if (definition_find(def->stream, def->name, &latest) &&
		latest.id == def->id &&
		row_fetch(&consumer->tables, &consumer_table, row))
	{
		int64 before = row->acked_seq;
		StepRow noted;

		/* A gap may be of events that a worker has, and will acknowledge. */
		noted = last_delivery(consumer);
		pass_unwanted(consumer, selection_filter(consumer),
					  latest.skip_gaps && noted.number <= before);
		moved = row->acked_seq != before;
	}
	if (!moved)
		definition_unlock(def, LOCK_USE, ExclusiveLock);
	return moved;
}

/*
 * Does a lag take its share of one of the stream's bounds?  Lowers *retry_at to
 * when it will, by its age.
 */
static bool
takes_its_share(const StateCopy *copy, const Lag *lag, TimestampTz *retry_at)
{
	const StreamSettings *settings = &copy->stream->settings;
	TimestampTz due =
		lag->first_time +
		(int64) (settings->retention_seconds * USECS_PER_SEC / UNWANTED_SHARE);

	*retry_at = Min(*retry_at, due);
	return due <= copy->now ||
		   lag->bytes >= settings->max_bytes / UNWANTED_SHARE ||
		   (settings->max_events > 0 &&
			lag->events >= settings->max_events / UNWANTED_SHARE);
}

/*
 * For a waiter on a consumer with a filter: would consume return an event,
 * raise an error for a gap, or pass unwanted events that should stay no longer?
 * *seen starts as zeros, and saves reading the same events at each look.
 */
bool
plain_filter_has_work(Consumer *consumer, Unwanted *seen, TimestampTz *retry_at)
{
	int64 acked_seq = consumer->row.acked_seq;
	StateCopy copy;
	Range gap;
	Lag lag;

	copy_take_for_reading(&copy, consumer->stream);
	copy_check_position(&copy, acked_seq);
	copy_measure(&copy, acked_seq, &lag);
	if (lag.lost > 0 && !consumer->def.skip_gaps)
		return true;
	if (lag.events == 0)
		return false;
	if (consumer_may_write() && takes_its_share(&copy, &lag, retry_at))
		return true;

	if (seen->consumer != consumer->def.id || acked_seq < seen->after_seq ||
		acked_seq > seen->through_seq)
		*seen = (Unwanted){consumer->def.id, acked_seq, acked_seq};
	return find_wanted(&copy, consumer, selection_filter(consumer),
					   &seen->through_seq, &gap);
}

/* A position that the consumer has passed does nothing. */
void
plain_ack(Consumer *consumer, int64 seq)
{
	if (seq <= consumer->row.acked_seq)
		return;
	acknowledge(consumer, seq, NULL);
	pass_unwanted(consumer, selection_filter(consumer), false);
}

/* Add those of the numbers first to last that events have had. */
static void
witness_used(Witness *witness, int64 first, int64 last)
{
	int64 used = copy_used(witness->reader->copy, first, last);
	int64 middle = first + (last - first) / 2;

	if (used == 0)
		return;
	if (used > last - first)
		seq_set_add_run(&witness->seqs, first, last);
	else
	{
		witness_used(witness, first, middle);
		witness_used(witness, middle + 1, last);
	}
}

/* The EventSink of a Witness. */
static void
witness_event(void *sink, const StoredEvent *stored, int64 missed)
{
	Witness *witness = sink;

	if (witness->reader->filter == NULL)
		seq_set_add(&witness->seqs, stored->seq);
	else if (missed > 0)
	{
		witness_used(witness, witness->through_seq + 1,
					 witness->reader->gap.first - 1);
		witness->through_seq = witness->reader->gap.last;
	}
	witness->emit(witness->sink, stored, missed + witness->missed);
	witness->missed = 0;
}

/* Hand out the events after the consumer's position, unless it is paused. */
void
plain_consume(Consumer *consumer, Delivery *delivery, bool auto_ack)
{
	Witness witness = {delivery->emit, delivery->sink};
	StepRow delivered;
	DeliveryCursor cursor;
	StateCopy copy;

	delivery->events = 0;
	if (consumer->def.paused)
		return;
	delivery->filter = selection_filter(consumer);
	if (consumer_may_write())
		pass_unwanted(consumer, delivery->filter, consumer->def.skip_gaps);
	copy_take_for_reading(&copy, consumer->stream);
	copy_check_position(&copy, consumer->row.acked_seq);

	seq_set_begin(&witness.seqs);
	witness.reader = &cursor.reader;
	witness.through_seq = consumer->row.acked_seq;
	witness.missed = carried_missed(consumer);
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

	if (delivery->filter != NULL)
		witness_used(&witness, witness.through_seq + 1, delivery->position);
	delivered = step_blank(consumer, 0);
	delivered.pid = MyProcPid;
	delivered.at = copy.now;
	delivered.number = delivery->position;
	delivered.passed = seq_set_finish(&witness.seqs);
	if (auto_ack)
		acknowledge(consumer, delivery->position, &delivered);
	else if (consumer_may_write())
		note_delivery(consumer, &delivered);
}
