/*
 * define.c
 *	  What creating, changing and dropping a stream involves.
 */
#include "postgres.h"

#include "access/reloptions.h"
#include "access/xact.h"
#include "catalog/dropped_names.h"
#include "catalog/lifecycle.h"
#include "catalog/restoring.h"
#include "catalog/visit.h"
#include "consumer/chores.h"
#include "consumer/repair.h"
#include "catalog/table.h"
#include "ddl/define.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "publish/pending.h"
#include "stream/ack_horizon.h"
#include "stream/reservation.h"
#include "stream/restore.h"
#include "stream/upkeep.h"
#include "timer/timers.h"
#include "util/compat.h"
#include "util/subtransaction.h"
#include "utils/builtins.h"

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
position_option(char *name, int64 seq)
{
	return list_make1(makeDefElem(
		name, (Node *) makeString(psprintf("%lld", (long long) seq)), -1));
}

/* The options that hold positions, and so belong to one numbering. */
static List *
position_options(int64 seq)
{
	return list_concat(position_option(OPTION_TRIMMED_THROUGH, seq),
					   position_option(OPTION_RESET_THROUGH, seq));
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

	if (!codec_is_available(settings->compression) && !IsBinaryUpgrade)
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "this server was built without %s, which stream \"%s\" is to be compressed with",
				 codec_names[settings->compression], stream),
			 errhint("Choose another compression, or none.")));

	/* pg_upgrade keeps the file, which may still have the trimmed events. */
	return IsBinaryUpgrade ? options
						   : options_without(options, position_options(0));
}

static void
give_back_memory(Stream *stream, void *arg)
{
	upkeep_stream(stream, true);
}

/*
 * A stream that has shrunk keeps its memory until its next upkeep, which this
 * brings forward.
 */
static void
reclaim_memory(void)
{
	ListCell *cell;

	foreach(cell, registry_list(MyDatabaseId))
		visit_stream(lfirst_oid(cell), false, give_back_memory, NULL);
}

/* The relation exists and has its options. */
void
define_created(Oid relid)
{
	Stream stream;
	int64 last_seq;

	/* pg_upgrade replaces the file, and brings the consumers. */
	if (IsBinaryUpgrade)
		return;
	stream_open_locked(&stream, relid);
	if (!reservation_claim(&stream))
		reclaim_memory();
	reservation_require(&stream);
	reservation_check_role(&stream, &stream.settings);
	if ((last_seq = dropped_names_last_seq(stream.name)) > 0)
		restore_after_dropped(&stream, last_seq);
	stream_close(&stream);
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

/* Give the stream these options when the transaction commits, and close it. */
static void
store_options(Stream *stream, List *options, const StreamSettings *settings)
{
	const StreamSettings *old = &stream->settings;
	bool grows = (!settings->durable && settings->max_bytes > old->max_bytes) ||
				 settings->dedupe_ids > old->dedupe_ids;

	if (!lifecycle_altered(stream, settings))
	{
		reclaim_memory();
		if (!lifecycle_altered(stream, settings))
			reservation_report_no_room(stream, settings);
	}
	if (grows)
		reservation_check_role(stream, settings);
	stream_close(stream);
	settings_store_options(stream->relid, options);
}

/*
 * The default is written down, so that a stream without the option, as from an
 * earlier release or its dump, stays uncompressed.
 */
List *
define_default_compression(bool durable)
{
	if (!durable || !codec_is_available(CODEC_LZ4))
		return NIL;
	return list_make1(
		makeDefElem("compression",
					(Node *) makeString(pstrdup(codec_names[CODEC_LZ4])), -1));
}

/*
 * The stream's options as this transaction has them, with those of set and
 * without those of reset.
 */
static List *
changed_options(const Stream *stream, List *set, List *reset,
				StreamSettings *settings)
{
	List *options = options_without(
		options_without(settings_fetch_options(stream->relid), set), reset);
	ListCell *cell;

	/* alter_stream passes its resets among the others, marked as dropped. */
	foreach(cell, set)
		if (lfirst_node(DefElem, cell)->defaction != DEFELEM_DROP)
			options = lappend(options, lfirst(cell));
	if ((has_option(set, "compression") || has_option(reset, "compression")) &&
		!has_option(options, "compression"))
		options = list_concat(
			options, define_default_compression(stream->settings.durable));
	define_check_options(options, stream->name, settings);
	if (stream->settings.compression != CODEC_NONE &&
		settings->compression == CODEC_NONE && !settings->was_compressed)
	{
		options =
			lappend(options, makeDefElem("was_compressed",
										 (Node *) makeString("true"), -1));
		settings->was_compressed = true;
	}
	settings->payload_type = stream->settings.payload_type;
	return options;
}

/*
 * Let the stream lose the events up to seq when the transaction commits, and
 * close it.
 */
static void
trim(Stream *stream, int64 seq)
{
	StreamSettings settings;
	List *options = changed_options(
		stream,
		position_option(OPTION_TRIMMED_THROUGH, Max(seq, stream->own_trim)),
		NIL, &settings);

	if (seq > stream->own_trim)
		store_options(stream, options, &settings);
	else
		stream_close(stream);
}

void
define_trim(const char *name, int64 seq)
{
	Stream stream;
	StateCopy copy;

	stream_open(&stream, name, STREAM_TRIM);
	copy_take(&copy, &stream, NULL);
	copy_check_destination(&copy, seq);
	trim(&stream, seq);
}

/* set and reset are lists of DefElem. */
void
define_alter(const char *name, List *set, List *reset)
{
	Stream stream;
	StreamSettings settings;
	List *options;

	stream_open(&stream, name, STREAM_ALTER);
	if (list_length(options_without(position_options(0),
									list_concat_copy(set, reset))) < 2)
		report_fixed_setting(&stream, OPTION_TRIMMED_THROUGH,
							 "Use stream_ring.trim_stream.");

	/*
	 * A follower's numbers start afresh, so no earlier trim may apply to them.
	 */
	if (has_option(set, "following"))
		reset = list_concat_copy(reset, position_options(0));
	options = changed_options(&stream, set, reset, &settings);
	if (settings.durable != stream.settings.durable)
		report_fixed_setting(&stream, "durable", "Create another stream.");
	upkeep_evict(&stream);
	consumers_upkeep(&stream);
	timers_review(&stream, false);
	store_options(&stream, options, &settings);
}

/* For subtransaction_try. */
static void
settle(void *stream)
{
	upkeep_lock_within_bounds(stream, true);
	stream_unlock(stream);
}

/*
 * Commits that a crash has ended are found first, or their events would count
 * as lost.  That reads pages, and may fail: TRUNCATE is the way to discard
 * damaged ones, so the rest reads none.
 */
void
define_truncate(const char *name)
{
	Stream stream;

	stream_open(&stream, name, STREAM_EXCLUSIVE);
	pending_discard(&stream);
	subtransaction_try(settle, &stream);
	trim(&stream, upkeep_save_head(&stream));
}

/* As TRUNCATE, but its consumers miss nothing, and it forgets its ids. */
void
define_reset(const char *name)
{
	Stream stream;
	StateCopy copy;
	StreamSettings settings;
	List *options;

	define_truncate(name);
	stream_open(&stream, name, STREAM_EXCLUSIVE);
	copy_take_for_reading(&copy, &stream);
	copy_find_end(&copy);
	consumers_reset(&stream, copy.last_seq);
	timers_remove(&stream, NULL);
	lifecycle_reset(&stream);
	options = changed_options(&stream, position_options(stream.own_trim), NIL,
							  &settings);
	store_options(&stream, options, &settings);
}

/* After the command: remove what the extension's tables have of the stream. */
void
define_dropped(Oid relid, const char *name)
{
	if (!tables_exist())
		return;
	dropped_names_remember(relid, name);
	restoring_forget(relid);
	timers_forget(relid);
	extension_ask("forget_stream", (Texts){psprintf("%u", relid), name}, true);
}
