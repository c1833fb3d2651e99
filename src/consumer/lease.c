/*
 * lease.c
 *	  What a worker does with a lease: acknowledge it, fail it or extend it.
 *
 * A lease is a random number with its partition in the low bits, kept in the
 * partition's row.  It stays good, even past its time, until another claim
 * replaces it.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "log/ack_horizon.h"
#include "consumer/lease.h"
#include "publish/pending.h"
#include "log/upkeep.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/timestamp.h"

#include "util/json_check.h"

#define MAX_ERROR_BYTES 1000

/* Lock and read the partition that a lease is on. */
static void
fetch_leased(OpenConsumer *open, int64 lease, Row *part)
{
	const Row *head = &open->rows.head;
	int number = (int) ((uint64) lease % MAX_PARTITIONS);

	consumer_lock(open->stream, head->name, number, ExclusiveLock, true);
	if (lease <= 0 ||
		!catalog_fetch(&open->catalog, head->name, number, part) ||
		part->f.lease != lease)
		ereport(
			ERROR,
			(errcode(ERRCODE_LEASE_LOST),
			 errmsg("lease %lld of consumer \"%s\" of stream \"%s\" is lost",
					(long long) lease, head->name, open->stream->name),
			 errdetail(
				 "It has ended already, or it expired and another worker took its events."),
			 errhint(
				 "Roll back and claim again. If work takes longer than lease_seconds, use stream_ring.extend_lease.")));
}

/* Move a partition that the caller has locked, past events that are done. */
void
lease_advance(OpenConsumer *open, Row *part, int64 seq, int64 events)
{
	ConsumerRow *row = &part->f;

	ack_horizon_moving(open->stream, events > 0 ? row->acked_seq : PG_INT64_MAX,
					   true);
	row->acked_seq = Max(row->acked_seq, seq);
	row->done_events += events;
	row->lease = row->leased_until = row->lease_last_seq = 0;
	row->lease_events = 0;

	/* The rest of a failed batch has had one attempt. */
	row->attempts = row->acked_seq < row->retry_through;
	if (row->attempts == 0)
		part->last_error = NULL;
	if (events > 0)
		progress_note_ack(row, events, GetCurrentTimestamp());
	catalog_store(&open->catalog, part);
}

static int64
count_through(OpenConsumer *open, const ConsumerRow *row, int64 seq)
{
	StateCopy copy;
	Reader reader;
	int64 after[MAX_PARTITIONS];
	int64 events = 0;

	for (int part = 0; part < MAX_PARTITIONS; part++)
		after[part] = part == row->part ? 0 : MAX_SEQ;
	copy_take_for_reading(&copy, open->stream);
	reader_begin(&reader, &copy, NULL, row->acked_seq);
	reader_want(&reader, open->rows.head.f.partitions, after);
	while (reader_next_open(&reader, seq, false))
		events++;
	reader_end(&reader);
	return events;
}

/* With seq NULL, acknowledge all of the lease's events.  None is a failure. */
void
lease_ack(OpenConsumer *open, int64 lease, const int64 *seq)
{
	Row part;
	const ConsumerRow *row = &part.f;

	fetch_leased(open, lease, &part);
	if (seq != NULL && *seq > row->lease_last_seq)
		ereport(
			ERROR,
			(errcode(ERRCODE_UNKNOWN_POSITION),
			 errmsg("event %lld of stream \"%s\" is not under lease %lld",
					(long long) *seq, open->stream->name, (long long) lease),
			 errdetail("The lease ends at event %lld.",
					   (long long) row->lease_last_seq),
			 errhint(
				 "Give the seq of a claimed event, or none to acknowledge them all.")));
	if (seq == NULL || *seq == row->lease_last_seq)
		lease_advance(open, &part, row->lease_last_seq, row->lease_events);
	else if (*seq <= row->acked_seq)
		lease_fail(open, lease, 0, NULL);
	else
		lease_advance(open, &part, *seq, count_through(open, row, *seq));
}

static void
append_json_field(StringInfo json, const char *name, const char *value)
{
	appendStringInfo(json, ", \"%s\": ", name);
	if (value != NULL)
		escape_json(json, value);
	else
		appendStringInfoString(json, "null");
}

static void
write_dead_letter(StringInfo json, const OpenConsumer *open, const Row *part,
				  const Reader *reader)
{
	const Event *event = &reader->current.event;
	Oid type = open->stream->settings.payload_type;

	appendStringInfo(json, "{\"seq\": %lld, \"attempts\": %d",
					 (long long) reader->current.seq, part->f.attempts);
	append_json_field(json, "stream", open->stream->name);
	append_json_field(json, "consumer", part->name);
	append_json_field(json, "key",
					  event->key ? pnstrdup(event->key, event->key_bytes)
								 : NULL);
	append_json_field(json, "error",
					  part->f.lease != 0 ? LEASE_EXPIRED_ERROR
										 : part->last_error);

	/* The letter is one level deeper, and a restore checks it. */
	if (type == JSONOID &&
		!json_accepts(event->payload, event->payload_bytes, 1))
	{
		appendStringInfoString(json, ", \"payload_stringified\": true");
		type = TEXTOID;
	}
	appendStringInfoString(json, ", \"payload\": ");
	deliver_payload_as_json(json, type, event);
	appendStringInfoChar(json, '}');
}

/* A name may pass to another's stream, whose owner must be fit to read these.
 */
bool
lease_suits_dead_letters(const Stream *source, const Stream *target)
{
	return target->relid != source->relid &&
		   target->settings.payload_type != BYTEAOID &&
		   stream_permits(source->relid, STREAM_READ,
						  target->rel->rd_rel->relowner);
}

/*
 * Can an exhausted partition's event go to the dead-letter stream?  With
 * do_it, publish it there, in this transaction.
 */
bool
lease_can_bury(OpenConsumer *open, StateCopy *copy, const Row *part, bool do_it)
{
	const Row *head = &open->rows.head;
	LOCKMODE lockmode = do_it ? RowExclusiveLock : AccessShareLock;
	Oid relid;
	Stream target;
	Reader reader;
	bool buried = false;

	if (head->dead_letter == NULL || open->stream->standby)
		return false;
	relid = RangeVarGetRelid(
		makeRangeVar(STREAM_SCHEMA, pstrdup(head->dead_letter), -1), lockmode,
		true);
	if (!relid_is_stream(relid))
		return false;
	stream_open_locked(&target, relid);

	reader_begin(&reader, copy, NULL, part->f.lease_last_seq - 1);
	if (lease_suits_dead_letters(open->stream, &target) &&
		((head->f.bury_as_owner &&
		  stream_permits(relid, STREAM_PUBLISH,
						 open->stream->rel->rd_rel->relowner)) ||
		 stream_permits(relid, STREAM_PUBLISH, GetUserId())) &&
		reader_next(&reader) && reader.current.seq == part->f.lease_last_seq)
	{
		StringInfoData json;
		Event letter = reader.current.event;

		initStringInfo(&json);
		write_dead_letter(&json, open, part, &reader);
		letter.payload = json.data;
		letter.payload_bytes = json.len;
		buried = pending_has_room_for(&target, &letter);
		if (buried && do_it)
			pending_publish_undroppable(&target, &letter);
	}
	reader_end(&reader);
	if (do_it)
		stream_close(&target);
	else
		stream_close_unlock(&target);
	return buried;
}

void
lease_fail(OpenConsumer *open, int64 lease, int64 retry_usecs,
		   const char *error)
{
	Row part;
	ConsumerRow *row = &part.f;
	StateCopy copy;

	fetch_leased(open, lease, &part);
	copy_take_for_reading(&copy, open->stream);
	row->lease = 0;
	row->leased_until = copy.now + retry_usecs;
	row->retry_through = Max(row->retry_through, row->lease_last_seq);
	part.last_error =
		error ? pnstrdup(error, pg_mbcliplen(error, (int) strlen(error),
											 MAX_ERROR_BYTES))
			  : NULL;

	if (partition_is_exhausted(&copy, &open->rows, row) &&
		lease_can_bury(open, &copy, &part, true))
		lease_advance(open, &part, row->lease_last_seq, 1);
	else
	{
		ack_horizon_moving(open->stream, PG_INT64_MAX, true);
		catalog_store(&open->catalog, &part);
	}
}

void
lease_extend(OpenConsumer *open, int64 lease, int64 usecs)
{
	Row part;

	fetch_leased(open, lease, &part);
	part.f.leased_until = GetCurrentTimestamp() + usecs;
	ack_horizon_moving(open->stream, PG_INT64_MAX, true);
	catalog_store(&open->catalog, &part);
}
