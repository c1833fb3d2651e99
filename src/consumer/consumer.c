/*
 * consumer.c
 *	  Opening a consumer: its rights, its locks and its position.
 *
 * A consumer is held by a heavyweight lock until its transaction ends.  That
 * writes nothing, and the deadlock detector sees it.  Its row is read after
 * the lock is granted, so a second caller starts where the first one ended.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "common/pg_prng.h"
#include "consumer/consumer.h"
#include "miscadmin.h"
#include "stream/upkeep.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

/*
 * The lowest position after which the list has a loss beyond excused_through.
 */
static int64
before_first_loss(const LossList *list, int64 excused_through, int64 position)
{
	for (int i = 0; i < list->length; i++)
		if (list->losses[i].range.last > excused_through)
			position = Min(position, list->losses[i].range.first - 1);
	return position;
}

/*
 * Where a consumer starts that has a definition but no row, as after a
 * schema-only restore, or after every table was truncated.  That is at the
 * oldest event, unless the stream has lost some since it was last trimmed: the
 * consumer existed then, and must hear of it.  What the stream lost before it
 * was restored or copied belongs to another database.
 */
static int64
fresh_position(Stream *stream)
{
	int64 excused = stream->settings.trimmed_through;
	LossList evictions;
	StateCopy copy;
	const RangeSet *forks = &copy.state.cold.forks;
	int64 earliest;
	int64 position;

	copy_take(&copy, stream, NULL);
	earliest = copy_earliest(&copy);
	excused = Max(excused, copy.state.cold.restored_seq);
	if (forks->length > 0)
		excused = Max(excused, forks->ranges[forks->length - 1].first - 1);
	state_evictions(&copy.state, &evictions);
	position = before_first_loss(&evictions, excused, earliest);
	position = before_first_loss(&copy.state.cold.drops, excused, position);
	return Max(position, Min(excused, earliest));
}

/* Read the consumer's row, or make up the one that it would start with. */
static void
load_row(Consumer *consumer)
{
	ConsumerRow *row = &consumer->row;

	*row =
		(ConsumerRow){.head = rows_head(consumer), .unread_since = DT_NOBEGIN};
	if (row_fetch(&consumer->tables, &consumer_table, row))
		return;
	row->created_at = GetCurrentTimestamp();
	row->acked_seq = fresh_position(consumer->stream);
}

/* Open a consumer as last committed.  Checks no rights and takes no lock. */
void
consumer_attach(Consumer *consumer, Stream *stream, const Definition *def)
{
	*consumer = (Consumer){.stream = stream, .def = *def};
	load_row(consumer);
}

/* Keeps the consumer's locks until the transaction ends. */
void
consumer_close(Consumer *consumer)
{
	tables_close(&consumer->tables);
}

/* Raise an error unless the current user may use the consumer in this way. */
static void
check_use(const Stream *stream, const Definition *def, ConsumerUse use)
{
	if (use != USE_READ && !has_privs_of_role(GetUserId(), def->owner) &&
		!stream_permits(stream->relid, STREAM_ALTER, GetUserId()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("must be owner of consumer \"%s\" or of stream \"%s\"",
					def->name, stream->name),
			 errhint(
				 "The stream's owner can hand it over with stream_ring.alter_consumer(..., owner => ...).")));
	if (def->partitions > 0 && (use == USE_CONSUME || use == USE_ACK))
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE),
				 errmsg("consumer \"%s\" of stream \"%s\" is shared", def->name,
						stream->name),
				 errhint("Use stream_ring.claim and stream_ring.ack_lease.")));
	if (def->partitions == 0 && (use == USE_LEASE || use == USE_READ))
		ereport(
			ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 errmsg("consumer \"%s\" of stream \"%s\" is not shared", def->name,
					stream->name),
			 errhint(
				 "Use stream_ring.consume and stream_ring.ack, or create a consumer with partitions.")));
}

/* Take the locks for a use. */
static void
lock_for(const Definition *def, ConsumerUse use)
{
	bool alongside =
		def->partitions > 0 && (use == USE_LEASE || use == USE_REPAIR);

	stream_keep_lock(def->stream, AccessShareLock);
	if (use != USE_ALTER)
		definition_lock(def, LOCK_USE, alongside ? ShareLock : ExclusiveLock,
						true);

	/* Second, so that one who waits for a hung worker blocks no alter. */
	if (use == USE_ALTER || use == USE_MANAGE)
		definition_lock(def, LOCK_DEFINITION, ExclusiveLock, true);

	/* A cursor may also go on returning events after a rollback. */
	if (use == USE_CONSUME || use == USE_ACK)
	{
		LOCKTAG tag = definition_lock_tag(def, LOCK_USE);

		LockAcquire(&tag, ExclusiveLock, false, false);
	}
}

/* Can this transaction keep notes in the consumers' tables, unasked? */
bool
consumer_may_write(void)
{
	return !RecoveryInProgress() && !IsInParallelMode() &&
		   !(XactReadOnly && IsolationIsSerializable());
}

/* Give a consumer the rows that it lacks.  Several workers may race to. */
static void
start_afresh(Consumer *consumer)
{
	definition_lock(&consumer->def, LOCK_START, ExclusiveLock, true);
	load_row(consumer);
	if (consumer->row.run == 0)
	{
		rows_delete(&consumer->tables, &consumer->def);
		consumer_begin_run(consumer, consumer->row.acked_seq);
	}
}

void
consumer_report_missing(const char *stream, const char *name)
{
	ereport(ERROR,
			(errcode(ERRCODE_UNDEFINED_OBJECT),
			 errmsg("consumer \"%s\" of stream \"%s\" does not exist", name,
					stream),
			 errhint("Create it with stream_ring.create_consumer(%s, %s).",
					 quote_literal_cstr(stream), quote_literal_cstr(name))));
}

/*
 * Find a definition, and lock the consumer for a use.  Returns false if it is
 * missing and that is allowed.
 */
bool
consumer_find(const Stream *stream, const char *name, ConsumerUse use,
			  bool missing_ok, Definition *def)
{
	Oid locked = InvalidOid;

	if (use > USE_CONSUME)
		PreventCommandIfReadOnly("a change to a consumer");

	/* Rights come first.  While this waits, the consumer may be replaced. */
	while (definition_find(stream->relid, name, def))
	{
		check_use(stream, def, use);
		if (use <= USE_WATCH || def->id == locked)
			return true;
		lock_for(def, use);
		locked = def->id;
	}
	if (!missing_ok)
		consumer_report_missing(stream->name, name);
	return false;
}

/* As consumer_find, and read its position.  Nothing is open after false. */
bool
consumer_open(Consumer *consumer, Stream *stream, const char *name,
			  ConsumerUse use, bool missing_ok)
{
	Definition def;

	deliver_require_events(stream);
	if (!consumer_find(stream, name, use, missing_ok, &def))
		return false;
	consumer_attach(consumer, stream, &def);
	if (use <= USE_WATCH || use == USE_ALTER)
		return true;
	stream_require_in_service(stream);
	if (consumer->row.run == 0 && consumer_may_write())
		start_afresh(consumer);
	if (def.partitions == 0)
		consumer_check_snapshot(consumer, &consumer->row.head);
	return true;
}

/* Under REPEATABLE READ, do not go on from work that the snapshot lacks. */
void
consumer_check_snapshot(const Consumer *consumer, const RowHead *head)
{
	if (row_is_after_snapshot(head))
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg(
				 "could not serialize access due to concurrent use of consumer \"%s\"",
				 consumer->def.name),
			 errhint("Retry the transaction.")));
}

/* A time that no event after a position precedes; before is one already. */
TimestampTz
consumer_unread_since(const StateCopy *copy, const Lag *lag, TimestampTz before)
{
	if (lag->lost > 0)
		return before;
	if (lag->events > 0)
		return lag->first_time;
	if (copy->end.pos == copy->state.hot.head.pos)
		return copy->state.hot.head_time;
	return before;
}

/*
 * Store the consumer's row, and start its steps afresh at the position.  The
 * caller has it to itself.
 */
void
consumer_begin_run(Consumer *consumer, int64 position)
{
	ConsumerRow *row = &consumer->row;

	Assert(definition_is_locked(&consumer->def, LOCK_USE, ExclusiveLock) ||
		   definition_is_locked(&consumer->def, LOCK_START, ExclusiveLock));
	rows_keep_copies(&consumer->def);
	row_delete_all(&consumer->tables, &step_table, consumer->def.stream,
				   consumer->def.name);
	row->run = pg_prng_int64(&pg_global_prng_state) | 1;
	row->acked_seq = position;
	rows_store_consumer(consumer);

	/* Without this row, the views could not see its first delivery begin. */
	if (consumer->def.partitions == 0)
	{
		StepRow blank = step_blank(consumer, 0);

		row_write(&consumer->tables, &step_table, &blank);
	}
}

/* Put the consumer at a position, with no lease and nothing held. */
void
consumer_place(Consumer *consumer, StateCopy *copy, int64 position)
{
	Lag lag;

	copy_measure(copy, position, &lag);
	consumer->row.unread_since = consumer_unread_since(copy, &lag, DT_NOBEGIN);
	row_delete_all(&consumer->tables, &held_table, consumer->def.stream,
				   consumer->def.name);
	consumer_begin_run(consumer, position);
}
