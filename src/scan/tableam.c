/*
 * tableam.c
 *	  The table access method of streams.
 *
 * Being a relation gives a stream its owner, its rights, transactional DDL,
 * checksums, backups and pg_dump.  These callbacks only translate: INSERT and
 * COPY publish, a scan reads, and the rest keep the file or refuse.
 */
#include "postgres.h"

#include "access/multixact.h"
#include "access/tableam.h"
#include "catalog/storage.h"
#include "catalog/tidy.h"
#include "commands/vacuum.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "replication/logicalworker.h"
#include "replication/walsender.h"
#include "scan/scan.h"
#include "scan/tableam.h"
#include "storage/bufmgr.h"
#include "storage/procarray.h"
#include "storage/smgr.h"
#include "stream/file.h"
#include "stream/upkeep.h"
#include "util/compat.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "value/headers.h"
#include "value/payload.h"

PG_FUNCTION_INFO_V1(sr_stream_handler);

typedef struct TableScan
{
	TableScanDescData base;
	StreamScan scan;
} TableScan;

void
tableam_refuse(const char *stream, const char *what, const char *hint)
{
	ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("stream \"%s\" does not support %s", stream, what),
					errhint("%s", hint)));
}

static const TupleTableSlotOps *
slot_callbacks(Relation rel)
{
	return &TTSOpsVirtual;
}

static TableScanDesc
begin_scan(Relation rel, Snapshot snapshot, int key_count, ScanKey keys,
		   ParallelTableScanDesc parallel, uint32 flags)
{
	TableScan *table = palloc0(sizeof(TableScan));

	/* A subscriber would copy today's events, get no more, and look healthy. */
	if (am_walsender)
		tableam_refuse(RelationGetRelationName(rel), "logical replication",
					   REPLICATION_HINT);
	if (parallel != NULL || (flags & (SO_TYPE_SEQSCAN | SO_TYPE_ANALYZE)) == 0)
		tableam_refuse(RelationGetRelationName(rel), "this kind of scan",
					   "Use SELECT, COPY or stream_ring.read.");
	table->base = (TableScanDescData){
		.rs_rd = rel, .rs_snapshot = snapshot, .rs_flags = flags};
	if (flags & SO_TYPE_SEQSCAN)
	{
		scan_begin(&table->scan, rel,
				   IsMVCCSnapshot(snapshot) ? snapshot : NULL, SCAN_COPY,
				   false);
		scan_restart(&table->scan, WHOLE_STREAM);
	}
	return &table->base;
}

static void
end_scan(TableScanDesc base)
{
	scan_end(&((TableScan *) base)->scan);
	if (base->rs_flags & SO_TEMP_SNAPSHOT)
		UnregisterSnapshot(base->rs_snapshot);
	pfree(base);
}

static void
rescan(TableScanDesc base, ScanKey keys, bool set_params, bool allow_strategy,
	   bool allow_sync, bool allow_pagemode)
{
	scan_restart(&((TableScan *) base)->scan, WHOLE_STREAM);
}

static bool
next_slot(TableScanDesc base, ScanDirection direction, TupleTableSlot *slot)
{
	if (ScanDirectionIsBackward(direction))
		tableam_refuse(RelationGetRelationName(base->rs_rd),
					   "this kind of scan", "Use ORDER BY seq DESC.");
	return scan_next(&((TableScan *) base)->scan, slot);
}

static bool
fetch_row(Relation rel, ItemPointer tid, Snapshot snapshot,
		  TupleTableSlot *slot)
{
	return scan_fetch(rel, tid, slot);
}

/*
 * The value of a column that the relation gets when the extension is updated.
 */
static bool
later_column(TupleTableSlot *slot, AttrNumber column, Datum *value)
{
	if (column > slot->tts_tupleDescriptor->natts ||
		slot->tts_isnull[column - 1])
		return false;
	*value = slot->tts_values[column - 1];
	return true;
}

/* The key and the payload of a row. */
static void
read_event(Stream *stream, TupleTableSlot *slot, Event *event)
{
	const Datum *values = slot->tts_values;
	const bool *nulls = slot->tts_isnull;

	event->payload = "";
	if (!event->erased)
		payload_from_value(stream,
						   (Value){values[Anum_stream_payload - 1],
								   stream->settings.payload_type,
								   nulls[Anum_stream_payload - 1]},
						   event);
	if (!nulls[Anum_stream_key - 1])
		event->key = payload_value_bytes(
			(Value){values[Anum_stream_key - 1], TEXTOID}, &event->key_bytes);
}

/* A row that has a number comes from a dump. */
static void
restore_row(Stream *stream, TupleTableSlot *slot)
{
	const bool *nulls = slot->tts_isnull;
	StoredEvent stored = {0};
	Datum value;

	if (!stream_permits(stream->relid, STREAM_ALTER, GetUserId()))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg(
				 "must be owner of stream \"%s\" to give seq or published_at",
				 stream->name),
			 errhint(
				 "To publish new events, give only key, payload and headers.")));
	if (nulls[Anum_stream_seq - 1] || nulls[Anum_stream_published_at - 1])
		ereport(
			ERROR,
			(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
			 errmsg(
				 "an event restored to stream \"%s\" needs both seq and published_at",
				 stream->name),
			 errhint(
				 "To publish new events, give only key, payload and headers.")));
	stored.event.erased = nulls[Anum_stream_payload - 1];
	read_event(stream, slot, &stored.event);
	if (!later_column(slot, Anum_stream_headers, &value))
		value = (Datum) 0;
	headers_from_dump(stream->name, value, &stored.event);
	stored.seq = DatumGetInt64(slot->tts_values[Anum_stream_seq - 1]);
	stored.published_at =
		DatumGetTimestampTz(slot->tts_values[Anum_stream_published_at - 1]);
	if (later_column(slot, Anum_stream_txn, &value))
		stored.txn = DatumGetInt64(value);
	stored.last_in_txn = !later_column(slot, Anum_stream_last_in_txn, &value) ||
						 DatumGetBool(value);
	pending_restore(stream, &stored);
}

static void
insert_row(Stream *stream, TupleTableSlot *slot)
{
	Event event = {0};
	Datum value;

	slot_getallattrs(slot);
	if (!slot->tts_isnull[Anum_stream_seq - 1] ||
		!slot->tts_isnull[Anum_stream_published_at - 1] ||
		later_column(slot, Anum_stream_txn, &value) ||
		later_column(slot, Anum_stream_last_in_txn, &value))
	{
		restore_row(stream, slot);
		return;
	}
	read_event(stream, slot, &event);
	if (later_column(slot, Anum_stream_headers, &value))
		headers_from_jsonb(stream->name, value, &event);
	pending_publish(stream, &event, NULL, 1);
}

static void
insert_rows(Relation rel, TupleTableSlot **slots, int count, CommandId command,
			COMPAT_INSERT_OPTIONS options, struct BulkInsertStateData *bulk)
{
	/* The executor's context lasts the whole statement. */
	static MemoryContext row_context;
	MemoryContext old;
	Stream stream;

	if (IsLogicalWorker())
		tableam_refuse(RelationGetRelationName(rel), "logical replication",
					   REPLICATION_HINT);
	if (row_context == NULL)
		row_context =
			AllocSetContextCreate(TopMemoryContext, "stream_ring inserted row",
								  ALLOCSET_DEFAULT_SIZES);
	stream_attach(&stream, rel);
	old = MemoryContextSwitchTo(row_context);
	for (int i = 0; i < count; i++)
	{
		insert_row(&stream, slots[i]);
		MemoryContextReset(row_context);
	}
	MemoryContextSwitchTo(old);
}

/* Also serves the table of saved state, which has its own multi_insert. */
static void
insert_one_row(Relation rel, TupleTableSlot *slot, CommandId command,
			   COMPAT_INSERT_OPTIONS options, struct BulkInsertStateData *bulk)
{
	table_multi_insert(rel, &slot, 1, command, options, bulk);
}

/* The meta page is written when the stream is first opened. */
static void
create_file(Relation rel, const RelFileLocator *file, char persistence,
			TransactionId *frozen_xid, MultiXactId *min_multi)
{
	if (!RelFileLocatorEquals(*file, RelationFile(rel)))
		tableam_refuse(RelationGetRelationName(rel), "this form of TRUNCATE",
					   "Use stream_ring.trim_stream.");
	*frozen_xid = RecentXmin;
	*min_multi = GetOldestMultiXactId();
	smgrclose(RelationCreateStorage(*file, persistence, true));
}

static void
truncate_file(Relation rel)
{
	tableam_refuse(RelationGetRelationName(rel), "this form of TRUNCATE",
				   "Use stream_ring.trim_stream.");
}

static void
attach_alone(Stream *stream, Relation rel)
{
	if (!stream_attach_for_vacuum(stream, rel))
		stream_attach(stream, rel);
}

/* For SET TABLESPACE. */
static void
move_file(Relation rel, const RelFileLocator *file)
{
	Stream stream;
	SMgrRelation target;

	attach_alone(&stream, rel);
	upkeep_freeze(&stream, InvalidTransactionId);
	FlushRelationBuffers(rel);
	target = RelationCreateStorage(*file, rel->rd_rel->relpersistence, true);
	RelationCopyStorage(RelationGetSmgr(rel), target, MAIN_FORKNUM,
						rel->rd_rel->relpersistence);
	RelationDropStorage(rel);
	smgrclose(target);
}

static double
count_events(const StreamState *state)
{
	return (double) state_stored(state, &state->hot.tail, &state->hot.head);
}

/* For VACUUM FULL. */
static void
rewrite(Relation from, Relation to, Relation index, bool use_sort,
		COMPAT_REWRITE_HORIZON_ARGS, TransactionId *xid_cutoff,
		MultiXactId *multi_cutoff, double *rows, double *rows_removed,
		double *rows_recently_dead)
{
	Stream stream;
	StreamState state;

	attach_alone(&stream, from);
	file_rewrite(&stream, to);
	store_copy_state(&stream, &state);
	*rows = count_events(&state);
	*rows_removed = *rows_recently_dead = 0;
}

/*
 * There is nothing to reclaim but the room left by a shrink, but relfrozenxid
 * must move.
 */
static void
vacuum_stream(Relation rel, COMPAT_VACUUM_PARAMS *params,
			  BufferAccessStrategy strategy)
{
	/* Taken first: any batch written later has a later id. */
	TransactionId horizon = GetOldestNonRemovableTransactionId(rel);
	Stream stream;
	StreamState state;

	if (!stream_attach_for_vacuum(&stream, rel))
		return;
	horizon = upkeep_freeze(&stream, horizon);
	tidy_for_vacuum(&stream);
	store_copy_state(&stream, &state);
	compat_set_frozen_xid(rel, RelationGetNumberOfBlocks(rel),
						  count_events(&state), horizon);
}

/* The planner gets exact figures from estimate_size, so nothing is sampled. */
static bool
analyze_block(TableScanDesc base, COMPAT_ANALYZE_BLOCK_ARGS)
{
	return false;
}

static void
estimate_size(Relation rel, int32 *widths, BlockNumber *pages, double *rows,
			  double *all_visible)
{
	Stream stream;
	StreamState state;

	stream_attach(&stream, rel);
	store_copy_state(&stream, &state);
	*pages = (BlockNumber) PosPage(state.hot.head.pos - state.hot.tail.pos) + 1;
	/* A plan may be kept while the stream fills. */
	*rows = Max(count_events(&state), 100);
	*all_visible = 0;
}

static bool
needs_toast_table(Relation rel)
{
	return false;
}

static TM_Result
delete_row(Relation rel, ItemPointer tid, CommandId command, COMPAT_DELETE_ARGS)
{
	tableam_refuse(RelationGetRelationName(rel), "DELETE", CHANGE_HINT);
	pg_unreachable();
}

static TM_Result
update_row(Relation rel, ItemPointer tid, TupleTableSlot *slot,
		   CommandId command, COMPAT_UPDATE_ARGS)
{
	tableam_refuse(RelationGetRelationName(rel), "UPDATE", CHANGE_HINT);
	pg_unreachable();
}

static TM_Result
lock_row(Relation rel, ItemPointer tid, Snapshot snapshot, TupleTableSlot *slot,
		 CommandId command, LockTupleMode mode, LockWaitPolicy wait,
		 uint8 flags, TM_FailureData *failure)
{
	tableam_refuse(RelationGetRelationName(rel), "row locks", LOCK_HINT);
	pg_unreachable();
}

static double
build_index(Relation rel, Relation index, struct IndexInfo *info,
			bool allow_sync, bool any_visible, bool progress, BlockNumber start,
			BlockNumber blocks, IndexBuildCallback callback, void *state,
			TableScanDesc base)
{
	tableam_refuse(RelationGetRelationName(rel), "indexes", INDEX_HINT);
	pg_unreachable();
}

/*
 * For the callbacks that the server requires, but reaches only through an
 * index or a kind of scan that is refused above.  It ignores its arguments
 * and does not return, so one function serves every signature.
 */
static void
unsupported(void)
{
	elog(ERROR, "streams do not support this operation");
}

#define UNREACHABLE(callback) \
	.callback = (__typeof__(((TableAmRoutine *) NULL)->callback)) unsupported

static const TableAmRoutine stream_routine = {
	.type = T_TableAmRoutine,
	.slot_callbacks = slot_callbacks,
	.scan_begin = begin_scan,
	.scan_end = end_scan,
	.scan_rescan = rescan,
	.scan_getnextslot = next_slot,
	.parallelscan_estimate = table_block_parallelscan_estimate,
	.parallelscan_initialize = table_block_parallelscan_initialize,
	.parallelscan_reinitialize = table_block_parallelscan_reinitialize,
	.tuple_fetch_row_version = fetch_row,
	.tuple_insert = insert_one_row,
	.multi_insert = insert_rows,
	.tuple_delete = delete_row,
	.tuple_update = update_row,
	.tuple_lock = lock_row,
	.compat_set_new_file = create_file,
	.relation_nontransactional_truncate = truncate_file,
	.relation_copy_data = move_file,
	.relation_copy_for_cluster = rewrite,
	.relation_vacuum = vacuum_stream,
	.scan_analyze_next_block = analyze_block,
	.index_build_range_scan = build_index,
	.relation_size = table_block_relation_size,
	.relation_needs_toast_table = needs_toast_table,
	.relation_estimate_size = estimate_size,
	UNREACHABLE(index_fetch_begin),
	UNREACHABLE(index_fetch_reset),
	UNREACHABLE(index_fetch_end),
	UNREACHABLE(index_fetch_tuple),
	UNREACHABLE(index_delete_tuples),
	UNREACHABLE(index_validate_scan),
	UNREACHABLE(tuple_tid_valid),
	UNREACHABLE(tuple_get_latest_tid),
	UNREACHABLE(tuple_satisfies_snapshot),
	UNREACHABLE(tuple_insert_speculative),
	UNREACHABLE(tuple_complete_speculative),
	UNREACHABLE(scan_analyze_next_tuple),
	UNREACHABLE(scan_sample_next_block),
	UNREACHABLE(scan_sample_next_tuple)};

void
tableam_init(void)
{
	stream_table_am = &stream_routine;
}

Datum
sr_stream_handler(PG_FUNCTION_ARGS)
{
	PG_RETURN_POINTER(&stream_routine);
}
