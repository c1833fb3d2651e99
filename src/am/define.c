/*
 * define.c
 *	  What creating, changing and dropping a stream involves.
 */
#include "postgres.h"

#include "access/reloptions.h"
#include "access/table.h"
#include "access/xact.h"
#include "am/define.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_proc.h"
#include "commands/cluster.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_func.h"
#include "log/reservation.h"
#include "consumer/table.h"
#include "log/ack_horizon.h"
#include "relation/lifecycle.h"
#include "publish/pending.h"
#include "publish/policy.h"
#include "log/upkeep.h"
#include "utils/builtins.h"
#include "utils/syscache.h"

#include "util/compat.h"

static bool
has_option(List *options, const char *name)
{
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			return true;
	return false;
}

/* The options that others does not name. */
static List *
options_without(List *options, List *others)
{
	List *rest = NIL;
	ListCell *cell;

	foreach(cell, options)
		if (!has_option(others, lfirst_node(DefElem, cell)->defname))
			rest = lappend(rest, lfirst(cell));
	return rest;
}

static List *
trim_option(int64 seq)
{
	return list_make1(makeDefElem(
		OPTION_TRIMMED_THROUGH,
		(Node *) makeString(psprintf("%lld", (long long) seq)), -1));
}

/* Returns the options that a new stream may keep: a dump's trim is not one. */
List *
define_check_options(List *options, const char *stream,
					 StreamSettings *settings)
{
	List *others = settings_parse(options, stream, settings);

	heap_reloptions(
		RELKIND_RELATION,
		transformRelOptions((Datum) 0, others, NULL, NULL, false, false), true);

	/* pg_upgrade keeps the file, which may still have the trimmed events. */
	return IsBinaryUpgrade ? options : options_without(options, trim_option(0));
}

static void
reserve_memory(Oid relid)
{
	Stream stream;

	stream_open_locked(&stream, relid);
	reservation_require(&stream);
	reservation_check_role(&stream);
	stream_close(&stream);
}

/* The relation exists and has its options. */
void
define_created(Oid relid)
{
	/* pg_upgrade replaces the file, and brings the consumers. */
	if (IsBinaryUpgrade)
		return;
	reserve_memory(relid);
}

/* Shrinking a stream under reject must not cost an unacknowledged event. */
static void
check_unacknowledged_fit(Stream *stream, const StreamSettings *settings)
{
	StateCopy copy;
	Lag lag;
	const char *slowest = ack_horizon_slowest(stream, &lag);

	copy_take(&copy, stream, NULL);
	if (space_fits((Space){0, 0}, evict_room(settings, &copy.state,
											 &(AckHorizon){true, lag.batch})))
		return;
	ereport(
		ERROR,
		(errcode(ERRCODE_STREAM_FULL),
		 errmsg(
			 "stream \"%s\" has too many unacknowledged events for these bounds",
			 stream->name),
		 errdetail(
			 "%lld events (%s) are unacknowledged, and reject discards none.",
			 (long long) lag.events, format_bytes(lag.bytes)),
		 slowest
			 ? errhint(
				   "Let consumer \"%s\" catch up, or use stream_ring.trim_stream first.",
				   slowest)
			 : errhint("Use stream_ring.trim_stream first.")));
}

static void
report_fixed_setting(const Stream *stream, const char *setting,
					 const char *hint)
{
	ereport(ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("cannot change %s of stream \"%s\"", setting, stream->name),
			 errhint("%s", hint)));
}

/* set and reset are lists of DefElem. */
void
define_alter(const char *name, List *set, List *reset)
{
	Stream stream;
	const StreamSettings *old = &stream.settings;
	StreamSettings settings;
	List *options;

	stream_open(&stream, name, STREAM_ALTER);
	if (has_option(set, OPTION_TRIMMED_THROUGH) ||
		has_option(reset, OPTION_TRIMMED_THROUGH))
		report_fixed_setting(&stream, OPTION_TRIMMED_THROUGH,
							 "Use stream_ring.trim_stream.");
	options = list_concat(
		options_without(
			options_without(settings_fetch_options(stream.relid), set), reset),
		set);
	define_check_options(options, name, &settings);
	if (settings.durable != old->durable)
		report_fixed_setting(&stream, "durable", "Create another stream.");
	if (settings.dedupe_ids != old->dedupe_ids && pending_exists(stream.relid))
		report_fixed_setting(
			&stream, "dedupe_ids",
			"This transaction has published to it. Commit first.");

	stream.skip_ids = settings.durable && settings.dedupe_ids == 0;

	/* A wider bound must not bring back what the old one evicted. */
	upkeep_stream(&stream, true);
	if (settings.on_full == ON_FULL_REJECT)
		check_unacknowledged_fit(&stream, &settings);
	lifecycle_altering(&stream);
	stream_close(&stream);

	settings_store_options(stream.relid, options);
	if ((!settings.durable && settings.max_bytes > old->max_bytes) ||
		settings.dedupe_ids > old->dedupe_ids)
		reserve_memory(stream.relid);
	if (settings.durable && (settings.max_bytes != old->max_bytes ||
							 settings.dedupe_ids != old->dedupe_ids))
	{
		compat_rewrite_relation(stream.relid, &(ClusterParams){0});
		CommandCounterIncrement();
	}
}

/* Close the stream, and let it lose the events up to seq with this transaction.
 */
static void
trim(Stream *stream, int64 seq)
{
	bool changes = seq > stream->settings.trimmed_through;

	if (changes)
		lifecycle_altering(stream);
	stream_close(stream);
	if (changes)
		settings_store_options(
			stream->relid,
			list_concat(options_without(settings_fetch_options(stream->relid),
										trim_option(0)),
						trim_option(seq)));
}

void
define_trim(const char *name, int64 seq)
{
	Stream stream;
	StateCopy copy;

	stream_open(&stream, name, STREAM_TRIM);
	copy_take(&copy, &stream, NULL);
	copy_check_destination(&copy, seq);
	trim(&stream, seq >= copy.state.hot.tail.seq ? seq : 0);
}

/* Reads no page of events, so that it can discard damaged ones. */
void
define_truncate(const char *name)
{
	Stream stream;
	StreamState state;

	stream_open(&stream, name, STREAM_ALTER);

	/* A crash must not undo where a failed commit has moved the head. */
	LWLockAcquire(&stream.shared->append_lock, LW_EXCLUSIVE);
	state = stream.shared->state;
	journal_save(&stream.shared->journal, stream.rel, &state);
	LWLockRelease(&stream.shared->append_lock);
	trim(&stream, StateIsEmpty(&state) ? 0 : state.hot.head.seq - 1);
}

/* After the command: remove what the extension's tables have of the stream. */
void
define_dropped(Oid relid, const char *name)
{
	Oid types[] = {OIDOID, TEXTOID};
	Oid function;
	HeapTuple tuple;
	Oid user;
	int security;

	if (!tables_exist())
		return;

	function = LookupFuncName(
		list_make2(makeString(INTERNAL_SCHEMA), makeString("forget_stream")),
		lengthof(types), types, false);
	tuple = SearchSysCacheCopy1(PROCOID, ObjectIdGetDatum(function));
	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(((Form_pg_proc) GETSTRUCT(tuple))->proowner,
						   security | SECURITY_LOCAL_USERID_CHANGE |
							   SECURITY_RESTRICTED_OPERATION);
	OidFunctionCall2Coll(function, DEFAULT_COLLATION_OID,
						 ObjectIdGetDatum(relid), CStringGetTextDatum(name));
	SetUserIdAndSecContext(user, security);
}
