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
#include "commands/extension.h"
#include "common/sha2.h"
#include "consumer/convert.h"
#include "consumer/hold.h"
#include "consumer/manage.h"
#include "consumer/selection.h"
#include "consumer/work.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "stream/ack_horizon.h"
#include "transfer/saved_consumers.h"
#include "util/compat.h"
#include "util/extension.h"
#include "util/runs.h"
#include "utils/acl.h"
#include "utils/array.h"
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
	StepRow step;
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

	for (int i = 0; i < CONSUMER_TABLES; i++)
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

		if (table == &held_table)
			row.held.trimmed =
				row.held.copied && hold_is_trimmed(&stream, &row.held);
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
	selection_check(def);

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
	bool locked = false;
	Definition old;

	do
	{
		while (definition_find(stream->relid, def->name, &old) &&
			   old.id != def->id)
		{
			lock_consumer(&old);
			def->id = old.id;
			locked = true;
		}
	} while (!manage_store_definition(stream, def, true));

	/*
	 * Nobody can use a consumer while the extension is being updated, and the
	 * server may have no room for the locks of them all.
	 */
	if (locked && creating_extension &&
		CurrentExtensionObject == extension_oid())
	{
		definition_unlock(def, LOCK_DEFINITION, ExclusiveLock);
		definition_unlock(def, LOCK_USE, ExclusiveLock);
	}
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
	AnyRow row;

	open_stream(fcinfo, &stream, STREAM_TRIM);
	resolve_definition(stream.relid, &saved, true, &consumer.def);
	replace_definition(&stream, &consumer.def);
	rows_delete(&consumer.tables, &consumer.def);
	if (!PG_ARGISNULL(6))
	{
		read_row(fcinfo, 6, &consumer_table, &row);
		accept_row(&consumer, &consumer_table, &row);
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

/* The elements of a bigint[] that has at most so many, or of 0 for none. */
static const int64 *
read_array(const Consumer *consumer, Datum value, int most, const char *what,
		   int *count)
{
	ArrayType *array;

	*count = 0;
	if (value == (Datum) 0)
		return NULL;
	array = DatumGetArrayTypeP(value);
	*count = ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array));
	if (ARR_NDIM(array) > 1 || ARR_HASNULL(array) || *count > most)
		report_malformed(consumer, what);
	return (const int64 *) ARR_DATA_PTR(array);
}

/* Check that each of a step's seqs is from 0 to last. */
static void
check_seqs(const Consumer *consumer, const int64 *seqs, int count, int64 last)
{
	for (int i = 0; i < count; i++)
		if (seqs[i] < 0 || seqs[i] > last)
			report_malformed(consumer, "seqs");
}

/* Could an event with that number have that place in the order? */
static bool
order_is_possible(EventOrder order, int64 seq)
{
	return order.line > 0 ||
		   (order.line < 0 && (seq == 0 || order.line == -seq));
}

/* Check a step's events.  The ledger takes only one mention of each. */
static void
check_events(const Consumer *consumer, const StepRow *step)
{
	int count;
	int lines_count;
	int tables_count;
	const int64 *seqs =
		read_array(consumer, step->seqs, MAX_STEP_EVENTS, "seqs", &count);
	const int64 *lines =
		read_array(consumer, step->lines, count, "lines", &lines_count);
	const int64 *tables =
		read_array(consumer, step->tables, count, "tables", &tables_count);

	if (lines_count != count || (tables != NULL && tables_count != count))
		report_malformed(consumer, "number of events");
	check_seqs(consumer, seqs, count, MAX_SEQ - 1);
	for (int i = 0; i < count; i++)
		if (!order_is_possible((EventOrder){lines[i], tables ? tables[i] : 0},
							   seqs[i]))
			report_malformed(consumer, "lines");
}

/* Check that a step's set has numbers of events, and nothing else. */
static void
check_passed(const Consumer *consumer, const StepRow *step)
{
	Runs set = {0};

	if (value_bytes(step->passed) > MAX_HELD_EVENT_BYTES)
		report_malformed(consumer, "passed");
	runs_add_stored(&set, step->passed);
	if ((set.count > 0 && set.runs[set.count - 1].last >= MAX_SEQ) ||
		value_bytes(step->passed) !=
			value_bytes(runs_store(set.runs, set.count)))
		report_malformed(consumer, "passed");
}

/* A plain consumer keeps only its last delivery, which has slot 0. */
static void
restore_delivery(Consumer *consumer, const StepRow *saved)
{
	StepRow step = step_blank(consumer, 0);

	if (saved->kind != STEP_DELIVERY && saved->kind != STEP_OLD)
		report_malformed(consumer, "step");
	check_passed(consumer, saved);
	if (saved->number == 0)
		return;
	row_fetch(&consumer->tables, &step_table, &step);
	step.kind = STEP_DELIVERY;
	step.number = saved->number;
	step.at = saved->at;
	step.passed = saved->passed;
	row_write(&consumer->tables, &step_table, &step);
}

/* Check what depends on the kind of a shared consumer's step. */
static void
check_step(const Consumer *consumer, const StepRow *step)
{
	const int64 *words;
	int count;

	if (step->kind == STEP_FREE || step->kind == STEP_DELIVERY ||
		step->kind > STEP_TAKEOVER)
		report_malformed(consumer, "step");
	if (step->lease == 0 && (step->kind == STEP_GRANT ||
							 step->kind == STEP_EXTEND || StepEndsLease(step)))
		report_malformed(consumer, "lease");
	if (step->kind != STEP_OLD)
	{
		check_events(consumer, step);
		return;
	}
	words = read_array(consumer, step->seqs,
					   2 + MAX_OLD_LAYOUTS * (MAX_OLD_PARTITIONS + 1), "seqs",
					   &count);
	check_seqs(consumer, words, count, MAX_COUNT);
	if (count == 0 || step->lines != (Datum) 0 || step->tables != (Datum) 0 ||
		!convert_is_valid(step))
		report_malformed(consumer, "partition");
}

/* Add a step of a shared consumer, after all that it has. */
static void
restore_step(Consumer *consumer, StepRow *saved)
{
	const StepRow *last = row_first(
		&consumer->tables, (RowQuery){&step_table, NULL, saved, 2, true});

	check_step(consumer, saved);
	check_passed(consumer, saved);
	if (saved->worker != NULL && strlen(saved->worker) >= NAMEDATALEN)
		report_malformed(consumer, "worker");
	saved->tally.error = rows_clip_error(saved->tally.error);
	saved->run = consumer->row.run;
	saved->slot = last ? last->slot + 1 : 0;
	saved->number = last ? last->number + 1 : 1;
	saved->pid = 0;
	row_write(&consumer->tables, &step_table, saved);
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

/* Check a held copy as a published event is, and work out what follows. */
static void
accept_copy(const Consumer *consumer, HeldRow *saved)
{
	Oid type = consumer->stream->settings.payload_type;
	StoredEvent stored;
	Event *event = &stored.event;

	hold_event(saved, &stored);
	if (!hold_is_event(saved) ||
		(type == BYTEAOID ? saved->text : saved->binary) != (Datum) 0 ||
		(event->erased && event->op == OP_PUBLISHED &&
		 event->headers != NULL) ||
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

	/* An event that has lost its key stays in the line that leases name. */
	if (!event->erased || event->key != NULL ||
		!order_is_possible(saved->order, saved->seq))
		saved->order = event_order(event, saved->seq);
	hold_copy(consumer, saved, event);
}

/* Check a held row that has nothing of its event but the key. */
static void
accept_reference(const Consumer *consumer, HeldRow *saved)
{
	Event event = {saved->key, saved->key ? strlen(saved->key) : 0,
				   .payload = ""};

	pending_check_limits(consumer->stream, &event);
	if (saved->key != NULL)
		saved->order.line = line_of_key(event.key, event.key_bytes);
	if (saved->headers != (Datum) 0 || saved->text != (Datum) 0 ||
		saved->binary != (Datum) 0 ||
		!order_is_possible(saved->order, saved->seq) ||
		(saved->seq == 0 &&
		 (saved->key == NULL || saved->retry.verdict != VERDICT_SNOOZED)))
		report_malformed(consumer, "held event");
	saved->bytes = 0;
}

/* Put a row back in its line. */
static void
restore_held(Consumer *consumer, HeldRow *saved)
{
	if (consumer->def.partitions == 0)
		report_malformed(consumer, "held event");
	if (saved->retry.verdict > VERDICT_EXPIRED)
		report_malformed(consumer, "verdict");
	if (saved->copied)
		accept_copy(consumer, saved);
	else
		accept_reference(consumer, saved);
	if (hold_find(consumer, saved->order.line, saved->seq) != NULL)
		report_malformed(consumer, "held event");
	saved->retry.attempts = Min(saved->retry.attempts, MAX_ATTEMPTS * 2);
	saved->error = rows_clip_error(saved->error);
	row_write(&consumer->tables, &held_table, saved);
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
	ack_horizon_moving(&stream, PG_INT64_MAX, true);
	if (table == &step_table && def.partitions == 0)
		restore_delivery(&consumer, &row.step);
	else if (table == &step_table)
		restore_step(&consumer, &row.step);
	else if (table == &gap_table)
		restore_gap(&consumer, &row.gap);
	else if (table == &letter_table)
		restore_letter(&consumer, &row.letter);
	else
		restore_held(&consumer, &row.held);
	if (def.partitions > 0)
		board_forget(&consumer.def, consumer.row.run);
	consumer_close(&consumer);
	stream_close(&stream);
	PG_RETURN_VOID();
}
