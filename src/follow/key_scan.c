/*
 * key_scan.c
 *	  Reading a table in the order of its key, a little at a time.
 *
 * A position is a key, so it stays good from one snapshot to the next, through
 * updates and rewrites.  It also holds the last key that the table had at the
 * start, so that the reading ends however fast rows are added.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "access/tableam.h"
#include "common/hashfn.h"
#include "utils/datum.h"

#include "capture/definition.h"
#include "capture/key_index.h"
#include "follow/key_scan.h"
#include "util/compat.h"

/* A unique index on these columns, if none of them can be null. */
Oid
key_scan_index_on(Relation table, List *attnums)
{
	KeyGuard guard;
	ListCell *cell;

	foreach(cell, attnums)
	{
		if (!compat_column_has_no_nulls(
				TupleDescAttr(RelationGetDescr(table), lfirst_int(cell) - 1),
				NULL))
			return InvalidOid;
	}
	return key_index_find(table, attnums, &guard);
}

/* The index of the events' key, or else the primary key's, or InvalidOid. */
Oid
key_scan_choose_index(Relation table, List *key)
{
	Oid index = key_scan_index_on(table, key);

	return OidIsValid(index) || key == NIL
			   ? index
			   : key_scan_index_on(table, primary_key_columns(table));
}

/* The table's column behind a column of the index, counted from 0. */
static Form_pg_attribute
key_column(const KeyScan *scan, int column)
{
	return TupleDescAttr(RelationGetDescr(scan->table),
						 scan->index->rd_index->indkey.values[column] - 1);
}

static bool
is_descending(const KeyScan *scan, int column)
{
	return (scan->index->rd_indoption[column] & INDOPTION_DESC) != 0;
}

/* Changes if a migration makes a position mean something else. */
static uint32
signature_of(const KeyScan *scan)
{
	uint32 hash = 0;

	for (int i = 0; i < scan->columns; i++)
	{
		Oid parts[] = {key_column(scan, i)->attnum,
					   key_column(scan, i)->atttypid,
					   scan->index->rd_opfamily[i],
					   scan->index->rd_indcollation[i], is_descending(scan, i)};

		hash = hash_combine(hash,
							hash_bytes((unsigned char *) parts, sizeof(parts)));
	}
	return hash;
}

/* Copies the key of the row in the slot. */
static void
copy_key(const KeyScan *scan, Datum *key)
{
	for (int i = 0; i < scan->columns; i++)
	{
		Form_pg_attribute column = key_column(scan, i);
		bool isnull;
		Datum value = slot_getattr(scan->slot, column->attnum, &isnull);

		key[i] = column->attlen == -1
					 ? PointerGetDatum(PG_DETOAST_DATUM_COPY(value))
					 : datumCopy(value, column->attbyval, column->attlen);
	}
}

/*
 * Opens the scan for the keys that equal after in the first compared - 1
 * columns, and come later in the next.  With compared 0 it finds every row.
 */
static void
open_scan(KeyScan *scan, int compared)
{
	ScanKeyData keys[INDEX_MAX_KEYS];

	for (int i = 0; i < compared; i++)
	{
		StrategyNumber later = is_descending(scan, i) ? BTLessStrategyNumber
													  : BTGreaterStrategyNumber;

		key_index_compare(&keys[i], scan->index, i,
						  i < compared - 1 ? BTEqualStrategyNumber : later,
						  scan->after[i]);
	}
	scan->compared = compared;
	scan->scan = compat_index_beginscan(scan->table, scan->index,
										scan->snapshot, compared);
	index_rescan(scan->scan, keys, compared, NULL, 0);
}

static void
close_scan(KeyScan *scan)
{
	if (scan->scan != NULL)
		index_endscan(scan->scan);
	scan->scan = NULL;
}

/* False if the position is not one of this index's. */
static bool
read_position(KeyScan *scan, const bytea *position)
{
	uint32 signature = signature_of(scan);
	char *next = VARDATA(position) + sizeof(signature);
	bool isnull;

	if (memcmp(VARDATA(position), &signature, sizeof(signature)) != 0)
		return false;
	for (int i = 0; i < scan->columns; i++)
	{
		scan->after[i] = datumRestore(&next, &isnull);
		scan->through[i] = datumRestore(&next, &isnull);
	}
	return true;
}

static void
append_datum(StringInfo position, Datum value, Form_pg_attribute column)
{
	int bytes = (int) datumEstimateSpace(value, false, column->attbyval,
										 column->attlen);
	char *end;

	enlargeStringInfo(position, bytes);
	end = position->data + position->len;
	datumSerialize(value, false, column->attbyval, column->attlen, &end);
	position->len += bytes;
}

/* A position is the signature, and then each column of after and of through. */
static bytea *
write_position(const KeyScan *scan)
{
	uint32 signature = signature_of(scan);
	StringInfoData position;

	initStringInfo(&position);
	position.len = VARHDRSZ;
	appendBinaryStringInfo(&position, (char *) &signature, sizeof(signature));
	for (int i = 0; i < scan->columns; i++)
	{
		append_datum(&position, scan->after[i], key_column(scan, i));
		append_datum(&position, scan->through[i], key_column(scan, i));
	}
	SET_VARSIZE(position.data, position.len);
	return (bytea *) position.data;
}

/* Goes on from a position, or with NULL starts at the first row. */
void
key_scan_begin(KeyScan *scan, Relation table, Relation index, Snapshot snapshot,
			   const bytea *position)
{
	bool empty;

	*scan = (KeyScan){.slot = table_slot_create(table, NULL),
					  .table = table,
					  .index = index,
					  .snapshot = snapshot,
					  .columns = IndexRelationGetNumberOfKeyAttributes(index)};
	if (position != NULL && read_position(scan, position))
	{
		open_scan(scan, scan->columns);
		return;
	}

	open_scan(scan, 0);
	empty = !index_getnext_slot(scan->scan, BackwardScanDirection, scan->slot);
	if (!empty)
		copy_key(scan, scan->through);
	close_scan(scan);
	if (!empty)
		open_scan(scan, 0);
}

/* False at the end of the table. */
bool
key_scan_next(KeyScan *scan)
{
	while (scan->scan != NULL)
	{
		if (index_getnext_slot(scan->scan, ForwardScanDirection, scan->slot))
			return true;
		close_scan(scan);
		if (scan->compared > 1)
			open_scan(scan, scan->compared - 1);
	}
	return false;
}

/* Whether after precedes through in the index. */
static bool
is_before_the_end(const KeyScan *scan)
{
	for (int i = 0; i < scan->columns; i++)
	{
		int32 order = DatumGetInt32(FunctionCall2Coll(
			index_getprocinfo(scan->index, (AttrNumber) (i + 1), BTORDER_PROC),
			scan->index->rd_indcollation[i], scan->after[i], scan->through[i]));

		if (order != 0)
			return (order < 0) != is_descending(scan, i);
	}
	return false;
}

/* Returns the position after the last row found, or NULL if the table is done.
 */
bytea *
key_scan_end(KeyScan *scan)
{
	bytea *position = NULL;

	if (scan->scan != NULL)
	{
		copy_key(scan, scan->after);
		if (is_before_the_end(scan))
			position = write_position(scan);
	}
	ExecDropSingleTupleTableSlot(scan->slot);
	close_scan(scan);
	return position;
}
