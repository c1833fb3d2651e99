/*
 * manage.c
 *	  Creating, changing, moving and dropping consumers.
 *
 * Each of these has the consumer to itself, workers of a shared one included.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "consumer/claim.h"
#include "log/ack_horizon.h"
#include "consumer/lease.h"
#include "consumer/manage.h"
#include "log/upkeep.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#define DEFAULT_MAX_ATTEMPTS 5

static void
require_stream_owner(const Stream *stream, const char *purpose)
{
	if (!stream_permits(stream->relid, STREAM_ALTER, GetUserId()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("must be owner of stream \"%s\" to %s", stream->name,
					purpose),
			 errhint(
				 "The stream's owner can create the consumer, with owner => %s.",
				 quote_literal_cstr(GetUserNameFromId(GetUserId(), false)))));
}

static void
check_dead_letter(const Stream *stream, const char *name)
{
	Stream target;

	stream_open(&target, name, STREAM_PUBLISH);
	if (!lease_suits_dead_letters(stream, &target))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "stream \"%s\" cannot take the dead letters of stream \"%s\"",
				 name, stream->name),
			 errhint(
				 "Name another stream, with json or text payloads, whose owner may read this one.")));
	stream_close(&target);
}

static void
apply_options(const Stream *stream, Row *head, const ConsumerOptions *options)
{
	if (head->f.partitions == 0 &&
		(options->max_attempts > 0 || options->dead_letter != NULL))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("consumer \"%s\" of stream \"%s\" is not shared",
					head->name, stream->name),
			 errhint(
				 "max_attempts and dead_letter are for a consumer created with partitions.")));
	if (options->skip_gaps >= 0)
		head->f.skip_gaps = options->skip_gaps;
	if (options->max_attempts > 0)
		head->f.max_attempts = options->max_attempts;
	if (OidIsValid(options->owner) && options->owner != head->f.owner)
	{
		require_stream_owner(stream, "give a consumer to another role");
		head->f.owner = options->owner;
	}
	if (options->dead_letter != NULL)
	{
		head->dead_letter =
			options->dead_letter[0] ? options->dead_letter : NULL;
		head->f.bury_as_owner =
			stream_permits(stream->relid, STREAM_ALTER, GetUserId());
		if (head->dead_letter != NULL)
			check_dead_letter(stream, head->dead_letter);
	}
}

static int64
resolve(StateCopy *copy, Destination to)
{
	copy_find_end(copy);
	if (to.latest)
		return copy->last_seq;
	if (to.start.kind != START_AFTER_SEQ)
		return to.start.kind == START_SINCE
				   ? copy_position_since(copy, to.start.value)
				   : copy_earliest(copy);
	copy_check_destination(copy, to.start.value);
	return to.start.value;
}

/* Store the head row and every partition's, at a new position. */
static void
place(OpenConsumer *open, StateCopy *copy, int64 position)
{
	Row *head = &open->rows.head;
	Lag lag;

	copy_measure(copy, position, &lag);
	head->f.acked_seq = position;
	head->f.unread_since = progress_unread_since(copy, &lag, DT_NOBEGIN);
	catalog_store(&open->catalog, head);
	for (int part = 0; part < head->f.partitions; part++)
	{
		Row *row = &open->rows.parts[part];

		*row = (Row){.f = {.stream = head->f.stream,
						   .part = part,
						   .acked_seq = position},
					 .name = head->name,
					 .tid = row->tid};
		catalog_store(&open->catalog, row);
	}
	ack_horizon_lower(open->stream, &lag.batch);
}

/* Take a view in which to choose a position that may be behind the floor. */
static void
copy_for_move(StateCopy *copy, Stream *stream)
{
	/* What readers have taken for expired must not come back. */
	upkeep_stream(stream, true);
	copy_take_for_reading(copy, stream);
}

/* The oldest events may have gone just before the consumer came to hold them.
 */
static void
place_again(OpenConsumer *open, Destination to)
{
	StateCopy copy;
	int64 position;

	if (to.latest || to.start.kind != START_OLDEST)
		return;
	copy_take_for_reading(&copy, open->stream);
	position = resolve(&copy, to);
	if (position > open->rows.head.f.acked_seq)
		place(open, &copy, position);
}

static void
check_consumer_count(OpenConsumer *open)
{
	StreamShared *shared = open->stream->shared;
	int count = 0;
	ListCell *cell;

	/* The counter only ever errs upward, so the table is rarely read. */
	if (pg_atomic_add_fetch_u32(&shared->most_consumers, 1) <= MAX_CONSUMERS)
		return;
	foreach(cell, catalog_rows(&open->catalog, NULL, SnapshotSelf))
		count += ((Row *) lfirst(cell))->f.part == PART_HEAD;
	if (count >= MAX_CONSUMERS)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg("stream \"%s\" cannot have more than %d consumers",
					open->stream->name, MAX_CONSUMERS),
			 errhint(
				 "Drop a consumer, or let readers keep their own positions with stream_ring.read.")));
	pg_atomic_write_u32(&shared->most_consumers, count + 1);
}

void
manage_create(Stream *stream, const char *name, Destination to, int partitions,
			  const ConsumerOptions *options, bool if_not_exists)
{
	OpenConsumer open;
	Row *head = &open.rows.head;
	StateCopy copy;
	int64 position;

	if (!consumer_exists(&open, stream, name))
	{
		if (stream->settings.on_full != ON_FULL_DROP_OLDEST)
			require_stream_owner(
				stream, "create a consumer that can hold up its publishers");
		check_consumer_count(&open);
		*head = (Row){.f = {.stream = stream->relid,
							.part = PART_HEAD,
							.created_at = GetCurrentTimestamp(),
							.partitions = partitions,
							.max_attempts = DEFAULT_MAX_ATTEMPTS,
							.owner = GetUserId()},
					  .name = name};
		open.rows.parts = palloc0((partitions + 1) * sizeof(Row));
		apply_options(stream, head, options);
		copy_for_move(&copy, stream);
		position = resolve(&copy, to);
		ack_horizon_moving(stream, position, true);
		place(&open, &copy, position);
		place_again(&open, to);
	}
	else
		ereport(
			if_not_exists ? NOTICE : ERROR,
			(errcode(ERRCODE_DUPLICATE_OBJECT),
			 errmsg("consumer \"%s\" of stream \"%s\" already exists%s", name,
					stream->name, if_not_exists ? ", skipping" : ""),
			 if_not_exists
				 ? 0
				 : errhint(
					   "Use if_not_exists => true, or stream_ring.alter_consumer.")));
	consumer_close(&open);
}

void
manage_alter(OpenConsumer *open, const ConsumerOptions *options)
{
	apply_options(open->stream, &open->rows.head, options);
	ack_horizon_moving(open->stream, PG_INT64_MAX, true);
	catalog_store(&open->catalog, &open->rows.head);
}

void
manage_drop(OpenConsumer *open)
{
	ack_horizon_moving(open->stream, open->rows.head.f.acked_seq, true);
	deliver_forget(open->stream, open->rows.head.name);
	catalog_delete(&open->catalog, open->rows.head.name);
}

/* A shared consumer starts its count afresh, so its loss so far is settled. */
static void
record_shared_loss(OpenConsumer *open, StateCopy *copy,
				   const Progress *progress, int64 position)
{
	Consumer *rows = &open->rows;
	Lag ahead;
	int64 events;

	/* What lies beyond the new position will be found lost again. */
	copy_measure(copy, position, &ahead);
	events = Max(0, progress->lag.lost - ahead.lost);
	if (events == 0 && rows->gaps.f.done_events == 0)
		return;
	progress_add_gaps(copy, &rows->head, progress->loss_after + 1, position,
					  events, rows->gaps.gaps);
	rows->head.f.lost_events += rows->gaps.f.done_events + events;
	rows->gaps.f.acked_seq = rows->gaps.f.done_events =
		rows->gaps.f.lost_events = rows->gaps.f.counted_through = 0;
	catalog_store(&open->catalog, &rows->gaps);
}

/* Returns the old position. */
int64
manage_seek(OpenConsumer *open, Destination to)
{
	ConsumerRow *head = &open->rows.head.f;
	Progress progress;
	StateCopy copy;
	int64 position;

	catalog_load_rest(&open->catalog, &open->rows);
	copy_for_move(&copy, open->stream);
	progress_measure(&copy, &open->catalog, &open->rows, NULL, &progress);

	position = resolve(&copy, to);
	deliver_forget(open->stream, open->rows.head.name);
	ack_horizon_moving(open->stream, Min(position, progress.acked_seq), true);
	if (head->partitions > 0)
		record_shared_loss(open, &copy, &progress, position);
	else if (position > progress.acked_seq)
		consumer_record_loss(open, &copy, position);
	else
		head->counted_through =
			Max(head->counted_through,
				Min(progress.acked_seq, copy.state.hot.tail.seq - 1));
	place(open, &copy, position);
	if (position < progress.acked_seq)
		place_again(open, to);
	return progress.acked_seq;
}

/* Accept the loss that the consumer has met, if any.  Returns its size. */
int64
manage_skip_gap(OpenConsumer *open)
{
	const ConsumerRow *head = &open->rows.head.f;
	int64 lost;
	int64 position;
	StateCopy copy;
	Lag lag;

	if (head->partitions > 0)
		return claim_skip_gap(open);
	copy_take_for_reading(&copy, open->stream);
	copy_measure(&copy, head->acked_seq, &lag);
	position = copy_position_before(&copy, &lag);
	lost = state_used(&copy.state, head->acked_seq + 1, position);
	if (lost > 0)
		manage_seek(open, (Destination){.start = {START_AFTER_SEQ, position}});
	return lost;
}
