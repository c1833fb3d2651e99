/*
 * settings.c
 *	  A stream's bounds and policy, as kept in pg_class.reloptions.
 *
 * Only what was chosen is stored, so that the audit can tell a choice from a
 * default.  The server ignores options that it does not know when it loads a
 * relation, and pg_dump copies them all.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/reloptions.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_class.h"
#include "commands/defrem.h"
#include "format/state.h"
#include "storage/lmgr.h"
#include "stream/settings.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

const char *const full_policy_names[] = {"drop_oldest", "drop_newest",
										 "reject"};

static void
report_bad_value(DefElem *option, const char *stream, const char *hint)
{
	ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("invalid value \"%s\" for %s of stream \"%s\"",
						   defGetString(option), option->defname, stream),
					errhint("%s", hint)));
}

static double
parse_seconds(DefElem *option, const char *stream)
{
	double seconds;

	if (!parse_real(defGetString(option), &seconds, 0, NULL) ||
		seconds < 0.001 || seconds > MAX_SECONDS)
		report_bad_value(
			option, stream,
			psprintf("Give a number of seconds from 0.001 to %.0f.",
					 MAX_SECONDS));
	return seconds;
}

static int64
parse_count(DefElem *option, const char *stream, int64 min, int64 max)
{
	const char *text = defGetString(option);
	char *end;
	int64 value = strtoi64(text, &end, 10);

	if (end == text || *end != '\0' || value < min || value > max)
		report_bad_value(option, stream,
						 psprintf("Give a whole number from %lld to %lld.",
								  (long long) min, (long long) max));
	return value;
}

static FullPolicy
parse_policy(DefElem *option, const char *stream)
{
	for (int policy = 0; policy < lengthof(full_policy_names); policy++)
		if (pg_strcasecmp(defGetString(option), full_policy_names[policy]) == 0)
			return (FullPolicy) policy;
	report_bad_value(option, stream,
					 "Choose drop_oldest, drop_newest or reject.");
	pg_unreachable();
}

static Codec
parse_codec(DefElem *option, const char *stream)
{
	for (int codec = 0; codec < CODECS; codec++)
		if (pg_strcasecmp(defGetString(option), codec_names[codec]) == 0)
			return (Codec) codec;
	report_bad_value(option, stream, "Choose lz4, zstd or none.");
	pg_unreachable();
}

static bool
parse_flag(DefElem *option, const char *stream)
{
	bool flag = false;

	if (!parse_bool(defGetString(option), &flag))
		report_bad_value(option, stream, "Give true or false.");
	return flag;
}

/*
 * Fill in settings, all but payload_type, from a list of DefElem.  Returns
 * the options that are the server's own.
 */
List *
settings_parse(List *options, const char *stream, StreamSettings *settings)
{
	List *others = NIL;
	ListCell *cell;

	*settings =
		(StreamSettings){.retention_seconds = 86400,
						 .max_bytes = (int64) 256 * 1024 * 1024,
						 .max_scheduled_bytes = (int64) 1024 * 1024 * 1024,
						 .durable = true};
	foreach(cell, options)
	{
		DefElem *option = lfirst_node(DefElem, cell);
		const char *name = option->defname;

		if (strcmp(name, "retention_seconds") == 0)
			settings->retention_seconds = parse_seconds(option, stream);
		else if (strcmp(name, "max_bytes") == 0)
			settings->max_bytes =
				parse_count(option, stream, MIN_STREAM_BYTES, MAX_STREAM_BYTES);
		else if (strcmp(name, "max_events") == 0)
			settings->max_events =
				parse_count(option, stream, 1, MAX_RETAINED_EVENTS);
		else if (strcmp(name, "on_full") == 0)
			settings->on_full = parse_policy(option, stream);
		else if (strcmp(name, "max_delivery_seconds") == 0)
			settings->max_delivery_seconds = parse_seconds(option, stream);
		else if (strcmp(name, "dedupe_ids") == 0)
			settings->dedupe_ids =
				parse_count(option, stream, 0, MAX_DEDUPE_IDS);
		else if (strcmp(name, "max_scheduled_bytes") == 0)
			settings->max_scheduled_bytes =
				parse_count(option, stream, 0, MAX_STREAM_BYTES);
		else if (strcmp(name, OPTION_TRIMMED_THROUGH) == 0)
			settings->trimmed_through = parse_count(option, stream, 0, MAX_SEQ);
		else if (strcmp(name, OPTION_RESET_THROUGH) == 0)
			settings->reset_through = parse_count(option, stream, 0, MAX_SEQ);
		else if (strcmp(name, "compression") == 0)
			settings->compression = parse_codec(option, stream);
		else if (strcmp(name, "was_compressed") == 0)
			settings->was_compressed = parse_flag(option, stream);
		else if (strcmp(name, "durable") == 0)
			settings->durable = parse_flag(option, stream);
		else if (strcmp(name, "two_phase") == 0)
			settings->two_phase = parse_flag(option, stream);
		else if (strcmp(name, "following") == 0)
			settings->following = parse_flag(option, stream);
		else if (strcmp(name, "moved") == 0)
			settings->moved = parse_flag(option, stream);
		else
			others = lappend(others, option);
	}
	return others;
}

List *
settings_fetch_options(Oid relid)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	bool isnull;
	Datum options;
	List *result;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for relation %u", relid);
	options = SysCacheGetAttr(RELOID, tuple, Anum_pg_class_reloptions, &isnull);
	result = isnull ? NIL : untransformRelOptions(options);
	ReleaseSysCache(tuple);
	return result;
}

/* The settings as the catalog has them for this transaction. */
StreamSettings
settings_of_relation(Relation rel)
{
	StreamSettings settings;

	settings_parse(settings_fetch_options(RelationGetRelid(rel)),
				   RelationGetRelationName(rel), &settings);
	settings.payload_type =
		TupleDescAttr(RelationGetDescr(rel), Anum_stream_payload - 1)->atttypid;
	return settings;
}

/*
 * GRANT changes a stream's row of pg_class with no lock on the stream, and the
 * server fails whoever changes a catalog row second.  So this waits for such a
 * transaction as an UPDATE would.  Returns a copy of the row's latest version,
 * which is locked until the transaction ends; or NULL if it has been deleted.
 */
HeapTuple
settings_lock_row(Oid relid)
{
	Relation catalog = table_open(RelationRelationId, RowShareLock);
	HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(relid));
	TupleTableSlot *slot = table_slot_create(catalog, NULL);
	TM_FailureData failure;

	if (HeapTupleIsValid(tuple) &&
		table_tuple_lock(catalog, &tuple->t_self, SnapshotAny, slot,
						 GetCurrentCommandId(true), LockTupleNoKeyExclusive,
						 LockWaitBlock, TUPLE_LOCK_FLAG_FIND_LAST_VERSION,
						 &failure) == TM_Ok)
		tuple = ExecCopySlotHeapTuple(slot);
	else
		tuple = NULL;
	ExecDropSingleTupleTableSlot(slot);
	table_close(catalog, RowShareLock);
	AcceptInvalidationMessages();
	return tuple;
}

/* The caller's lock on the stream keeps out VACUUM's in-place updates. */
void
settings_store_options(Oid relid, List *options)
{
	Relation catalog = table_open(RelationRelationId, RowExclusiveLock);
	HeapTuple tuple = settings_lock_row(relid);
	int column = Anum_pg_class_reloptions;
	Datum value =
		transformRelOptions((Datum) 0, options, NULL, NULL, false, false);
	bool isnull = value == (Datum) 0;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for relation %u", relid);
	tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog), 1,
									  &column, &value, &isnull);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	table_close(catalog, RowExclusiveLock);
	CommandCounterIncrement();
}
