/*
 * saved_consumers.c
 *	  Saving and restoring consumers.
 *
 * A dump has each definition twice: as a policy, which is schema, and with the
 * consumer's rows, which are data.  Either may come first, or alone.
 *
 * Whoever owns a stream can restore anything into it.  So every value is
 * checked, and whatever can be worked out from other rows is.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_proc.h"
#include "common/sha2.h"
#include "consumer/hold.h"
#include "consumer/lease.h"
#include "consumer/manage.h"
#include "consumer/search.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "transfer/saved_consumers.h"
#include "util/compat.h"
#include "util/seq_set.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/regproc.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"
#include "value/args.h"
#include "value/headers.h"

PG_FUNCTION_INFO_V1(sr_saved_definitions);
PG_FUNCTION_INFO_V1(sr_saved_rows);
PG_FUNCTION_INFO_V1(sr_restore_definition);
PG_FUNCTION_INFO_V1(sr_restore_row);

/* Room for a row of any of the tables. */
typedef union AnyRow
{
	RowHead head;
	ConsumerRow consumer;
	PartitionRow partition;
	GapRow gap;
	HeldRow held;
	LetterRow letter;
} AnyRow;

/* Open the stream whose OID is the first argument. */
static void
open_stream(FunctionCallInfo fcinfo, Stream *stream, StreamAccess access)
{
	char *name;

	arg_require(fcinfo, 0, "relid");
	name = relid_is_stream(PG_GETARG_OID(0)) ? get_rel_name(PG_GETARG_OID(0))
											 : NULL;
	stream_open(stream, name ? name : "", access);
}

/* The table whose row type an argument has. */
static const Table *
table_of_argument(FunctionCallInfo fcinfo, int arg)
{
	Oid relid = get_typ_typrelid(get_fn_expr_argtype(fcinfo->flinfo, arg));

	for (int i = 0; i < TABLE_COUNT; i++)
		if (OidIsValid(relid) && relid == table_relid(all_tables[i]))
			return all_tables[i];
	ereport(ERROR, (errcode(ERRCODE_DATATYPE_MISMATCH),
					errmsg("argument must be a row of a consumers' table")));
}

/* A stream's definitions, with names in place of OIDs. */
Datum
sr_saved_definitions(PG_FUNCTION_ARGS)
{
	Stream stream;
	Output result;
	ListCell *cell;

	open_stream(fcinfo, &stream, STREAM_READ);
	result_begin_set(&result, fcinfo);
	foreach(cell, definition_list(stream.relid, GetActiveSnapshot()))
	{
		const Definition *def = lfirst(cell);
		char *letters = get_rel_name(def->dead_letter);

		result_text(&result, def->name);
		result_text(&result, definition_settings(def));
		result_text(&result, GetUserNameFromId(def->owner, true));
		result_text(&result,
					letters ? quote_qualified_identifier(STREAM_SCHEMA, letters)
							: NULL);
		result_text(&result, OidIsValid(def->handler)
								 ? format_procedure_qualified(def->handler)
								 : NULL);
		result_end_row(&result);
	}
	stream_close(&stream);
	return (Datum) 0;
}

/* A stream's rows of the table whose type the second argument has. */
Datum
sr_saved_rows(PG_FUNCTION_ARGS)
{
	const Table *table = table_of_argument(fcinfo, 1);
	Tables tables = {0};
	Stream stream;
	Output result;
	RowScan scan;
	AnyRow row;

	open_stream(fcinfo, &stream, STREAM_READ);
	result_begin_set(&result, fcinfo);
	row.head.stream = stream.relid;
	row_scan_begin(
		&scan, &tables,
		(RowQuery){table, NULL, &row, 1, .snapshot = GetActiveSnapshot()});
	while (row_scan_next(&scan, &row))
	{
		MemoryContext old = MemoryContextSwitchTo(scan.row_context);
		Datum values[MAX_COLUMNS];
		bool nulls[MAX_COLUMNS];

		row_clamp(table, &row);
		row_to_values(table, &row, values, nulls);
		tuplestore_putvalues(result.store, result.desc, values, nulls);
		MemoryContextSwitchTo(old);
	}
	row_scan_end(&scan);
	tables_close(&tables);
	stream_close(&stream);
	return (Datum) 0;
}

/*
 * What to_regclass or the like makes of a name; InvalidOid for nothing.  A dump
 * has a number for an object that was gone already.
 */
static Oid
look_up(PGFunction function, const char *name)
{
	LOCAL_FCINFO(fcinfo, 1);
	Datum result;

	if (name == NULL || isdigit((unsigned char) name[0]))
		return InvalidOid;
	InitFunctionCallInfoData(*fcinfo, NULL, 1, InvalidOid, NULL, NULL);
	fcinfo->args[0] = (NullableDatum){CStringGetTextDatum(name), false};
	result = function(fcinfo);
	return fcinfo->isnull ? InvalidOid : DatumGetObjectId(result);
}

/* Say that the restore goes on without something that the dump names. */
static void
warn_missing(const Definition *def, const char *setting, const char *name)
{
	ereport(
		WARNING,
		(errcode(ERRCODE_UNDEFINED_OBJECT),
		 errmsg("restoring consumer \"%s\" of stream \"%s\" without its %s %s",
				def->name, get_rel_name(def->stream), setting, name),
		 errdetail("That does not exist, or the current role may not use it."),
		 errhint("Set it with stream_ring.alter_consumer.")));
}

/*
 * The handler that a saved consumer gets, or InvalidOid.  Any reader's consumer
 * can have a handler that the stream's owner could not give it.  The dump's
 * CREATE POLICY then fails, as its ALTER ... OWNER TO does.  But the data of
 * all consumers is one command, which goes on.
 */
static Oid
resolve_handler(const Definition *saved, const char *name, bool is_data)
{
	Definition def;

	if (definition_find(saved->stream, saved->name, &def) &&
		def.owner == saved->owner && OidIsValid(def.handler) &&
		saved->partitions > 0 &&
		strcmp(format_procedure_qualified(def.handler), name) == 0)
		return def.handler;
	if (is_data && !compat_can_set_role(GetUserId(), saved->owner))
		return InvalidOid;

	def = *saved;
	def.handler = look_up(to_regprocedure, name);
	if (!OidIsValid(def.handler))
		return InvalidOid;
	manage_check_handler(&def);
	if (compat_function_aclcheck(def.handler, GetUserId(), ACL_EXECUTE) !=
			ACLCHECK_OK &&
		compat_function_aclcheck(def.handler, def.owner, ACL_EXECUTE) !=
			ACLCHECK_OK)
		return InvalidOid;
	return def.handler;
}

/* Turn a saved definition into one that this role could have made. */
static void
resolve_definition(Oid relid, const SavedDefinition *saved, bool is_data,
				   Definition *def)
{
	Oid owner = saved->owner ? get_role_oid(saved->owner, true) : InvalidOid;
	Oid letters = look_up(to_regclass, saved->dead_letter);

	if (saved->name[0] == '\0' || strlen(saved->name) >= NAMEDATALEN)
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("saved consumer has a name of %zu bytes",
							   strlen(saved->name))));
	definition_init(def, relid, saved->name,
					OidIsValid(owner) ? owner : relid_owner(relid));
	definition_set(def, saved->settings);

	if (relid_is_stream(letters) && letters != relid &&
		stream_permits(letters, STREAM_PUBLISH, GetUserId()))
	{
		stream_keep_lock(letters, AccessShareLock);
		def->dead_letter = letters;
	}
	else if (saved->dead_letter != NULL)
		warn_missing(def, "dead_letter", saved->dead_letter);

	/* A stand-in for a missing owner has not chosen the handler. */
	if (OidIsValid(owner) && saved->handler != NULL)
		def->handler = resolve_handler(def, saved->handler, is_data);
	if (!OidIsValid(def->handler) && saved->handler != NULL)
		warn_missing(def, "handler", saved->handler);
}

/*
 * A dump has a function that depends on a constraint after the data, which then
 * brings the consumer without it.  Returns whether the policy has supplied it.
 */
static bool
add_late_handler(Definition *def, const SavedDefinition *saved)
{
	if (OidIsValid(def->handler) || saved->handler == NULL ||
		saved->owner == NULL || get_role_oid(saved->owner, true) != def->owner)
		return false;
	def->handler = resolve_handler(def, saved->handler, true);
	return OidIsValid(def->handler);
}

/*
 * For a dump's CREATE POLICY, which has locked the stream exclusively.  A
 * consumer that the data has brought keeps its position and settings.
 */
void
consumers_restore_definition(const char *name, const SavedDefinition *saved)
{
	Oid relid = stream_lookup(name, STREAM_TRIM, false);
	Definition def;
	bool exists = definition_find(relid, saved->name, &def);
	Stream stream;

	if (!exists)
		resolve_definition(relid, saved, false, &def);
	else if (!add_late_handler(&def, saved))
		return;

	/* pg_upgrade has yet to bring the stream's file and the consumer's rows. */
	if (IsBinaryUpgrade)
	{
		manage_store_definition(NULL, &def, true);
		return;
	}
	stream_open_locked(&stream, relid);
	if (manage_store_definition(&stream, &def, true) && !exists)
	{
		Tables tables = {0};

		rows_delete(&tables, &def);
		tables_close(&tables);
	}
	stream_close(&stream);
}

/* Raise the error for a saved value that no consumer could have. */
static void
report_malformed(const Consumer *consumer, const char *what)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("saved consumer \"%s\" of stream \"%s\" is malformed",
					consumer->def.name, consumer->stream->name),
			 errdetail("Its %s is out of range.", what)));
}

/* Read an argument that is a row of a table. */
static void
read_row(FunctionCallInfo fcinfo, int arg, const Table *table, AnyRow *row)
{
	HeapTupleHeader header = PG_GETARG_HEAPTUPLEHEADER(arg);
	HeapTupleData tuple = {.t_len = HeapTupleHeaderGetDatumLength(header),
						   .t_data = header};
	TupleDesc desc = lookup_rowtype_tupdesc(HeapTupleHeaderGetTypeId(header),
											HeapTupleHeaderGetTypMod(header));

	row_from_tuple(table, desc, &tuple, row);
	ReleaseTupleDesc(desc);
}

/* Make a row the consumer's, if each of its values is in range. */
static void
accept_row(const Consumer *consumer, const Table *table, AnyRow *row)
{
	const char *column = row_clamp(table, row);

	if (column != NULL)
		report_malformed(consumer, column);
	row->head = rows_head(consumer);
}

/* Exclude everyone else from a consumer that they can see. */
static void
lock_consumer(const Definition *def)
{
	definition_lock(def, LOCK_USE, ExclusiveLock, true);
	definition_lock(def, LOCK_DEFINITION, ExclusiveLock, true);
}

/* Store a definition in place of any of its name. */
static void
replace_definition(Stream *stream, Definition *def)
{
	Definition old;

	do
	{
		while (definition_find(stream->relid, def->name, &old) &&
			   old.id != def->id)
		{
			lock_consumer(&old);
			def->id = old.id;
		}
	} while (!manage_store_definition(stream, def, true));
}

/* Create or replace a consumer, with its own row if the dump has one. */
Datum
sr_restore_definition(PG_FUNCTION_ARGS)
{
	SavedDefinition saved = {
		arg_text(fcinfo, 1, "consumer"), arg_text(fcinfo, 2, "settings"),
		arg_text_or_null(fcinfo, 3), arg_text_or_null(fcinfo, 4),
		arg_text_or_null(fcinfo, 5)};
	Stream stream;
	Consumer consumer = {&stream};
	Layouts layouts;
	AnyRow row;

	open_stream(fcinfo, &stream, STREAM_TRIM);
	resolve_definition(stream.relid, &saved, true, &consumer.def);
	replace_definition(&stream, &consumer.def);
	rows_delete(&consumer.tables, &consumer.def);
	if (!PG_ARGISNULL(6))
	{
		read_row(fcinfo, 6, &consumer_table, &row);
		accept_row(&consumer, &consumer_table, &row);
		if (!layouts_read(row.consumer.earlier_layouts, &layouts))
			report_malformed(&consumer, "earlier_layouts");
		consumer.row = row.consumer;
		consumer_begin_run(&consumer, row.consumer.acked_seq);
	}
	consumer_close(&consumer);
	stream_close(&stream);
	PG_RETURN_VOID();
}

/* The length of a bytea, which may be 0 for none. */
static int64
value_bytes(Datum value)
{
	return value ? VARSIZE_ANY_EXHDR(DatumGetByteaPP(value)) : 0;
}

/* The sum of a partition's hold follows from the held events. */
static void
restore_partition(Consumer *consumer, PartitionRow *saved)
{
	PartitionRow row;

	if (saved->part >= Max(1, consumer->row.partitions))
		report_malformed(consumer, "part");
	partition_fetch(consumer, saved->part, &row);
	if (saved->lease.events > PG_INT32_MAX)
		report_malformed(consumer, "lease_events");

	/* A set takes at most 16 bytes for each of its numbers. */
	if (consumer->row.partitions > 0 && saved->lease.id == 0)
		saved->lease.seqs = (Datum) 0;
	if (value_bytes(saved->lease.seqs) >
		16 * Min(seq_set_count(saved->lease.seqs, 1, saved->lease.through),
				 MAX_HELD_EVENT_BYTES / 16))
		report_malformed(consumer, "lease_seqs");
	saved->retry.error = lease_clip_error(saved->retry.error);
	saved->failed_error = lease_clip_error(saved->failed_error);
	saved->head = row.head;
	saved->held = row.held;
	saved->lease.pid = 0;
	partition_store(consumer, saved);
}

/* Add a gap to the consumer's bounded list. */
static void
restore_gap(Consumer *consumer, const GapRow *saved)
{
	LossList list = {1, {saved->loss}};

	if (!loss_list_valid(&list))
		report_malformed(consumer, "gap");
	gaps_add(consumer, &list);
}

/* Put an event back in its line, if the stream could have had it. */
static void
restore_held(Consumer *consumer, HeldRow *saved)
{
	Oid type = consumer->stream->settings.payload_type;
	StoredEvent stored;
	Event *event = &stored.event;
	PartitionRow row;

	hold_event(saved, &stored);
	if (consumer->row.partitions == 0 || saved->seq == 0 ||
		(type == BYTEAOID ? saved->text : saved->binary) != (Datum) 0 ||
		(event->erased && event->headers != NULL) ||
		hold_event_bytes(event) > MAX_STREAM_BYTES)
		report_malformed(consumer, "held event");
	if (!event->erased)
		payload_from_value(consumer->stream,
						   (Value){saved->text ? saved->text : saved->binary,
								   type == BYTEAOID ? BYTEAOID : TEXTOID},
						   event);
	if (event->headers != NULL)
		headers_from_dump(consumer->stream->name, saved->headers, event);
	pending_check_limits(consumer->stream, event);

	partition_fetch(
		consumer,
		partition_of_event(event, saved->seq, consumer->row.partitions), &row);
	if (hold_find(consumer, row.part, saved->seq) != NULL)
		report_malformed(consumer, "held event");
	saved->retry.error = lease_clip_error(saved->retry.error);
	saved->place = HELD_NEXT;
	hold_add(consumer, &row, &stored, *saved);
	partition_store(consumer, &row);
}

/* Add to the record of letters.  Only the row for older ones has no digest. */
static void
restore_letter(Consumer *consumer, LetterRow *saved)
{
	if (value_bytes(saved->digest) !=
		(saved->seq ? PG_SHA256_DIGEST_LENGTH : 0))
		report_malformed(consumer, "digest");
	row_write(&consumer->tables, &letter_table, saved);
}

/* Give a consumer that has been restored one more of its rows. */
Datum
sr_restore_row(PG_FUNCTION_ARGS)
{
	const Table *table = table_of_argument(fcinfo, 1);
	Consumer consumer;
	Definition def;
	Stream stream;
	AnyRow row;

	open_stream(fcinfo, &stream, STREAM_TRIM);
	read_row(fcinfo, 1, table, &row);
	consumer_find(&stream, row.head.consumer ? row.head.consumer : "",
				  USE_WATCH, false, &def);
	consumer_attach(&consumer, &stream, &def);
	if (!consumer.row.head.mine)
	{
		consumer_close(&consumer);
		consumer_find(&stream, def.name, USE_MANAGE, false, &def);
		consumer_attach(&consumer, &stream, &def);
	}

	accept_row(&consumer, table, &row);
	if (consumer.row.run == 0 || table == &consumer_table)
		report_malformed(&consumer, "position");
	else if (table == &partition_table)
		restore_partition(&consumer, &row.partition);
	else if (table == &gap_table)
		restore_gap(&consumer, &row.gap);
	else if (table == &letter_table)
		restore_letter(&consumer, &row.letter);
	else
		restore_held(&consumer, &row.held);
	consumer_close(&consumer);
	stream_close(&stream);
	PG_RETURN_VOID();
}
