/*
 * manage.c
 *	  Creating, changing, moving and dropping consumers.
 *
 * A change of settings waits for no worker, so that it can be made while one
 * hangs.  Whatever moves a consumer has it to itself.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "consumer/letter.h"
#include "consumer/manage.h"
#include "consumer/plain.h"
#include "consumer/progress.h"
#include "consumer/repair.h"
#include "consumer/selection.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "storage/lmgr.h"
#include "stream/ack_horizon.h"
#include "stream/upkeep.h"
#include "tcop/utility.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"
#include "utils/timestamp.h"

/* What one role may have on a stream that it does not own. */
#define MAX_GUEST_CONSUMERS 1000

/* Does the current user own the stream? */
static bool
owns_stream(const Stream *stream)
{
	return stream_permits(stream->relid, STREAM_ALTER, GetUserId());
}

/* Raise an error unless the current user owns the stream. */
static void
require_stream_owner(const Stream *stream, const char *purpose)
{
	if (!owns_stream(stream))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("must be owner of stream \"%s\" to %s", stream->name,
					purpose),
			 errhint(
				 "The stream's owner can create the consumer, with owner => %s.",
				 quote_literal_cstr(GetUserNameFromId(GetUserId(), false)))));
}

/* The stream of that name, if it can take the other's dead letters. */
static Oid
find_dead_letter(const Stream *stream, const char *name)
{
	Stream target;

	stream_open(&target, name, STREAM_PUBLISH);
	if (!letter_suits(stream->relid, &target))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "stream \"%s\" cannot take the dead letters of stream \"%s\"",
				 name, stream->name),
			 errhint(
				 "Name another stream, with json or text payloads, whose owner may read this one.")));
	stream_close(&target);
	return target.relid;
}

/* The type stream_ring.event.  A handler's one argument is an array of it. */
Oid
manage_event_type(void)
{
	return GetSysCacheOid2(
		TYPENAMENSP, Anum_pg_type_oid, CStringGetDatum("event"),
		ObjectIdGetDatum(get_namespace_oid(EXTENSION_SCHEMA, true)));
}

/* Could the function be a handler?  False if it is gone. */
bool
manage_takes_events(Oid function)
{
	Form_pg_proc form = catalog_cached_row(PROCOID, function);

	return form != NULL && form->prokind == PROKIND_FUNCTION &&
		   !form->proretset && form->pronargs == 1 &&
		   form->proargtypes.values[0] == get_array_type(manage_event_type());
}

/*
 * A handler's owner decides what runs as the consumer's owner.  Could it become
 * that role anyway?  If not, the pairing must be one that somebody asked for by
 * name, and never the side effect of a change of owner.
 */
static bool
manage_handler_gains_nothing(const Definition *def)
{
	return compat_can_set_role(function_owner(def->handler), def->owner);
}

/*
 * The function of that name or signature, if the consumer's owner may call it.
 */
static Oid
find_handler(const Definition *def, const char *name)
{
	Oid type = get_array_type(manage_event_type());
	Oid function;

	if (name[strlen(name) - 1] == ')')
		function = DatumGetObjectId(
			DirectFunctionCall1(regprocedurein, CStringGetDatum(name)));
	else
		function = LookupFuncName(compat_qualified_name(name), 1, &type, true);
	if (!OidIsValid(function))
		ereport(
			ERROR,
			(errcode(ERRCODE_UNDEFINED_FUNCTION),
			 errmsg("function %s(stream_ring.event[]) does not exist", name),
			 errhint(
				 "Give the name of a function whose one argument has that type.")));
	if (compat_function_aclcheck(function, def->owner, ACL_EXECUTE) !=
		ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, name);
	return function;
}

/*
 * A handler runs as the consumer's owner.  So choosing either takes the right
 * to SET ROLE to it, as giving that role a SECURITY DEFINER function does.
 */
void
manage_check_handler(const Definition *def)
{
	if (!compat_can_set_role(GetUserId(), def->owner))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg(
				 "must be able to SET ROLE \"%s\" to give its consumer \"%s\" a handler",
				 GetUserNameFromId(def->owner, false), def->name),
			 errhint("The handler would run as that role.")));
	if (isAnyTempNamespace(get_func_namespace(def->handler)))
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE),
				 errmsg("the handler of consumer \"%s\" cannot be temporary",
						def->name),
				 errdetail("It would run in another session."),
				 errhint("Create the function in another schema.")));
	if (!manage_takes_events(def->handler) || def->partitions == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 errmsg("%s cannot be the handler of consumer \"%s\"",
					format_procedure(def->handler), def->name),
			 errhint(
				 "A handler is a plain function that takes stream_ring.event[] and returns no set.")));
}

/* Bound what a role that merely reads a stream can make others carry. */
static void
check_guest_limits(const Stream *stream, const Definition *def,
				   const Definition *old)
{
	if (def->hold_bytes > Max(old->hold_bytes, stream->settings.max_bytes))
		require_stream_owner(stream, "give a consumer a hold above max_bytes");
	if (!OidIsValid(def->id) &&
		definition_count_owned(stream->relid, def->owner) >=
			MAX_GUEST_CONSUMERS)
		ereport(
			ERROR,
			(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
			 errmsg("role \"%s\" has too many consumers of stream \"%s\"",
					GetUserNameFromId(def->owner, false), stream->name),
			 errdetail(
				 "A role that does not own a stream can have %d consumers of it.",
				 MAX_GUEST_CONSUMERS),
			 errhint(
				 "Drop a consumer, or have the stream's owner create it.")));
}

/* Refuse a new owner under whom the old handler's author would gain rights. */
static void
check_kept_handler(const Definition *def)
{
	if (!manage_handler_gains_nothing(def))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg(
				 "the handler of consumer \"%s\" belongs to role \"%s\", which cannot SET ROLE \"%s\"",
				 def->name,
				 GetUserNameFromId(function_owner(def->handler), false),
				 GetUserNameFromId(def->owner, false)),
			 errhint(
				 "To let it run as the new owner all the same, give handler together with owner.")));
}

/* Apply the options that name other objects. */
static void
apply_names(const Stream *stream, Definition *def,
			const ConsumerOptions *options)
{
	if (options->owner != NULL)
	{
		Oid owner = get_role_oid(options->owner, false);

		if (owner != def->owner)
			require_stream_owner(stream, "give a consumer to another role");
		def->owner = owner;
		def->approved |= owns_stream(stream);
	}
	if (options->dead_letter != NULL)
	{
		def->dead_letter = InvalidOid;
		if (options->dead_letter[0] != '\0')
			def->dead_letter = find_dead_letter(stream, options->dead_letter);
		def->bury_as_owner =
			OidIsValid(def->dead_letter) && owns_stream(stream);
	}
	if (options->handler != NULL)
	{
		def->handler = InvalidOid;
		if (options->handler[0] != '\0')
			def->handler = find_handler(def, options->handler);
	}
}

/* A backoff that is given is meant, so a lower cap must not cut it short. */
static void
reconcile_backoff(Definition *def, const ConsumerOptions *options)
{
	if (!options->backoff || def->backoff_seconds <= def->max_backoff_seconds)
		return;
	if (options->max_backoff)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "backoff_seconds of consumer \"%s\" is above its max_backoff_seconds",
				 def->name),
			 errhint("Raise max_backoff_seconds, or leave it out.")));
	def->max_backoff_seconds = def->backoff_seconds;
}

/* Apply options to a new or an existing definition, and check the result. */
static void
apply_options(const Stream *stream, Definition *def,
			  const ConsumerOptions *options)
{
	Definition old = *def;

	definition_set(def, options->settings);
	if (!OidIsValid(def->id) && options->handler && options->handler[0])
		def->partitions = Max(1, def->partitions);
	if (options->any_shared &&
		(OidIsValid(def->id) ? old.partitions : def->partitions) == 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("consumer \"%s\" of stream \"%s\" is not shared", def->name,
					stream->name),
			 errhint(
				 "Only on_gap, owner and paused apply to a consumer that was created without partitions or a handler.")));
	reconcile_backoff(def, options);
	apply_names(stream, def, options);
	if (OidIsValid(def->handler) &&
		(def->handler != old.handler || def->owner != old.owner))
	{
		/* Else a drop or a change of owner could miss this consumer. */
		LockDatabaseObject(ProcedureRelationId, def->handler, 0,
						   AccessShareLock);
		manage_check_handler(def);
		if (options->handler == NULL)
			check_kept_handler(def);
	}
	if (!owns_stream(stream))
		check_guest_limits(stream, def, &old);
}

/*
 * Store a definition, and tell those who wait on the stream; that is NULL if it
 * cannot be opened.  Returns false if a new definition's name is taken.
 */
bool
manage_store_definition(Stream *stream, Definition *def, bool restored)
{
	if (OidIsValid(def->id))
		definition_update(def);
	else if (!definition_insert(def))
		return false;
	if (stream != NULL)
	{
		ack_horizon_moving(stream, PG_INT64_MAX, true);
		ack_horizon_lower(stream);
		if (definition_on_stored != NULL)
			definition_on_stored(def, restored);
	}
	return true;
}

/* The position that a destination stands for. */
static int64
resolve(StateCopy *copy, Destination to)
{
	copy_find_end(copy);
	if (to.latest)
		return copy->last_seq;
	if (to.start.kind == START_SINCE)
		return copy_position_since(copy, to.start.value);
	if (to.start.kind == START_OLDEST)
		return copy_earliest(copy);
	copy_check_destination(copy, to.start.value);
	return to.start.value;
}

/* Take a copy in which to choose a position that may be behind the horizon. */
static void
copy_for_move(StateCopy *copy, Stream *stream)
{
	/* What readers have taken for expired must not come back. */
	upkeep_stream(stream, true);
	copy_take_for_reading(copy, stream);
}

/*
 * The oldest events may have gone just before the consumer came to hold them.
 */
static void
place_again(Consumer *consumer, Destination to)
{
	StateCopy copy;
	int64 position;

	if (to.latest || to.start.kind != START_OLDEST)
		return;
	copy_take_for_reading(&copy, consumer->stream);
	position = resolve(&copy, to);
	if (position > consumer->row.acked_seq)
		consumer_place(consumer, &copy, position);
}

/* Store a new definition, or return false if the name is taken. */
static bool
define(Stream *stream, const char *name, const ConsumerOptions *options,
	   Definition *def)
{
	PreventCommandIfReadOnly("a change to a consumer");
	if (definition_find(stream->relid, name, def))
		return false;
	if (stream->settings.on_full != ON_FULL_DROP_OLDEST)
		require_stream_owner(
			stream, "create a consumer that can hold up its publishers");
	definition_init(def, stream->relid, name, GetUserId());
	def->approved = owns_stream(stream);
	def->filter = options->filter;
	selection_check(def);
	apply_options(stream, def, options);
	return manage_store_definition(stream, def, false);
}

/* Nobody else sees the consumer before the commit, so this locks nothing. */
void
manage_create(Stream *stream, const char *name, Destination to,
			  const ConsumerOptions *options, bool if_not_exists)
{
	Consumer consumer = {stream};
	StateCopy copy;

	if (!define(stream, name, options, &consumer.def))
	{
		ereport(
			if_not_exists ? NOTICE : ERROR,
			(errcode(ERRCODE_DUPLICATE_OBJECT),
			 errmsg("consumer \"%s\" of stream \"%s\" already exists%s", name,
					stream->name, if_not_exists ? ", skipping" : ""),
			 if_not_exists
				 ? 0
				 : errhint(
					   "Use if_not_exists => true, or stream_ring.alter_consumer.")));
		return;
	}

	/* A stream that was dropped without the library loaded left its rows. */
	rows_delete(&consumer.tables, &consumer.def);
	consumer.row = (ConsumerRow){.head = rows_head(&consumer),
								 .created_at = GetCurrentTimestamp()};
	copy_for_move(&copy, stream);
	consumer_place(&consumer, &copy, resolve(&copy, to));
	place_again(&consumer, to);
	consumer_close(&consumer);
}

/* How far redrive has read in one stream says nothing about another. */
static void
forget_redriven(Consumer *consumer)
{
	definition_lock(&consumer->def, LOCK_REPAIR, ExclusiveLock, true);
	row_fetch(&consumer->tables, &consumer_table, &consumer->row);
	if (consumer->row.redriven_seq == 0)
		return;
	consumer->row.redriven_seq = 0;
	rows_store_consumer(consumer);
}

/* The consumer is open for USE_ALTER. */
void
manage_alter(Consumer *consumer, const ConsumerOptions *options)
{
	Definition old = consumer->def;

	apply_options(consumer->stream, &consumer->def, options);
	manage_store_definition(consumer->stream, &consumer->def, false);
	if (consumer->def.dead_letter != old.dead_letter)
		forget_redriven(consumer);
}

/*
 * Delete the rows of a consumer whose definition is about to go.  This reads
 * nothing of the stream, and trusts nothing in the rows, which may be missing.
 */
void
manage_drop_rows(const Definition *def)
{
	Tables tables = {0};

	ack_horizon_removing(def->stream, 0);

	/* An update leaves behind the rows that have no definition. */
	if (tables_exist() && !extension_is_outdated())
		rows_delete(&tables, def);
	tables_close(&tables);
}

/* Drop a consumer that the caller has to itself. */
void
manage_drop(const Definition *def)
{
	Assert(definition_is_locked(def, LOCK_USE, ExclusiveLock));
	manage_drop_rows(def);
	definition_delete(def);
}

/* A shared consumer starts a new run, so what the old one lost is settled. */
static void
close_ledger(Consumer *consumer, StateCopy *copy, const Progress *progress,
			 int64 position)
{
	LossList losses = {0};
	Lag ahead;
	int64 left;

	/* What lies beyond the new position will be found lost again. */
	copy_measure(copy, position, &ahead);
	left = progress->lag.lost - ahead.lost;
	for (int i = 0; i < progress->unrecorded.length && left > 0; i++)
	{
		Loss loss = progress->unrecorded.losses[i];

		loss.range.last = Max(loss.range.first, Min(loss.range.last, position));
		loss.range.count = Min(loss.range.count, left);
		loss_add(&losses, &loss);
		left -= loss.range.count;
		consumer->row.lost_events += loss.range.count;
	}
	gaps_add(consumer, &losses);
	consumer->row.lost_events += progress->ledger.tally.lost_events;
	consumer->row.buried_events = progress->buried_events;
}

/* Returns the old position. */
int64
manage_seek(Consumer *consumer, Destination to)
{
	ConsumerRow *row = &consumer->row;
	Progress progress;
	StateCopy copy;
	int64 position;

	copy_for_move(&copy, consumer->stream);
	progress_measure(&copy, consumer, &progress);
	position = resolve(&copy, to);
	if (consumer->def.partitions > 0)
		close_ledger(consumer, &copy, &progress, position);
	else if (position > progress.acked_seq)
		plain_record_loss(consumer, &copy, position);
	else
		row->counted_through =
			Max(row->counted_through,
				Min(progress.acked_seq, copy.state.hot.tail.seq - 1));
	consumer_place(consumer, &copy, position);
	if (position < progress.stream_seq)
		place_again(consumer, to);
	return progress.acked_seq;
}

/* Accept the loss that the consumer has met, if any.  Returns its size. */
int64
manage_skip_gap(Consumer *consumer)
{
	int64 acked_seq = consumer->row.acked_seq;
	int64 lost;
	int64 position;
	StateCopy copy;
	Lag lag;

	if (consumer->def.partitions > 0)
		return repair_skip_gap(consumer);
	copy_take_for_reading(&copy, consumer->stream);
	copy_measure(&copy, acked_seq, &lag);
	position = copy_position_before(&copy, &lag);
	lost = copy_used(&copy, acked_seq + 1, position);
	if (lost > 0)
		manage_seek(consumer,
					(Destination){.start = {START_AFTER_SEQ, position}});
	return lost;
}
