/*
 * upgrade.c
 *	  Serving a database of an earlier release until its extension is updated.
 *
 * Applications must be able to write all that time, so publishing works.  Any
 * other function may have other arguments than its C code now expects, or need
 * tables that are not there yet, and is refused before it is called.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/shape.h"
#include "commands/extension.h"
#include "consumer/consumer.h"
#include "consumer/convert.h"
#include "consumer/lowest.h"
#include "consumer/work.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_func.h"
#include "parser/parse_type.h"
#include "read/reader.h"
#include "storage/lmgr.h"
#include "transfer/upgrade.h"
#include "util/extension.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/catcache.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"
#include "value/args.h"
#include "value/label.h"
#include "value/payload.h"

PG_FUNCTION_INFO_V1(sr_add_missing_columns);
PG_FUNCTION_INFO_V1(sr_convert_consumer);
PG_FUNCTION_INFO_V1(sr_partition_of);
PG_FUNCTION_INFO_V1(sr_run_outside_extension);

/* In 1.0.0 a consumer's rows are its gaps, its head, and its partitions. */
#define OLD_PART_HEAD (-1)

typedef struct OldConsumer
{
	char *name;
	int64 floor; /* every event up to here is acknowledged */

	/* As convert_was_done takes them.  The first has no partitions if plain. */
	int64 layout[1 + MAX_OLD_PARTITIONS];
	ArrayType *earlier_layouts; /* or NULL */
} OldConsumer;

/* A scan of a stream's rows in one of an earlier release's tables. */
typedef struct OldScan
{
	Relation table;
	Relation index;
	SysScanDesc scan;
	HeapTuple tuple;
} OldScan;

/* The functions whose declarations suit this library in every release. */
static bool
works_before_update(const char *name)
{
	static const char *const names[] = {"publish", "publish_batch",
										"publish_bytea", "last_published_seq",
										"partition_of"};

	for (int i = 0; i < lengthof(names); i++)
		if (strcmp(name, names[i]) == 0)
			return true;
	return false;
}

static bool
is_ours(Oid function)
{
	Oid extension = getExtensionOfObject(ProcedureRelationId, function);

	return OidIsValid(extension) &&
		   extension == get_extension_oid(EXTENSION_NAME, true);
}

/*
 * Runs before any function of any query does.  Internal functions that are
 * written in SQL are let through: they suit the tables that were created with
 * them, and dropping a stream calls some.
 */
void
upgrade_check_function(Oid function)
{
	HeapTuple tuple;
	Form_pg_proc proc;
	bool needs_update;

	if (function < FirstUnpinnedObjectId || !extension_is_outdated())
		return;
	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", function);
	proc = (Form_pg_proc) GETSTRUCT(tuple);
	if (proc->pronamespace == get_namespace_oid(EXTENSION_SCHEMA, true))
		needs_update = !works_before_update(NameStr(proc->proname));
	else
		needs_update = proc->prolang == ClanguageId;
	ReleaseSysCache(tuple);
	if (needs_update && is_ours(function))
		extension_require_current();
}

/* Give one of our functions the arguments that it has gained at its end. */
static void
complete_arguments(ObjectWithArgs *function)
{
	CatCList *namesakes = SearchSysCacheList1(
		PROCNAMEARGSNSP, CStringGetDatum(strVal(llast(function->objname))));

	for (int i = 0; i < namesakes->n_members; i++)
	{
		Form_pg_proc proc =
			(Form_pg_proc) GETSTRUCT(&namesakes->members[i]->tuple);
		const Oid *types = proc->proargtypes.values;
		int given = list_length(function->objargs);
		int same = 0;

		while (same < Min(given, proc->pronargs) &&
			   LookupTypeNameOid(NULL, list_nth(function->objargs, same),
								 true) == types[same])
			same++;
		if (same < given || !is_ours(proc->oid))
			continue;
		function->objfuncargs = NIL;
		for (; same < proc->pronargs; same++)
			function->objargs = lappend(function->objargs,
										makeTypeNameFromOid(types[same], -1));
		break;
	}
	ReleaseSysCacheList(namesakes);
}

/*
 * A dump names a function with all its arguments, so an earlier release's GRANT
 * or REVOKE would fail on one that has gained some.
 */
PlannedStmt *
upgrade_complete_grant(PlannedStmt *planned)
{
	const GrantStmt *grant = (const GrantStmt *) planned->utilityStmt;
	ListCell *cell;

	if (!IsA(grant, GrantStmt) || grant->targtype != ACL_TARGET_OBJECT ||
		(grant->objtype != OBJECT_FUNCTION &&
		 grant->objtype != OBJECT_PROCEDURE))
		return planned;
	planned = copyObject(planned);
	foreach(cell, castNode(GrantStmt, planned->utilityStmt)->objects)
	{
		ObjectWithArgs *function = lfirst_node(ObjectWithArgs, cell);

		if (list_length(function->objname) == 2 && function->objargs != NIL &&
			strcmp(strVal(linitial(function->objname)), EXTENSION_SCHEMA) ==
				0 &&
			!OidIsValid(LookupFuncWithArgs(OBJECT_ROUTINE, function, true)))
			complete_arguments(function);
	}
	return planned;
}

/* Start on the rows of a stream, or of one consumer, in the index's order. */
static void
old_scan_begin(OldScan *scan, const char *table, Oid relid, const char *name)
{
	ScanKeyData keys[2];

	scan->table = table_open(extension_relation(table), AccessShareLock);
	scan->index = index_open(extension_relation(psprintf("%s_index", table)),
							 AccessShareLock);
	ScanKeyInit(&keys[0], 1, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	if (name != NULL)
		ScanKeyInit(&keys[1], 2, BTEqualStrategyNumber, F_TEXTEQ,
					CStringGetTextDatum(name));
	scan->scan = systable_beginscan_ordered(scan->table, scan->index, NULL,
											name ? 2 : 1, keys);
}

/* Move to the next row.  After the last, this ends the scan. */
static bool
old_scan_next(OldScan *scan)
{
	scan->tuple = systable_getnext_ordered(scan->scan, ForwardScanDirection);
	if (scan->tuple != NULL)
		return true;
	systable_endscan_ordered(scan->scan);
	index_close(scan->index, AccessShareLock);
	table_close(scan->table, AccessShareLock);
	return false;
}

/* A column of the current row; 0 if it is null. */
static Datum
old_value(const OldScan *scan, const char *column)
{
	TupleDesc desc = RelationGetDescr(scan->table);
	bool null;
	Datum value =
		heap_getattr(scan->tuple, SPI_fnumber(desc, column), desc, &null);

	return null ? (Datum) 0 : value;
}

/* Take the current row for the consumer's next partition, if it is that. */
static void
add_old_partition(OldConsumer *consumer, const OldScan *scan)
{
	int part = DatumGetInt32(old_value(scan, "part"));

	if (part == consumer->layout[0] && part < MAX_OLD_PARTITIONS)
		consumer->layout[++consumer->layout[0]] =
			DatumGetInt64(old_value(scan, "acked_seq"));
}

/* The position before a consumer's oldest unacknowledged event. */
static int64
old_position(StateCopy *copy, const OldConsumer *consumer)
{
	const ArrayType *earlier = consumer->earlier_layouts;
	int partitions = (int) consumer->layout[0];
	int64 lowest = partitions > 0 ? PG_INT64_MAX : 0;
	int64 position;
	Reader reader;
	bool found;

	for (int part = 1; part <= partitions; part++)
		lowest = Min(lowest, consumer->layout[part]);
	lowest = Max(lowest, consumer->floor);
	if (partitions == 0)
		return lowest;

	/* A partition that has had no events lately must hold nothing back. */
	reader_begin(&reader, copy, NULL, lowest);
	do
		found = reader_next(&reader);
	while (
		found &&
		(convert_was_done(consumer->layout, partitions + 1, &reader.current) ||
		 (earlier != NULL &&
		  convert_was_done((const int64 *) ARR_DATA_PTR(earlier),
						   ArrayGetNItems(ARR_NDIM(earlier), ARR_DIMS(earlier)),
						   &reader.current))));
	position = found ? state_position(&copy->state, reader.current.seq - 1)
					 : reader_position(&reader);
	reader_end(&reader);
	return Max(position, lowest);
}

/* Release 1.0.0 kept its consumers in one table, definitions and all. */
static LowestAck
lowest_ack_1_0(StateCopy *copy)
{
	LowestAck lowest = {.position = PG_INT64_MAX, .uncommitted = PG_INT64_MAX};
	List *consumers = NIL;
	OldScan scan;
	ListCell *cell;

	old_scan_begin(&scan, "_consumer", copy->stream->relid, NULL);
	while (old_scan_next(&scan))
	{
		if (DatumGetInt32(old_value(&scan, "part")) == OLD_PART_HEAD)
		{
			OldConsumer *consumer = palloc0(sizeof(OldConsumer));

			consumer->name = TextDatumGetCString(old_value(&scan, "consumer"));
			consumer->floor = DatumGetInt64(old_value(&scan, "acked_seq"));
			consumers = lappend(consumers, consumer);
		}
		else if (consumers != NIL)
			add_old_partition(llast(consumers), &scan);
	}
	foreach(cell, consumers)
	{
		OldConsumer *consumer = lfirst(cell);
		int64 position = old_position(copy, consumer);

		if (position < lowest.position)
			lowest.name = consumer->name;
		lowest.position = Min(lowest.position, position);
		lowest.any_committed = true;
	}
	return lowest;
}

/* A consumer's position in the tables of 1.1.0; 0 if it has no rows. */
static int64
position_1_1(StateCopy *copy, const Definition *def)
{
	OldConsumer consumer = {0};
	OldScan scan;

	old_scan_begin(&scan, "_consumer", def->stream, def->name);
	while (old_scan_next(&scan))
	{
		Datum layouts = old_value(&scan, "earlier_layouts");

		consumer.floor = DatumGetInt64(old_value(&scan, "acked_seq"));
		if (layouts != (Datum) 0)
			consumer.earlier_layouts = DatumGetArrayTypePCopy(layouts);
	}
	if (def->partitions == 0)
		return consumer.floor;

	old_scan_begin(&scan, "_partition", def->stream, def->name);
	while (old_scan_next(&scan))
	{
		add_old_partition(&consumer, &scan);
		consumer.floor =
			Max(consumer.floor, DatumGetInt64(old_value(&scan, "floor_seq")));
	}
	return old_position(copy, &consumer);
}

/*
 * Answers ack_horizon_find_lowest, from whichever tables of consumers there
 * are.  A stream under reject takes new events only in the room of acknowledged
 * ones.  No consumer can move until the update.
 */
LowestAck
upgrade_lowest_ack(StateCopy *copy, bool moved_here)
{
	LowestAck lowest;
	Oid table;

	if (!extension_is_outdated())
		return lowest_ack(copy, moved_here, NULL);

	/* The update replaces the tables, so wait for one that is running. */
	table = extension_relation("_consumer");
	LockRelationOid(table, AccessShareLock);
	if (!extension_is_outdated())
		lowest = lowest_ack(copy, moved_here, NULL);
	else if (strcmp(extension_installed_version(), "1.0.0") == 0)
		lowest = lowest_ack_1_0(copy);
	else
		lowest = lowest_ack(copy, moved_here, position_1_1);
	UnlockRelationOid(table, AccessShareLock);
	return lowest;
}

/* Until the update, a user's table may need this function for every write. */
Datum
sr_partition_of(PG_FUNCTION_ARGS)
{
	Label key = label_from_value(NULL, payload_argument(fcinfo, 0), "key");
	int64 partitions =
		arg_in_range(PG_GETARG_INT64(1), "partitions", 1, MAX_OLD_PARTITIONS);

	PG_RETURN_INT32(
		convert_partition_of(key.text, key.bytes, 0, (int) partitions));
}

/* Run a command as a role that it cannot leave, with a safe search path. */
static void
run_as(Oid role, const char *command)
{
	int settings = NewGUCNestLevel();
	Oid user;
	int security;

	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(role, security | SECURITY_LOCAL_USERID_CHANGE |
									 SECURITY_RESTRICTED_OPERATION);
	set_config_option("search_path", "pg_catalog, pg_temp", PGC_USERSET,
					  PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	SPI_connect();
	SPI_execute(command, false, 0);
	SPI_finish();
	AtEOXact_GUC(false, settings);
	SetUserIdAndSecContext(user, security);
}

/*
 * For the update script, which must redefine users' objects and repeat users'
 * grants.  The server would take both for part of the extension.
 */
Datum
sr_run_outside_extension(PG_FUNCTION_ARGS)
{
	if (!creating_extension || !superuser())
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("only the update script of stream_ring may call this")));
	creating_extension = false;
	PG_TRY();
	{
		run_as(PG_GETARG_OID(0), text_to_cstring(PG_GETARG_TEXT_PP(1)));
	}
	PG_FINALLY();
	{
		creating_extension = true;
	}
	PG_END_TRY();
	PG_RETURN_VOID();
}

/* Declared by the update script, for as long as it runs. */
Datum
sr_add_missing_columns(PG_FUNCTION_ARGS)
{
	if (superuser() && relid_is_stream(PG_GETARG_OID(0)))
		shape_add_missing_columns(PG_GETARG_OID(0));
	PG_RETURN_VOID();
}

/* For the update script, which has the consumers' tables to itself. */
Datum
sr_convert_consumer(PG_FUNCTION_ARGS)
{
	char *name = text_to_cstring(PG_GETARG_TEXT_PP(1));
	Consumer consumer;
	Definition def;
	Stream stream;

	if (!creating_extension || !superuser() ||
		!definition_find(PG_GETARG_OID(0), name, &def) || def.partitions == 0)
		PG_RETURN_VOID();
	stream_open(&stream, get_rel_name(def.stream), STREAM_READ);
	consumer_attach(&consumer, &stream, &def);
	definition_lock(&def, LOCK_START, ExclusiveLock, true);
	convert_consumer(&consumer);
	board_forget(&def, consumer.row.run);
	definition_unlock(&def, LOCK_START, ExclusiveLock);
	consumer_close(&consumer);
	stream_close(&stream);
	PG_RETURN_VOID();
}
