/*
 * catalog.c
 *	  The table of consumers.
 *
 * Positions are ordinary rows, so an ack commits, replicates and recovers
 * with the consumer's own writes.  Writers hold the consumer's or the
 * partition's lock, so they never meet each other here.
 *
 * An old snapshot keeps every dead version of a row, and the index leads
 * through all of them.  So a backend remembers where it last saw a row, and
 * follows the updates from there.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "common/hashfn.h"
#include "storage/bufmgr.h"
#include "consumer/catalog.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "util/compat.h"

#define TABLE_NAME "_consumer"
#define INDEX_NAME "_consumer_index"

#define REMEMBERED_ROWS 4096
#define MAX_HOPS 10000
#define MAX_TRIES 100

/* Only guesses: the row found is checked against the one wanted. */
static ItemPointerData remembered[REMEMBERED_ROWS];

uint32
catalog_id(const char *name)
{
	return hash_bytes((const unsigned char *) name, (int) strlen(name)) | 1;
}

static Oid
extension_relation(const char *name)
{
	return get_relname_relid(name, get_namespace_oid(EXTENSION_SCHEMA, true));
}

/* DROP EXTENSION may take the table before it takes the streams. */
bool
catalog_exists(void)
{
	return OidIsValid(extension_relation(INDEX_NAME));
}

void
catalog_open(Catalog *catalog, Oid stream, bool write)
{
	*catalog = (Catalog){.lockmode = write ? RowExclusiveLock : AccessShareLock,
						 .stream = stream};
	catalog->table =
		table_open(extension_relation(TABLE_NAME), catalog->lockmode);
	if (RelationGetDescr(catalog->table)->natts != ROW_COLUMNS)
		elog(ERROR, "table \"%s\" does not match the stream_ring library",
			 TABLE_NAME);
}

void
catalog_close(Catalog *catalog)
{
	if (catalog->index != NULL)
		index_close(catalog->index, AccessShareLock);
	table_close(catalog->table, catalog->lockmode == AccessShareLock
									? AccessShareLock
									: NoLock);
}

static ItemPointer
remembered_tid(Oid stream, const char *name, int part)
{
	return &remembered[(hash_combine(murmurhash32(stream), catalog_id(name)) +
						part) %
					   REMEMBERED_ROWS];
}

/* Take a row that was found.  Returns whether it is newer than the snapshot. */
static bool
take_row(Catalog *catalog, HeapTuple tuple, Row *row)
{
	TransactionId xmin = HeapTupleHeaderGetXmin(tuple->t_data);

	row_from_tuple(RelationGetDescr(catalog->table), tuple, row);
	*remembered_tid(row->f.stream, row->name, row->f.part) = row->tid;
	return IsolationUsesXactSnapshot() &&
		   !TransactionIdIsCurrentTransactionId(xmin) &&
		   XidInMVCCSnapshot(xmin, GetTransactionSnapshot());
}

static bool
is_row(const Row *row, Oid stream, const char *name, int part)
{
	return row->f.stream == stream && row->f.part == part &&
		   strcmp(row->name, name) == 0;
}

/* Leaves t_self invalid at the last one.  The buffer is pinned. */
static void
step_to_next_version(HeapTuple tuple, Buffer buffer)
{
	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	if (ItemPointerEquals(&tuple->t_self, &tuple->t_data->t_ctid))
		ItemPointerSetInvalid(&tuple->t_self);
	else
		tuple->t_self = tuple->t_data->t_ctid;
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
}

/* Follow a row's updates from where it was last seen. */
static bool
fetch_remembered(Catalog *catalog, const char *name, int part,
				 Snapshot snapshot, Row *row, bool *newer)
{
	HeapTupleData tuple = {.t_self =
							   *remembered_tid(catalog->stream, name, part)};
	bool found = false;

	for (int hops = 0;
		 !found && hops < MAX_HOPS && ItemPointerIsValid(&tuple.t_self); hops++)
	{
		BlockNumber block = ItemPointerGetBlockNumber(&tuple.t_self);
		Buffer buffer;

		if (block >= catalog->blocks &&
			block >=
				(catalog->blocks = RelationGetNumberOfBlocks(catalog->table)))
			return false;
		found = heap_fetch(catalog->table, snapshot, &tuple, &buffer, true);
		if (!BufferIsValid(buffer))
			return false;
		if (found)
		{
			*newer = take_row(catalog, &tuple, row);
			/* As an index scan would, or the page fills with dead versions. */
			heap_page_prune_opt(catalog->table, buffer);
		}
		else
			step_to_next_version(&tuple, buffer);
		ReleaseBuffer(buffer);
	}
	return found && is_row(row, catalog->stream, name, part);
}

/* Scan the stream's rows in order; name and part narrow it, if given. */
static IndexScanDesc
begin_scan(Catalog *catalog, const char *name, const int *part,
		   Snapshot snapshot)
{
	ScanKeyData keys[3];
	int count = 0;
	IndexScanDesc scan;

	ScanKeyInit(&keys[count++], 1, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(catalog->stream));
	if (name != NULL)
		ScanKeyInit(&keys[count++], 2, BTEqualStrategyNumber, F_TEXTEQ,
					CStringGetTextDatum(name));
	if (part != NULL)
		ScanKeyInit(&keys[count++], 3, BTEqualStrategyNumber, F_INT4EQ,
					Int32GetDatum(*part));
	if (catalog->index == NULL)
		catalog->index =
			index_open(extension_relation(INDEX_NAME), AccessShareLock);
	scan =
		compat_index_beginscan(catalog->table, catalog->index, snapshot, count);
	index_rescan(scan, keys, count, NULL, 0);
	return scan;
}

static bool
fetch_row(Catalog *catalog, const char *name, int part, Snapshot snapshot,
		  Row *row, bool *newer)
{
	IndexScanDesc scan;
	TupleTableSlot *slot;
	bool found;

	if (fetch_remembered(catalog, name, part, snapshot, row, newer))
		return true;

	/* Backward, because later versions tend to lie later in the table. */
	slot = table_slot_create(catalog->table, NULL);
	scan = begin_scan(catalog, name, &part, snapshot);
	found = index_getnext_slot(scan, BackwardScanDirection, slot);
	if (found)
		*newer =
			take_row(catalog, ExecFetchSlotHeapTuple(slot, false, NULL), row);
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	return found;
}

static void
blank_gaps_row(Catalog *catalog, const char *name, Row *row)
{
	*row = (Row){.f = {.stream = catalog->stream, .part = PART_GAPS},
				 .name = name,
				 .gaps = palloc0(sizeof(LossList))};
}

/*
 * The current version of a row whose lock the caller holds.  A missing gaps
 * row comes back blank.
 */
bool
catalog_fetch(Catalog *catalog, const char *name, int part, Row *row)
{
	bool newer = false;
	bool found = fetch_row(catalog, name, part, SnapshotSelf, row, &newer);

	if (found && newer)
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg(
				 "could not serialize access due to concurrent use of consumer \"%s\"",
				 name),
			 errhint("Retry the transaction.")));
	if (part == PART_GAPS && (!found || row->gaps == NULL))
		blank_gaps_row(catalog, name, row);
	return found;
}

static void
report_missing_rows(const char *name)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("consumer \"%s\" lacks some of its partitions", name),
			 errhint("Drop the consumer and create it again.")));
}

/*
 * Without a snapshot, an index scan can miss a row that is being updated, so
 * a row that must exist is looked for again.
 */
static void
load_others(Catalog *catalog, Consumer *consumer, Snapshot snapshot)
{
	const char *name = consumer->head.name;
	bool newer;

	consumer->id = catalog_id(name);
	if (!fetch_row(catalog, name, PART_GAPS, snapshot, &consumer->gaps,
				   &newer) ||
		consumer->gaps.gaps == NULL)
		blank_gaps_row(catalog, name, &consumer->gaps);
	consumer->parts = palloc((consumer->head.f.partitions + 1) * sizeof(Row));
	for (int part = 0; part < consumer->head.f.partitions; part++)
		for (int tries = 0; !fetch_row(catalog, name, part, snapshot,
									   &consumer->parts[part], &newer);
			 tries++)
			if (tries == MAX_TRIES)
				report_missing_rows(name);
}

/* All rows of one consumer, as last committed.  Needs no lock. */
bool
catalog_load(Catalog *catalog, const char *name, Consumer *consumer)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	bool newer;
	bool found =
		fetch_row(catalog, name, PART_HEAD, snapshot, &consumer->head, &newer);

	if (found)
		load_others(catalog, consumer, snapshot);
	UnregisterSnapshot(snapshot);
	return found;
}

/*
 * The other rows of a consumer whose head the caller has fetched, each as it
 * is now.  This takes no predicate locks, which would have serializable
 * workers fail each other.
 */
void
catalog_load_rest(Catalog *catalog, Consumer *consumer)
{
	load_others(catalog, consumer, SnapshotSelf);
}

/* Replace a row by the version that another transaction is writing, if any. */
void
catalog_peek_ahead(Catalog *catalog, Row *row)
{
	HeapTupleData tuple = {.t_self = row->tid};
	SnapshotData dirty;

	InitDirtySnapshot(dirty);
	for (int hops = 0; hops < MAX_HOPS && ItemPointerIsValid(&tuple.t_self);
		 hops++)
	{
		Buffer buffer;
		Row version;
		bool live = heap_fetch(catalog->table, &dirty, &tuple, &buffer, true);

		if (!BufferIsValid(buffer))
			return;
		if (live)
		{
			row_from_tuple(RelationGetDescr(catalog->table), &tuple, &version);
			if (is_row(&version, row->f.stream, row->name, row->f.part))
				*row = version;
		}
		step_to_next_version(&tuple, buffer);
		ReleaseBuffer(buffer);
	}
}

/* A list of Row, in index order: of one consumer, or of all if name is NULL. */
List *
catalog_rows(Catalog *catalog, const char *name, Snapshot snapshot)
{
	TupleTableSlot *slot = table_slot_create(catalog->table, NULL);
	IndexScanDesc scan = begin_scan(catalog, name, NULL, snapshot);
	List *rows = NIL;

	while (index_getnext_slot(scan, ForwardScanDirection, slot))
	{
		Row *row = palloc(sizeof(Row));

		row_from_tuple(RelationGetDescr(catalog->table),
					   ExecFetchSlotHeapTuple(slot, false, NULL), row);
		rows = lappend(rows, row);
	}
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	return rows;
}

/* Rows as last committed, with this transaction's changes. */
static List *
latest_rows(Catalog *catalog, const char *name)
{
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	List *rows = catalog_rows(catalog, name, snapshot);

	UnregisterSnapshot(snapshot);
	return rows;
}

/* A list of the stream's Consumers, as last committed. */
List *
catalog_load_all(Catalog *catalog)
{
	List *rows = latest_rows(catalog, NULL);
	List *consumers = NIL;

	for (int i = 0; i < list_length(rows); i++)
	{
		const Row *head = list_nth(rows, i);
		const Row *before = i > 0 ? list_nth(rows, i - 1) : NULL;
		Consumer *consumer;

		if (head->f.part != PART_HEAD)
			continue;
		consumer = palloc(sizeof(Consumer));
		*consumer = (Consumer){.id = catalog_id(head->name), .head = *head};
		if (before != NULL && before->gaps != NULL &&
			strcmp(before->name, head->name) == 0)
			consumer->gaps = *before;
		else
			blank_gaps_row(catalog, head->name, &consumer->gaps);
		consumer->parts = palloc((head->f.partitions + 1) * sizeof(Row));
		for (int part = 0; part < head->f.partitions; part++)
		{
			if (++i == list_length(rows) ||
				((Row *) list_nth(rows, i))->f.part != part)
				report_missing_rows(head->name);
			consumer->parts[part] = *(Row *) list_nth(rows, i);
		}
		consumers = lappend(consumers, consumer);
	}
	return consumers;
}

/* The lowest position that another transaction is writing, if any is. */
int64
catalog_lowest_uncommitted(Catalog *catalog, const char **name)
{
	TupleTableSlot *slot = table_slot_create(catalog->table, NULL);
	SnapshotData dirty;
	IndexScanDesc scan;
	int64 lowest = PG_INT64_MAX;

	InitDirtySnapshot(dirty);
	scan = begin_scan(catalog, NULL, NULL, &dirty);
	while (index_getnext_slot(scan, ForwardScanDirection, slot))
	{
		Row row;

		if (!TransactionIdIsValid(dirty.xmin))
			continue;
		row_from_tuple(RelationGetDescr(catalog->table),
					   ExecFetchSlotHeapTuple(slot, false, NULL), &row);
		if (row.f.part != PART_GAPS && row.f.partitions == 0 &&
			row.f.acked_seq < lowest)
		{
			lowest = row.f.acked_seq;
			*name = row.name;
		}
	}
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	return lowest;
}

/* Insert or update a row, and let this transaction see it. */
void
catalog_store(Catalog *catalog, Row *row)
{
	HeapTuple tuple = row_to_tuple(RelationGetDescr(catalog->table), row);

	if (ItemPointerIsValid(&row->tid))
		CatalogTupleUpdate(catalog->table, &row->tid, tuple);
	else
		CatalogTupleInsert(catalog->table, tuple);
	*remembered_tid(row->f.stream, row->name, row->f.part) = row->tid =
		tuple->t_self;
	heap_freetuple(tuple);
	CommandCounterIncrement();
}

/* Delete one consumer, or all of the stream's if name is NULL. */
void
catalog_delete(Catalog *catalog, const char *name)
{
	ListCell *cell;

	foreach(cell, latest_rows(catalog, name))
		CatalogTupleDelete(catalog->table, &((Row *) lfirst(cell))->tid);
	CommandCounterIncrement();
}
