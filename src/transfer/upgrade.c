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
#include "consumer/lowest.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "read/partition.h"
#include "read/reader.h"
#include "transfer/upgrade.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/syscache.h"

PG_FUNCTION_INFO_V1(sr_add_missing_columns);
PG_FUNCTION_INFO_V1(sr_run_outside_extension);

/* The columns of 1.0.0's table _consumer that give a position. */
#define Anum_old_stream 1
#define Anum_old_part 2
#define Anum_old_acked_seq 3
#define Anum_old_consumer 22

/* A consumer's rows are its gaps, its head, and then its partitions from 0. */
#define OLD_PART_HEAD (-1)

typedef struct OldConsumer
{
	char *name;
	int64 acked_seq; /* if it has no partitions */
	int partitions;
	int64 partition_acked_seq[MAX_PARTITIONS];
} OldConsumer;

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

/* Add a row to the list of consumers.  Rows come in the order of the index. */
static List *
add_old_row(List *consumers, HeapTuple tuple, TupleDesc desc)
{
	bool null;
	int part = DatumGetInt32(heap_getattr(tuple, Anum_old_part, desc, &null));
	int64 acked_seq =
		DatumGetInt64(heap_getattr(tuple, Anum_old_acked_seq, desc, &null));
	OldConsumer *consumer = consumers == NIL ? NULL : llast(consumers);

	if (part == OLD_PART_HEAD)
	{
		consumer = palloc0(sizeof(OldConsumer));
		consumer->name = TextDatumGetCString(
			heap_getattr(tuple, Anum_old_consumer, desc, &null));
		consumer->acked_seq = acked_seq;
		return lappend(consumers, consumer);
	}
	if (consumer != NULL && part == consumer->partitions &&
		part < MAX_PARTITIONS)
		consumer->partition_acked_seq[consumer->partitions++] = acked_seq;
	return consumers;
}

/* A stream's consumers.  They cannot move until the update. */
static List *
read_old_consumers(Oid relid)
{
	Relation table =
		table_open(extension_relation("_consumer"), AccessShareLock);
	Relation index =
		index_open(extension_relation("_consumer_index"), AccessShareLock);
	List *consumers = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_old_stream, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	scan = systable_beginscan_ordered(table, index, NULL, 1, &key);
	while ((tuple = systable_getnext_ordered(scan, ForwardScanDirection)))
		consumers = add_old_row(consumers, tuple, RelationGetDescr(table));
	systable_endscan_ordered(scan);
	index_close(index, AccessShareLock);
	table_close(table, AccessShareLock);
	return consumers;
}

/*
 * The position before a consumer's oldest unacknowledged event.  A partition
 * that has had no events lately is far behind, and must hold nothing back.
 */
static int64
old_position(StateCopy *copy, OldConsumer *consumer)
{
	int64 lowest = PG_INT64_MAX;
	int64 position;
	Reader reader;

	if (consumer->partitions == 0)
		return consumer->acked_seq;
	for (int part = 0; part < consumer->partitions; part++)
		lowest = Min(lowest, consumer->partition_acked_seq[part]);
	reader_begin(&reader, copy, NULL, lowest);
	reader_want(&reader, consumer->partitions, consumer->partition_acked_seq);
	position = reader_next_open(&reader, MAX_SEQ, false)
				   ? state_position(&copy->state, reader.current.seq - 1)
				   : reader_position(&reader);
	reader_end(&reader);
	return Max(position, lowest);
}

/*
 * Answers ack_horizon_find_lowest, from whichever table of consumers there is.
 * A stream under reject takes new events only in the room of acknowledged ones.
 */
LowestAck
upgrade_lowest_ack(StateCopy *copy, bool moved_here)
{
	LowestAck lowest = {.position = PG_INT64_MAX, .uncommitted = PG_INT64_MAX};
	ListCell *cell;

	if (strcmp(extension_installed_version(), "1.0.0") != 0)
		return lowest_ack(copy, moved_here);
	foreach(cell, read_old_consumers(copy->stream->relid))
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
