/*
 * table.c
 *	  The tables of consumers and timers, a column to a field.
 *
 * Positions are ordinary rows, so an ack commits, replicates and recovers with
 * the consumer's own writes.  Whoever writes a row holds one of the consumer's
 * locks, so writers never meet here.
 *
 * No row is read through an MVCC scan.  That would take predicate locks, and
 * serializable workers would fail each other.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/open.h"
#include "catalog/pg_am.h"
#include "common/hashfn.h"
#include "catalog/table.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/procarray.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#define MAX_ROW_BYTES 512
#define MAX_TIME (INT64CONST(1000) * 366 * USECS_PER_DAY)
#define MAX_RATE 1e12

#define REMEMBERED_ROWS 4096
#define MAX_HOPS 10000

#define Field(type, row, column) (*(type *) ((char *) (row) + (column)->offset))

/*
 * An old snapshot keeps every dead version of a row, and an index leads through
 * all of them.  So a backend remembers where it last saw a row, and follows the
 * updates from there.  These are guesses: what they lead to is checked.
 */
static ItemPointerData remembered[REMEMBERED_ROWS];

/* InvalidOid if the table does not exist. */
Oid
table_relid(const Table *table)
{
	return extension_relation(table->name);
}

/*
 * DROP EXTENSION may take the tables before it takes the streams.  Release
 * 1.0.0 had others, whose rows of a dropped stream the update leaves behind.
 */
bool
tables_exist(void)
{
	static const char *const indexes[] = {"_consumer_index", "_gap_index",
										  "_held_by_key"};

	for (int i = 0; i < lengthof(indexes); i++)
		if (!OidIsValid(extension_relation(indexes[i])))
			return false;
	return true;
}

/* Does the relation have the table's columns? */
static bool
has_columns(Relation rel, const Table *table)
{
	TupleDesc desc = RelationGetDescr(rel);

	if (desc->natts != table->column_count)
		return false;
	for (int i = 0; i < desc->natts; i++)
		if (namestrcmp(&TupleDescAttr(desc, i)->attname,
					   table->columns[i].name) != 0)
			return false;
	return true;
}

/* A table is opened at its first use. */
static Relation
relation_of(Tables *tables, const Table *table)
{
	static Oid checked[TABLE_COUNT];
	Relation *rel = &tables->relations[table->number];

	Assert(table->column_count <= MAX_COLUMNS &&
		   table->row_bytes <= MAX_ROW_BYTES);
	if (*rel != NULL)
		return *rel;
	*rel = table_open(table_relid(table), AccessShareLock);
	if (checked[table->number] != RelationGetRelid(*rel) &&
		!has_columns(*rel, table))
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table \"%s\" does not match the stream_ring library",
						table->name),
				 errhint("Run ALTER EXTENSION stream_ring UPDATE.")));
	checked[table->number] = RelationGetRelid(*rel);
	return *rel;
}

/* Only a table that was written stays locked. */
void
tables_close(Tables *tables)
{
	for (int i = 0; i < TABLE_COUNT; i++)
		if (tables->relations[i] != NULL)
			table_close(tables->relations[i], AccessShareLock);
	*tables = (Tables){0};
}

/* Can the column be null? */
static bool
is_pointer(const Column *column)
{
	return column->kind == COLUMN_STRING || column->kind == COLUMN_VALUE;
}

/* Give a field a copy of its column's value. */
static pg_attribute_always_inline void
set_field(void *row, const Column *column, Datum value)
{
	switch (column->kind)
	{
		case COLUMN_BOOL:
			Field(bool, row, column) = DatumGetBool(value);
			break;
		case COLUMN_OID:
		case COLUMN_INT:
			Field(int32, row, column) = DatumGetInt32(value);
			break;
		case COLUMN_RATE:
			Field(double, row, column) = DatumGetFloat8(value);
			break;
		case COLUMN_STRING:
			Field(char *, row, column) = TextDatumGetCString(value);
			break;
		case COLUMN_VALUE:
			Field(Datum, row, column) = datumCopy(value, false, -1);
			break;
		default:
			Field(int64, row, column) = DatumGetInt64(value);
	}
}

/* A field as its column's value; 0 for a pointer that is null. */
static Datum
get_field(const void *row, const Column *column)
{
	switch (column->kind)
	{
		case COLUMN_BOOL:
			return BoolGetDatum(Field(bool, row, column));
		case COLUMN_OID:
			return ObjectIdGetDatum(Field(Oid, row, column));
		case COLUMN_INT:
			return Int32GetDatum(Field(int32, row, column));
		case COLUMN_RATE:
			return Float8GetDatum(Field(double, row, column));
		case COLUMN_STRING:
			if (Field(char *, row, column) == NULL)
				return (Datum) 0;
			return CStringGetTextDatum(Field(char *, row, column));
		case COLUMN_VALUE:
			return Field(Datum, row, column);
		default:
			return Int64GetDatum(Field(int64, row, column));
	}
}

/* Fill in a row that is not stored.  A null column leaves its field zero. */
void
row_from_tuple(const Table *table, TupleDesc desc, HeapTuple tuple, void *row)
{
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];

	heap_deform_tuple(tuple, desc, values, nulls);
	memset(row, 0, table->row_bytes);
	for (int i = 0; i < desc->natts; i++)
		if (!nulls[i])
			set_field(row, &table->columns[i], values[i]);
}

/* A row as its columns' values. */
void
row_to_values(const Table *table, const void *row, Datum *values, bool *nulls)
{
	for (int i = 0; i < table->column_count; i++)
	{
		values[i] = get_field(row, &table->columns[i]);
		nulls[i] = is_pointer(&table->columns[i]) && values[i] == (Datum) 0;
	}
}

/* The field of a COLUMN_VALUE that has those bytes.  NULL gives 0. */
Datum
row_value(const char *bytes, uint32 length)
{
	if (bytes == NULL)
		return (Datum) 0;
	return PointerGetDatum(cstring_to_text_with_len(bytes, (int) length));
}

/* The opposite of row_value, for a field that may be toasted. */
const char *
row_value_bytes(Datum value, uint32 *length)
{
	struct varlena *whole;

	*length = 0;
	if (value == (Datum) 0)
		return NULL;
	whole = PG_DETOAST_DATUM(value);
	*length = VARSIZE(whole) - VARHDRSZ;
	return VARDATA(whole);
}

/*
 * Bring a field of that type within limits.  Evaluates to whether it was not.
 */
#define Clamp(type, row, column, min, max) \
	(!(Field(type, row, column) >= (min) && \
	   Field(type, row, column) <= (max)) && \
	 (Field(type, row, column) = Min(Max(Field(type, row, column), min), max), \
	  true))

/* Bring a field within what its kind allows.  Returns whether it was not. */
static bool
clamp_field(void *row, const Column *column)
{
	switch (column->kind)
	{
		case COLUMN_INT:
			return Clamp(int32, row, column, 0, PG_INT32_MAX);
		case COLUMN_COUNT:
			return Clamp(int64, row, column, 0, MAX_COUNT);
		case COLUMN_SIGNED:
			return Clamp(int64, row, column, -MAX_COUNT, MAX_COUNT);
		case COLUMN_SINCE:
			return !TIMESTAMP_IS_NOBEGIN(Field(int64, row, column)) &&
				   Clamp(int64, row, column, -MAX_TIME, MAX_TIME);
		case COLUMN_TIME:
			return Clamp(int64, row, column, -MAX_TIME, MAX_TIME);
		case COLUMN_RATE:
			return Clamp(double, row, column, 0, MAX_RATE);
		default:
			return false;
	}
}

/*
 * Bring each field within what its kind allows.  Returns the name of a column
 * that was not, or NULL.  A restore refuses a row that needs this.  A count can
 * grow past its limit afterwards, so a dump does it to every row.
 */
const char *
row_clamp(const Table *table, void *row)
{
	const char *changed = NULL;

	for (int i = 0; i < table->column_count; i++)
		if (clamp_field(row, &table->columns[i]))
			changed = table->columns[i].name;
	return changed;
}

/* Was the row written by a transaction that this one must never see? */
bool
row_is_after_snapshot(const RowHead *head)
{
	return IsolationUsesXactSnapshot() && ItemPointerIsValid(&head->tid) &&
		   !head->mine &&
		   XidInMVCCSnapshot(head->xmin, GetTransactionSnapshot());
}

/* Fill in a row from a stored tuple, whose visibility was just tested. */
static void
read_stored(const Table *table, Relation rel, HeapTuple tuple, void *row)
{
	RowHead *head = row;

	row_from_tuple(table, RelationGetDescr(rel), tuple, row);
	head->tid = tuple->t_self;
	head->xmin = HeapTupleHeaderGetXmin(tuple->t_data);
	head->mine = TransactionIdIsCurrentTransactionId(head->xmin);

	/* The test has marked the xmax of a writer that failed as invalid. */
	head->contended = (tuple->t_data->t_infomask & HEAP_XMAX_INVALID) == 0;
	head->xmax = HeapTupleHeaderGetRawXmax(tuple->t_data);
}

/* The operator for an index column. */
static RegProcedure
equality(const Column *column)
{
	static const RegProcedure functions[] = {
		[COLUMN_OID] = F_OIDEQ,	  [COLUMN_BOOL] = F_BOOLEQ,
		[COLUMN_INT] = F_INT4EQ,  [COLUMN_COUNT] = F_INT8EQ,
		[COLUMN_WORD] = F_INT8EQ, [COLUMN_STRING] = F_TEXTEQ};

	return functions[column->kind];
}

/* Start a scan in the order of the query's index. */
void
row_scan_begin(RowScan *scan, Tables *tables, RowQuery query)
{
	Relation rel = relation_of(tables, query.table);
	ScanKeyData keys[INDEX_MAX_KEYS];

	scan->query = query;
	if (query.snapshot == NULL)
		scan->query.snapshot = GetLatestSnapshot();
	if (IsMVCCSnapshot(scan->query.snapshot))
		scan->query.snapshot = RegisterSnapshot(scan->query.snapshot);
	scan->index = index_open(
		extension_relation(query.index ? query.index : query.table->index),
		AccessShareLock);
	for (int i = 0; i < query.columns; i++)
	{
		const Column *column =
			&query.table->columns[scan->index->rd_index->indkey.values[i] - 1];

		ScanKeyInit(&keys[i], (AttrNumber) (i + 1), BTEqualStrategyNumber,
					equality(column), get_field(query.pattern, column));
	}

	if (query.further != NULL)
		keys[query.columns++] = *query.further;

	InitNonVacuumableSnapshot(scan->unvacuumed, GlobalVisTestFor(rel));
	scan->slot = table_slot_create(rel, NULL);
	scan->scan = compat_index_beginscan(rel, scan->index, &scan->unvacuumed,
										query.columns);
	index_rescan(scan->scan, keys, query.columns, NULL, 0);
	scan->row_context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring row", ALLOCSET_SMALL_SIZES);
}

/* What the row points to lasts until the next call; see row_copy. */
bool
row_scan_next(RowScan *scan, void *row)
{
	Relation rel = scan->scan->heapRelation;
	ScanDirection direction =
		scan->query.backward ? BackwardScanDirection : ForwardScanDirection;

	MemoryContextReset(scan->row_context);
	while (index_getnext_slot(scan->scan, direction, scan->slot))
	{
		CHECK_FOR_INTERRUPTS();
		if (table_tuple_satisfies_snapshot(rel, scan->slot,
										   scan->query.snapshot))
		{
			MemoryContext old = MemoryContextSwitchTo(scan->row_context);

			read_stored(scan->query.table, rel,
						ExecFetchSlotHeapTuple(scan->slot, false, NULL), row);
			MemoryContextSwitchTo(old);
			return true;
		}
	}
	return false;
}

/* The state of the row that a scan with SnapshotAny has just returned. */
RowState
row_scan_state(RowScan *scan, const RowHead *head)
{
	BufferHeapTupleTableSlot *slot = (BufferHeapTupleTableSlot *) scan->slot;
	HeapTuple tuple = slot->base.tuple;
	TM_Result result;

	if (!head->mine && !HeapTupleHeaderXminCommitted(tuple->t_data) &&
		TransactionIdIsInProgress(head->xmin))
		return ROW_ADDING;
	LockBuffer(slot->buffer, BUFFER_LOCK_SHARE);
	result = HeapTupleSatisfiesUpdate(tuple, GetCurrentCommandId(false),
									  slot->buffer);
	LockBuffer(slot->buffer, BUFFER_LOCK_UNLOCK);
	if (result == TM_Ok || result == TM_BeingModified)
		return result == TM_Ok ? ROW_FREE : ROW_TAKEN;
	if (result == TM_Invisible && !head->mine &&
		!TransactionIdDidCommit(head->xmin))
		return ROW_VOID;
	return ROW_GONE;
}

/* End a scan, also before its last row. */
void
row_scan_end(RowScan *scan)
{
	index_endscan(scan->scan);
	ExecDropSingleTupleTableSlot(scan->slot);
	index_close(scan->index, AccessShareLock);
	if (IsMVCCSnapshot(scan->query.snapshot))
		UnregisterSnapshot(scan->query.snapshot);
	MemoryContextDelete(scan->row_context);
}

/* A copy of a row and of all that it points to. */
void *
row_copy(const Table *table, const void *row)
{
	void *copy = memcpy(palloc(table->row_bytes), row, table->row_bytes);

	for (int i = 0; i < table->column_count; i++)
	{
		const Column *column = &table->columns[i];

		if (is_pointer(column) && Field(void *, row, column) != NULL)
			set_field(copy, column, get_field(row, column));
	}
	return copy;
}

/* The first row of a query, or NULL. */
void *
row_first(Tables *tables, RowQuery query)
{
	int64 row[MAX_ROW_BYTES / sizeof(int64)];
	void *found = NULL;
	RowScan scan;

	row_scan_begin(&scan, tables, query);
	if (row_scan_next(&scan, row))
		found = row_copy(query.table, row);
	row_scan_end(&scan);
	return found;
}

/* The slot that a row with a three-column identity is for, or 0. */
static int32
slot_of(const Table *table, const void *row)
{
	return table->identity_columns > 2 ? Field(int32, row, &table->columns[2])
									   : 0;
}

/* Where the row was last seen, or some other row. */
static ItemPointer
remembered_tid(const Table *table, const void *row)
{
	const RowHead *head = row;
	uint32 hash = hash_bytes((const unsigned char *) head->consumer,
							 (int) strlen(head->consumer));

	hash = hash_combine(hash, murmurhash32(head->stream + table->number));
	return &remembered[(hash + slot_of(table, row)) % REMEMBERED_ROWS];
}

/* Replace a row by the tuple, if that is a version of it. */
static bool
take_version(const Table *table, Relation rel, HeapTuple tuple, void *row)
{
	int64 version[MAX_ROW_BYTES / sizeof(int64)];
	RowHead found;

	read_stored(table, rel, tuple, version);
	memcpy(&found, version, sizeof(found));
	if (found.stream != ((RowHead *) row)->stream ||
		slot_of(table, version) != slot_of(table, row) ||
		strcmp(found.consumer, ((RowHead *) row)->consumer) != 0)
		return false;
	memcpy(row, version, table->row_bytes);
	return true;
}

/*
 * Follow a row's updates from a tuple, and take the versions that the snapshot
 * sees.  The pointer that a failed update leaves behind may lead to another
 * row, or to a block that vacuum has cut off.
 */
static bool
follow(Tables *tables, const Table *table, ItemPointerData tid,
	   Snapshot snapshot, void *row)
{
	Relation rel = relation_of(tables, table);
	BlockNumber *blocks = &tables->blocks[table->number];
	bool found = false;

	for (int hops = 0; hops < MAX_HOPS && ItemPointerIsValid(&tid); hops++)
	{
		HeapTupleData tuple = {.t_self = tid};
		Buffer buffer;
		bool visible;

		if (ItemPointerGetBlockNumber(&tid) >= *blocks)
			*blocks = RelationGetNumberOfBlocks(rel);
		if (ItemPointerGetBlockNumber(&tid) >= *blocks)
			break;
		visible = heap_fetch(rel, snapshot, &tuple, &buffer, true);
		if (!BufferIsValid(buffer))
			break;
		found |= visible && take_version(table, rel, &tuple, row);

		LockBuffer(buffer, BUFFER_LOCK_SHARE);
		tid = tuple.t_data->t_ctid;
		LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
		if (ItemPointerEquals(&tid, &tuple.t_self))
			ItemPointerSetInvalid(&tid);

		/* As an index scan would, or the page fills with dead versions. */
		if (visible)
			compat_prune_page(rel, buffer);
		ReleaseBuffer(buffer);
	}
	return found;
}

/*
 * Fill in a consumer's row or a step, whose identity is set, as last
 * committed or as this transaction has left it.  Returns false, and leaves it
 * alone, if there is none.
 */
bool
row_fetch(Tables *tables, const Table *table, void *row)
{
	ItemPointer tid = remembered_tid(table, row);

	if (!follow(tables, table, *tid, SnapshotSelf, row))
	{
		/* Backward, because later versions tend to lie later in the table. */
		void *found =
			row_first(tables, (RowQuery){table, NULL, row,
										 table->identity_columns, true});

		if (found == NULL)
			return false;
		memcpy(row, found, table->row_bytes);
	}
	*tid = ((RowHead *) row)->tid;
	return true;
}

/*
 * As row_fetch, but with what open transactions have made of the row.  One that
 * is deleting it may also have inserted it again, which only the index tells.
 */
bool
row_fetch_dirty(Tables *tables, const Table *table, void *row)
{
	ItemPointer tid = remembered_tid(table, row);
	const RowHead *head = row;
	int64 version[MAX_ROW_BYTES / sizeof(int64)];
	SnapshotData dirty;
	RowScan scan;
	bool found;

	InitDirtySnapshot(dirty);
	found = follow(tables, table, *tid, &dirty, row);
	if (!found || head->contended)
	{
		row_scan_begin(&scan, tables,
					   (RowQuery){table, NULL, row, table->identity_columns,
								  true, &dirty});
		while ((!found || head->contended) && row_scan_next(&scan, version))
			found |= follow(tables, table, scan.slot->tts_tid, &dirty, row);
		row_scan_end(&scan);
	}
	if (found)
		*tid = head->tid;
	return found;
}

/* Is a row free of other transactions that are still open? */
bool
row_is_settled(const RowHead *head)
{
	return !head->contended &&
		   (head->mine || !TransactionIdIsInProgress(head->xmin));
}

/* Replace a fetched row by what another transaction is making of it. */
void
row_peek(Tables *tables, const Table *table, void *row)
{
	SnapshotData dirty;

	InitDirtySnapshot(dirty);
	if (((RowHead *) row)->contended)
		follow(tables, table, ((RowHead *) row)->tid, &dirty, row);
}

/* The relation, locked for writing until the transaction ends. */
static Relation
writable(Tables *tables, const Table *table)
{
	Relation rel = relation_of(tables, table);

	stream_keep_lock(RelationGetRelid(rel), RowExclusiveLock);
	return rel;
}

/* Could index_row fill the index?  Only a superuser can have added another. */
static bool
is_own_index(Relation index)
{
	return index->rd_rel->relam == BTREE_AM_OID &&
		   heap_attisnull(index->rd_indextuple, Anum_pg_index_indexprs, NULL) &&
		   heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL);
}

/* Add a stored row to the indexes. */
static void
index_row(const Table *table, Relation rel, const void *row,
		  const Datum *values, const bool *isnull)
{
	ItemPointerData tid = ((const RowHead *) row)->tid;
	ListCell *cell;

	foreach(cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);
		Datum keys[INDEX_MAX_KEYS];
		bool nulls[INDEX_MAX_KEYS];

		if (!is_own_index(index))
			elog(ERROR, "table \"%s\" has an index that is not stream_ring's",
				 table->name);
		for (int i = 0; i < index->rd_index->indnatts; i++)
		{
			keys[i] = values[index->rd_index->indkey.values[i] - 1];
			nulls[i] = isnull[index->rd_index->indkey.values[i] - 1];
		}
		if (index->rd_index->indisready)
			index_insert(index, keys, nulls, &tid, rel, UNIQUE_CHECK_NO, false,
						 NULL);
		index_close(index, RowExclusiveLock);
	}
}

/*
 * Insert or update a row, and let this transaction see it.  The server's own
 * shortcut for catalogs opens every index even for a heap-only update.
 */
void
row_write(Tables *tables, const Table *table, void *row)
{
	Relation rel = writable(tables, table);
	RowHead *head = row;
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring write", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
	HeapTuple tuple;

	row_to_values(table, row, values, nulls);
	tuple = heap_form_tuple(RelationGetDescr(rel), values, nulls);
	if (ItemPointerIsValid(&head->tid))
		compat_heap_update(rel, &head->tid, tuple);
	else
		simple_heap_insert(rel, tuple);
	head->tid = tuple->t_self;
	head->mine = true;
	if (!HeapTupleIsHeapOnly(tuple))
		index_row(table, rel, row, values, nulls);
	if (table->identity_columns > 0)
		*remembered_tid(table, row) = head->tid;
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	CommandCounterIncrement();
}

/* Delete a row, and let this transaction see that. */
void
row_delete(Tables *tables, const Table *table, ItemPointer tid)
{
	simple_heap_delete(writable(tables, table), tid);
	CommandCounterIncrement();
}

/* Delete a row, unless another has done so, or without wait may yet. */
bool
row_try_delete(Tables *tables, const Table *table, const RowHead *head,
			   bool wait)
{
	ItemPointerData tid = head->tid;
	TM_FailureData failure;

	return compat_try_delete(writable(tables, table), &tid, wait, &failure) ==
		   TM_Ok;
}

/* Keep others from deleting a row, if it is left, until the commit. */
bool
row_try_share(Tables *tables, const Table *table, const RowHead *head)
{
	HeapTupleData tuple = {.t_self = head->tid};
	TM_FailureData failure;
	Buffer buffer;
	TM_Result result = heap_lock_tuple(
		writable(tables, table), &tuple, GetCurrentCommandId(true),
		LockTupleKeyShare, LockWaitBlock, false, &buffer, &failure);

	ReleaseBuffer(buffer);
	return result == TM_Ok;
}

/*
 * Delete a consumer's rows, or with NULL a stream's, whatever they hold.  DROP
 * EXTENSION may have taken the table already.
 */
void
row_delete_all(Tables *tables, const Table *table, Oid stream,
			   const char *consumer)
{
	RowHead pattern = {.stream = stream, .consumer = consumer};
	int64 row[MAX_ROW_BYTES / sizeof(int64)];
	RowScan scan;

	if (!OidIsValid(extension_relation(table->index)))
		return;
	row_scan_begin(&scan, tables,
				   (RowQuery){table, NULL, &pattern, consumer ? 2 : 1});
	while (row_scan_next(&scan, row))
		row_delete(tables, table, &scan.slot->tts_tid);
	row_scan_end(&scan);
}
