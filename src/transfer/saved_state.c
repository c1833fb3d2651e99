/*
 * saved_state.c
 *	  The two tables through which pg_dump carries numbering and consumers.
 *
 * pg_dump copies an extension's configuration tables out and in.  These
 * store nothing: a scan asks a function of 90_dump.sql for its rows, under the
 * dump's snapshot, and an insert hands each to stream_ring_internal.restore.  A
 * trigger could do the second, but pg_restore can disable triggers.
 */
#include "postgres.h"

#include "access/multixact.h"
#include "access/skey.h"
#include "access/tableam.h"
#include "catalog/namespace.h"
#include "catalog/open.h"
#include "catalog/pg_type.h"
#include "catalog/restoring.h"
#include "catalog/storage.h"
#include "commands/vacuum.h"
#include "executor/spi.h"
#include "executor/tstoreReceiver.h"
#include "miscadmin.h"
#include "replication/walsender.h"
#include "storage/procarray.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

PG_FUNCTION_INFO_V1(sr_saved_state_handler);

typedef struct SavedScan
{
	TableScanDescData base;
	MemoryContext context;
	ResourceOwner owner;
	Tuplestorestate *rows; /* NULL until the first is asked for */
	TupleTableSlot *row;
} SavedScan;

static void
report_unsupported_scan(Relation rel)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("table \"%s\" can only be read whole, and forward",
						   RelationGetRelationName(rel))));
}

static bool
is_in_schema(Relation rel, const char *schema)
{
	return RelationGetNamespace(rel) == get_namespace_oid(schema, true);
}

/*
 * Any table can name an access method, but this one fills and reads two text
 * columns by position.  VACUUM FULL makes a copy named "pg_temp_N", as the
 * table's owner.  Other roles could use such a name in the schema of streams.
 */
static void
require_saved_state(Relation rel)
{
	const char *name = RelationGetRelationName(rel);
	TupleDesc desc = RelationGetDescr(rel);
	bool is_copy = strncmp(name, "pg_temp_", strlen("pg_temp_")) == 0 &&
				   (is_in_schema(rel, EXTENSION_SCHEMA) || superuser());

	if (desc->natts != 2 || TupleDescAttr(desc, 0)->atttypid != TEXTOID ||
		TupleDescAttr(desc, 1)->atttypid != TEXTOID ||
		!(is_in_schema(rel, EXTENSION_SCHEMA) ||
		  is_in_schema(rel, STREAM_SCHEMA)) ||
		!(strcmp(name, "_saved_state") == 0 || is_copy))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "access method stream_ring_saved_state is only for the extension's own table"),
			 errhint(
				 "Use another, such as heap, and check default_table_access_method.")));
}

static TableScanDesc
begin_scan(Relation rel, Snapshot snapshot, int key_count, ScanKey keys,
		   ParallelTableScanDesc parallel, uint32 flags)
{
	SavedScan *scan = palloc0(sizeof(SavedScan));

	require_saved_state(rel);
	if (parallel != NULL || (flags & (SO_TYPE_SEQSCAN | SO_TYPE_ANALYZE)) == 0)
		report_unsupported_scan(rel);
	scan->base = (TableScanDescData){
		.rs_rd = rel, .rs_snapshot = snapshot, .rs_flags = flags};
	scan->context = CurrentMemoryContext;
	scan->owner = CurrentResourceOwner;
	return &scan->base;
}

/* Past work_mem the rows go to a temporary file. */
static void
load_rows(SavedScan *scan)
{
	MemoryContext old = MemoryContextSwitchTo(scan->context);
	ResourceOwner owner = CurrentResourceOwner;
	SPIExecuteOptions options = {.read_only = true,
								 .dest = CreateDestReceiver(DestTuplestore)};

	CurrentResourceOwner = scan->owner;
	scan->rows = tuplestore_begin_heap(true, false, work_mem);
	scan->row = MakeSingleTupleTableSlot(
		CreateTupleDescCopy(RelationGetDescr(scan->base.rs_rd)),
		&TTSOpsMinimalTuple);
	CurrentResourceOwner = owner;
	MemoryContextSwitchTo(old);

	/* Logical replication carries no stream, so it must carry no state. */
	if (am_walsender)
		return;
	extension_require_current();
	SetTuplestoreDestReceiverParams(options.dest, scan->rows, scan->context,
									false, NULL, NULL);
	SPI_connect();
	SPI_execute_extended(
		is_in_schema(scan->base.rs_rd, STREAM_SCHEMA)
			? "SELECT * FROM stream_ring_internal.save_contents()"
			: "SELECT * FROM stream_ring_internal.save()",
		&options);
	SPI_finish();
}

static bool
next_slot(TableScanDesc base, ScanDirection direction, TupleTableSlot *slot)
{
	SavedScan *scan = (SavedScan *) base;

	if (ScanDirectionIsBackward(direction))
		report_unsupported_scan(base->rs_rd);
	if (scan->rows == NULL)
		load_rows(scan);
	ExecClearTuple(slot);
	if (!tuplestore_gettupleslot(scan->rows, true, false, scan->row))
		return false;
	ExecCopySlot(slot, scan->row);
	return true;
}

static void
rescan(TableScanDesc base, ScanKey keys, bool set_params, bool allow_strategy,
	   bool allow_sync, bool allow_pagemode)
{
	if (((SavedScan *) base)->rows != NULL)
		tuplestore_rescan(((SavedScan *) base)->rows);
}

static void
end_scan(TableScanDesc base)
{
	if (((SavedScan *) base)->rows != NULL)
		tuplestore_end(((SavedScan *) base)->rows);
	pfree(base);
}

static void
insert_rows(Relation rel, TupleTableSlot **slots, int count, CommandId command,
			COMPAT_INSERT_OPTIONS options, struct BulkInsertStateData *bulk)
{
	Oid types[] = {TEXTOID, TEXTOID};

	require_saved_state(rel);
	extension_require_current();
	SPI_connect();
	for (int i = 0; i < count; i++)
	{
		char nulls[lengthof(types)];

		slot_getallattrs(slots[i]);
		for (int column = 0; column < lengthof(types); column++)
			nulls[column] = slots[i]->tts_isnull[column] ? 'n' : ' ';
		if (!slots[i]->tts_isnull[0])
			restoring_note_data(
				get_relname_relid(TextDatumGetCString(slots[i]->tts_values[0]),
								  get_namespace_oid(STREAM_SCHEMA, false)));
		SPI_execute_with_args("SELECT stream_ring_internal.restore($1, $2)",
							  lengthof(types), types, slots[i]->tts_values,
							  nulls, false, 0);
	}
	SPI_finish();
}

/*
 * The file stays empty, so there is nothing to freeze.  The table still keeps
 * its horizons like any other, because monitoring takes an unset one for the
 * oldest possible.
 */
static void
create_file(Relation rel, const RelFileLocator *file, char persistence,
			TransactionId *frozen_xid, MultiXactId *min_multi)
{
	require_saved_state(rel);
	*frozen_xid = RecentXmin;
	*min_multi = GetOldestMultiXactId();
	smgrclose(RelationCreateStorage(*file, persistence, true));
}

static void
move_file(Relation rel, const RelFileLocator *file)
{
	smgrclose(RelationCreateStorage(*file, rel->rd_rel->relpersistence, true));
	RelationDropStorage(rel);
}

static void
rewrite(Relation from, Relation to, Relation index, bool use_sort,
		COMPAT_REWRITE_HORIZON_ARGS, TransactionId *xid_cutoff,
		MultiXactId *multi_cutoff, double *rows, double *rows_removed,
		double *rows_recently_dead)
{
}

static void
advance_horizons(Relation rel, COMPAT_VACUUM_PARAMS *params,
				 BufferAccessStrategy strategy)
{
	compat_set_frozen_xid(rel, 0, 0, GetOldestNonRemovableTransactionId(rel));
}

static void
estimate_size(Relation rel, int32 *widths, BlockNumber *pages, double *rows,
			  double *all_visible)
{
	*pages = 0;
	*rows = 10;
	*all_visible = 0;
}

static bool
fetch_row(Relation rel, ItemPointer tid, Snapshot snapshot,
		  TupleTableSlot *slot)
{
	return false;
}

/* What it does not set, it does or refuses as a stream does. */
Datum
sr_saved_state_handler(PG_FUNCTION_ARGS)
{
	static TableAmRoutine routine;

	routine = *stream_table_am;
	routine.scan_begin = begin_scan;
	routine.scan_getnextslot = next_slot;
	routine.scan_rescan = rescan;
	routine.scan_end = end_scan;
	routine.tuple_fetch_row_version = fetch_row;

	routine.multi_insert = insert_rows;
	routine.compat_set_new_file = create_file;
	routine.relation_copy_data = move_file;
	routine.relation_copy_for_cluster = rewrite;
	routine.relation_vacuum = advance_horizons;
	routine.relation_estimate_size = estimate_size;
	PG_RETURN_POINTER(&routine);
}
