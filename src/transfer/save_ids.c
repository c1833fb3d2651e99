/*
 * save_ids.c
 *	  A stream's dedupe ids, as a dump's snapshot sees them.
 *
 * No snapshot holds ids back, and pg_dump may copy tables for hours before it
 * asks for them.  But it locks every table as it starts.  So a read-only
 * transaction that locks a stream takes its ids then, and keeps them until it
 * asks.  If publishers have overwritten some even so, it gets a warning.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/visit.h"
#include "miscadmin.h"
#include "stream/dedupe.h"
#include "transfer/save_ids.h"
#include "util/compat.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "value/args.h"

PG_FUNCTION_INFO_V1(sr_save_ids);

/* Once a transaction keeps this much, further streams wait until it asks. */
#define MAX_KEPT_BYTES ((Size) 256 * 1024 * 1024)

typedef struct SavedIds
{
	Oid relid;
	List *rows; /* each a bytea of DedupeIds, which have no order or padding */
	bool incomplete;
} SavedIds;

static MemoryContext kept_context; /* goes with the transaction */
static List *kept;

static SavedIds *
read_ids(Stream *stream, Snapshot snapshot)
{
	SavedIds *saved = palloc(sizeof(SavedIds));
	DedupeId ids[IDS_PER_ROW];
	IdExport export;
	int count;

	*saved = (SavedIds){stream->relid};
	dedupe_export_begin(stream, snapshot, &export);
	while ((count = dedupe_export(stream, &export, ids, IDS_PER_ROW)) > 0)
	{
		bytea *row = palloc(VARHDRSZ + count * sizeof(DedupeId));

		CHECK_FOR_INTERRUPTS();
		SET_VARSIZE(row, VARHDRSZ + count * sizeof(DedupeId));
		memcpy(VARDATA(row), ids, count * sizeof(DedupeId));
		saved->rows = lappend(saved->rows, row);
	}
	saved->incomplete = export.incomplete;
	return saved;
}

static SavedIds *
find_kept(Oid relid)
{
	ListCell *cell;

	foreach(cell, kept)
		if (((SavedIds *) lfirst(cell))->relid == relid)
			return lfirst(cell);
	return NULL;
}

static void
forget_kept(void *arg)
{
	kept_context = NULL;
	kept = NIL;
}

static void
keep_ids(Stream *stream, void *arg)
{
	static MemoryContextCallback at_end = {forget_kept};
	MemoryContext old;

	if (stream->settings.dedupe_ids == 0)
		return;
	if (kept_context == NULL)
	{
		kept_context = AllocSetContextCreate(
			TopTransactionContext, "stream_ring ids", ALLOCSET_DEFAULT_SIZES);
		MemoryContextRegisterResetCallback(kept_context, &at_end);
	}
	if (MemoryContextMemAllocated(kept_context, false) >= MAX_KEPT_BYTES)
		return;
	old = MemoryContextSwitchTo(kept_context);
	kept = lappend(kept, read_ids(stream, GetTransactionSnapshot()));
	MemoryContextSwitchTo(old);
}

/* The transaction has run LOCK TABLE on a stream. */
void
save_ids_early(Oid relid)
{
	if (XactReadOnly && IsolationUsesXactSnapshot() && FirstSnapshotSet &&
		registry_available() && find_kept(relid) == NULL)
		visit_stream(relid, false, keep_ids, NULL);
}

Datum
sr_save_ids(PG_FUNCTION_ARGS)
{
	char *name = get_rel_name(PG_GETARG_OID(0));
	SavedIds *saved;
	Stream stream;
	Output result;
	ListCell *cell;

	stream_open(&stream, name ? name : "", STREAM_READ);
	if ((saved = find_kept(stream.relid)) == NULL)
		saved = read_ids(&stream, GetActiveSnapshot());
	if (saved->incomplete)
		ereport(
			WARNING,
			(errcode(ERRCODE_STREAM_GAP),
			 errmsg("the dump may lack dedupe ids of stream \"%s\"", name),
			 errdetail(
				 "Ids published since its snapshot have overwritten older ones, whose repeats a restored stream would take."),
			 errhint(
				 "Dump again, without --jobs or --snapshot, or raise dedupe_ids.")));
	stream_close(&stream);

	result_begin_set(&result, fcinfo);
	foreach(cell, saved->rows)
	{
		result_add(&result, PointerGetDatum(lfirst(cell)), true);
		result_end_row(&result);
	}
	return (Datum) 0;
}
