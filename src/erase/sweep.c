/*
 * sweep.c
 *	  Finding a subject's events wherever they are, and having them erased.
 *
 * Events in a stream are only listed here, and the commit erases them.  Timers,
 * held copies and errors are rows, and are changed at once.
 *
 * An event can go from a timer to the stream, from there to a hold, and from
 * either to a dead letter, which is an event of another stream.  So the places
 * are visited in that order, and before a stream's holds its consumers are kept
 * from copying until this transaction has ended.
 */
#include "postgres.h"

#include "catalog/lifecycle.h"
#include "catalog/visit.h"
#include "consumer/hold.h"
#include "consumer/letter.h"
#include "consumer/work.h"
#include "erase/sweep.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "read/reader.h"
#include "stream/upkeep.h"
#include "timer/timers.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

/* A stream to erase in: the subject's own, or one that may have its letters. */
typedef struct Sweep
{
	Subject *subject;
	Stream *stream;
	bool is_named;	   /* a consumer sends its letters there */
	Erasure *erasure;  /* gets the numbers that are found in the stream */
	Erasure *lettered; /* gets those of the letters' events, in no order */
	bool found;
} Sweep;

static bool
is_source(const Sweep *sweep)
{
	return sweep->stream->relid == sweep->subject->stream->relid;
}

/* Is an event of the sweep's stream meant? */
static bool
matches(Sweep *sweep, const StoredEvent *stored)
{
	Subject *subject = sweep->subject;
	const Event *letter = &stored->event;
	StoredEvent quoted;

	if (is_source(sweep))
		return subject_matches(subject, stored);

	/* An erased letter has only its key, and no longer says whose it is. */
	if (letter->erased)
		return sweep->is_named && letter->op == OP_PUBLISHED &&
			   filter_judge(subject->labels, letter) != VIEW_NOTHING;
	if (!letter_trace(subject->stream, letter, &quoted) ||
		!subject_matches(subject, &quoted))
		return false;
	if (quoted.seq > 0)
		subject_add_seq(subject, sweep->lettered, quoted.seq);
	return true;
}

/* What to read the stream with; NULL lets every event through. */
static Filter *
filter_of(const Sweep *sweep)
{
	const Subject *subject = sweep->subject;

	if (is_source(sweep))
		return subject->filter;

	/* The letter of an UPDATE may have other headers than those that match. */
	return sweep->is_named && subject->stored.count > 0 ? subject->keys
														: subject->labels;
}

/*
 * List the events that are numbered by now, and have something to erase.  Those
 * of failed commits are stored too, but do not count in the result.
 */
static int64
find_stored(Sweep *sweep)
{
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring sweep", ALLOCSET_DEFAULT_SIZES);
	int64 events = 0;
	StateCopy copy;
	Reader reader;

	copy_take(&copy, sweep->stream, NULL);
	reader_begin(&reader, &copy, NULL, 0);
	reader.filter = filter_of(sweep);
	reader.with_uncommitted = true;
	reader.end_seq = copy.state.hot.head.seq - 1;
	while (reader_next(&reader) && reader.current.seq <= reader.end_seq)
	{
		MemoryContext old = MemoryContextSwitchTo(scratch);

		if (matches(sweep, &reader.current) &&
			erase_would_change(&reader.current.event, sweep->subject->keep_key))
		{
			subject_add_seq(sweep->subject, sweep->erasure, reader.current.seq);
			events += copy_batch_fate(&copy, &reader.batch) != FATE_ABORTED;
		}
		MemoryContextSwitchTo(old);
		MemoryContextReset(scratch);
	}
	reader_end(&reader);
	MemoryContextDelete(scratch);
	return events;
}

/* Is the event of a held row meant?  If it is a copy, stored gets it. */
static bool
held_matches(Sweep *sweep, const HeldRow *held, StoredEvent *stored)
{
	Subject *subject = sweep->subject;

	if (!hold_is_event(held) ||
		!subject_may_have_key(subject, held->key,
							  held->key ? strlen(held->key) : 0))
		return false;
	if (!held->copied)
		return erase_names(sweep->erasure, held->seq) ||
			   (is_source(sweep) && subject_is_whole_keys(subject));
	hold_event(held, stored);
	return matches(sweep, stored);
}

/* Erase a consumer's held events.  Returns how many copies have changed. */
static int64
erase_held(Sweep *sweep, Consumer *consumer)
{
	bool keep_key = sweep->subject->keep_key;
	int64 events = 0;
	RowScan scan;
	HeldRow held;

	hold_scan(&scan, consumer, NULL, NULL);
	while (row_scan_next(&scan, &held))
	{
		MemoryContext old = MemoryContextSwitchTo(scan.row_context);
		StoredEvent stored;

		if (held_matches(sweep, &held, &stored))
		{
			if (held.copied && erase_would_change(&stored.event, keep_key))
			{
				stored.event = erase_event(&stored.event, keep_key);
				hold_copy(consumer, &held, &stored.event);
				events++;
			}
			held.key = keep_key ? held.key : NULL;
			held.error = NULL;
			row_write(&consumer->tables, &held_table, &held);
		}
		MemoryContextSwitchTo(old);
	}
	row_scan_end(&scan);
	return events;
}

/*
 * A key's other rows may have an erased event's error, and those that stand for
 * no event have the key.  A snooze is nothing without it.
 */
static void
erase_lines(const Subject *subject, Consumer *consumer)
{
	RowScan scan;
	HeldRow held;

	hold_scan(&scan, consumer, NULL, NULL);
	while (row_scan_next(&scan, &held))
	{
		bool loses_key = !subject->keep_key && !hold_is_event(&held);

		if ((held.error == NULL && !loses_key) ||
			!subject_has_line(subject, held.order.line))
			continue;
		held.key = loses_key ? NULL : held.key;
		held.error = NULL;
		if (loses_key && held.seq == 0)
			row_delete(&consumer->tables, &held_table, &held.head.tid);
		else
			row_write(&consumer->tables, &held_table, &held);
	}
	row_scan_end(&scan);
}

/* Take the errors, which may quote any event, out of a consumer's steps. */
static void
erase_errors(Consumer *consumer)
{
	StepRow step = step_blank(consumer, 0);
	RowScan scan;

	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&step_table, NULL, &step, 2});
	while (row_scan_next(&scan, &step))
	{
		if (step.tally.error == NULL)
			continue;
		step.tally.error = NULL;
		row_write(&consumer->tables, &step_table, &step);
	}
	row_scan_end(&scan);
}

/*
 * Erase what the stream's consumers have.  lettered has the numbers of events
 * whose letters were found.  Returns how many held copies have changed.
 */
static int64
erase_in_consumers(Sweep *sweep, const Erasure *lettered)
{
	const Subject *subject = sweep->subject;
	int64 events = 0;
	ListCell *cell;

	foreach(cell, definition_list(sweep->stream->relid, NULL))
	{
		Consumer consumer;

		consumer_attach(&consumer, sweep->stream, lfirst(cell));
		if (consumer.def.partitions > 0 && consumer.row.run != 0)
		{
			events += erase_held(sweep, &consumer);
			erase_lines(subject, &consumer);
			erase_errors(&consumer);
			letter_erase_records(&consumer,
								 subject_is_whole_keys(subject) ? subject->keys
																: NULL,
								 sweep->erasure, lettered);
			board_forget(&consumer.def, consumer.row.run);
		}
		consumer_close(&consumer);
	}
	return events;
}

/* Have the commit erase the stream's events.  Returns how many. */
static int64
erase_stored(Sweep *sweep)
{
	int64 events;

	/* What the search takes for evicted must not come back. */
	upkeep_stream(sweep->stream, true);
	events = find_stored(sweep);
	lifecycle_erased(sweep->stream, sweep->erasure);
	return events;
}

/* Is it a letter to erase?  It is this transaction's, and has no number. */
static bool
unstored_matches(void *sweep, const Event *letter)
{
	return matches(sweep, &(StoredEvent){*letter});
}

static void
look_at_unstored(void *arg, const Event *letter, bool last)
{
	Sweep *sweep = arg;

	sweep->found = sweep->found || unstored_matches(sweep, letter);
}

/* Find out whether a stream, or a hold of it, has any letter to erase. */
static void
look_for_letters(Stream *stream, void *arg)
{
	Sweep *sweep = arg;
	HeldRow held = {.head.stream = stream->relid};
	Tables tables = {0};
	StoredEvent stored;
	RowScan scan;

	sweep->stream = stream;
	find_stored(sweep);
	sweep->found = sweep->erasure->count > 0;
	pending_list(stream, look_at_unstored, sweep);
	row_scan_begin(&scan, &tables, (RowQuery){&held_table, NULL, &held, 1});
	while (!sweep->found && row_scan_next(&scan, &held))
	{
		MemoryContext old = MemoryContextSwitchTo(scan.row_context);

		sweep->found = held_matches(sweep, &held, &stored);
		MemoryContextSwitchTo(old);
	}
	row_scan_end(&scan);
	tables_close(&tables);
}

/*
 * May an erase leave the consumer's letters alone?  A reader that keeps them in
 * a stream of its own must not be able to make every erase fail.
 */
static bool
keeps_own_letters(const Stream *stream, const Definition *def)
{
	if (def->bury_as_owner ||
		stream_permits(def->dead_letter, STREAM_TRIM, GetUserId()))
		return false;
	ereport(
		WARNING,
		(errmsg(
			 "not erasing the dead letters of consumer \"%s\" of stream \"%s\"",
			 def->name, stream->name),
		 errdetail("They go to stream \"%s\", which another role owns.",
				   get_rel_name(def->dead_letter)),
		 errhint("Have that role erase the key there.")));
	return true;
}

/* Add a stream to a list of OIDs, and keep its consumers from copying. */
static List *
take_stream(List *relids, Oid relid)
{
	const char *name = get_rel_name(relid);

	if (name == NULL || !relid_is_stream(relid) ||
		stream_lookup(name, STREAM_TRIM, true) != relid)
		return relids;
	rows_lock_copies(relid, ExclusiveLock, true);
	return list_append_unique_oid(relids, relid);
}

/* Take the dead-letter streams that the source's consumers name. */
static List *
take_named_streams(const Stream *source)
{
	List *relids = NIL;
	ListCell *cell;

	foreach(cell, definition_list(source->relid, NULL))
	{
		const Definition *def = lfirst(cell);

		if (OidIsValid(def->dead_letter) && !keeps_own_letters(source, def))
			relids = take_stream(relids, def->dead_letter);
	}
	return relids;
}

/*
 * Take the other streams that have letters.  A consumer may have been dropped
 * or given another dead-letter stream, and nothing remembers the old one.  So
 * this looks in all the streams that the user could erase from.  Until one is
 * taken, its consumers may send its letters on, so a find calls for another
 * round.
 */
static List *
take_other_streams(const Sweep *source, List *relids)
{
	int taken = list_length(relids);
	ListCell *cell;

	foreach(cell, visit_list_streams())
	{
		Oid relid = lfirst_oid(cell);
		Sweep sweep = {source->subject, .erasure = &(Erasure){0},
					   .lettered = source->lettered};

		if (relid == source->stream->relid || list_member_oid(relids, relid) ||
			!stream_permits(relid, STREAM_TRIM, GetUserId()))
			continue;
		if (!visit_stream(relid, true, look_for_letters, &sweep) &&
			visit_failure(relid) != NULL)
			visit_report(visit_failure(relid), WARNING);
		if (sweep.found)
			relids = take_stream(relids, relid);
	}
	return list_length(relids) > taken ? take_other_streams(source, relids)
									   : relids;
}

/* Erase the letters of the source's events.  Returns how many. */
static int64
erase_letters(const Sweep *source)
{
	List *relids = take_named_streams(source->stream);
	int named = list_length(relids);
	Erasure *lettered = source->lettered;
	int64 events = 0;
	ListCell *cell;

	foreach(cell, take_other_streams(source, relids))
	{
		Stream letters;
		Erasure erasure = {.keep_key = source->subject->keep_key};
		Sweep sweep = {source->subject, &letters,
					   foreach_current_index(cell) < named, &erasure, lettered};

		stream_open(&letters, get_rel_name(lfirst_oid(cell)), STREAM_TRIM);
		events += erase_stored(&sweep);
		events +=
			pending_erase(&letters, unstored_matches, &sweep, erasure.keep_key);
		events += erase_in_consumers(&sweep, &(Erasure){0});
		stream_close(&letters);
	}
	if (lettered->count > 1)
		qsort(lettered->seqs, lettered->count, sizeof(int64), erase_compare);
	return events;
}

/* Returns how many events, copies, letters and timers that has been. */
int64
sweep_subject(Subject *subject)
{
	Erasure lettered = {0};
	Sweep sweep = {subject, subject->stream, .erasure = &subject->stored,
				   .lettered = &lettered};
	int64 events = timers_remove(subject->stream, subject->filter);

	events += erase_stored(&sweep);
	rows_lock_copies(subject->stream->relid, ExclusiveLock, true);
	events += erase_letters(&sweep);
	events += erase_in_consumers(&sweep, &lettered);
	subject_check_tables(subject);
	return events;
}
