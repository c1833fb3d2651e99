/*
 * key_index.c
 *	  The unique index behind the key of a table's events.
 *
 * Now and then a transaction's events do not say whether a row had their key
 * before the first of them.  The index knows.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/heapam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "capture/key_index.h"
#include "catalog/pg_am.h"
#include "catalog/pg_inherits.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

/* For a version of a heap table's row. */
Birth
birth_of(HeapTupleHeader tuple)
{
	if (!TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetXmin(tuple)))
		return BIRTH_EARLIER;
	return HeapTupleHeaderGetCmin(tuple) + 1;
}

/* What a pg_index row guarantees of exactly these columns, in any order. */
static KeyGuard
guard_of_index(HeapTuple tuple, List *attnums)
{
	Form_pg_index index = (Form_pg_index) GETSTRUCT(tuple);

	if (!index->indisunique || !index->indisvalid ||
		index->indnkeyatts != list_length(attnums) ||
		!heap_attisnull(tuple, Anum_pg_index_indpred, NULL) ||
		GetSysCacheOid1(RELOID, Anum_pg_class_relam,
						ObjectIdGetDatum(index->indexrelid)) != BTREE_AM_OID)
		return KEY_UNGUARDED;
	for (int i = 0; i < index->indnkeyatts; i++)
	{
		if (!list_member_int(attnums, index->indkey.values[i]))
			return KEY_UNGUARDED;
	}
	return index->indimmediate ? KEY_IMMEDIATE : KEY_DEFERRABLE;
}

/* The strictest unique index on these columns, or InvalidOid. */
Oid
key_index_find(Relation rel, List *attnums, KeyGuard *guard)
{
	Oid found = InvalidOid;
	ListCell *cell;

	*guard = KEY_UNGUARDED;
	foreach(cell, RelationGetIndexList(rel))
	{
		HeapTuple tuple =
			SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(lfirst_oid(cell)));
		KeyGuard offered = HeapTupleIsValid(tuple)
							   ? guard_of_index(tuple, attnums)
							   : KEY_UNGUARDED;

		if (offered != KEY_UNGUARDED && *guard != KEY_IMMEDIATE)
		{
			*guard = offered;
			found = lfirst_oid(cell);
		}
	}
	return found;
}

/* Sets a scan key that compares a column of the index, counted from 0. */
void
key_index_compare(ScanKey key, Relation index, int column,
				  StrategyNumber strategy, Datum value)
{
	Oid type = index->rd_opcintype[column];
	Oid operator= get_opfamily_member(index->rd_opfamily[column], type, type,
									  (int16) strategy);

	if (!OidIsValid(operator))
		elog(ERROR, "missing operator %d for type %u in opfamily %u", strategy,
			 type, index->rd_opfamily[column]);
	ScanKeyEntryInitialize(key, 0, (AttrNumber) (column + 1), strategy,
						   InvalidOid, index->rd_indcollation[column],
						   get_opcode(operator), value);
}

/*
 * Whether this transaction has deleted or updated a version, at that command or
 * later.
 */
static bool
is_taken_since(HeapTupleHeader tuple, CommandId since)
{
	return !(tuple->t_infomask & HEAP_XMAX_INVALID) &&
		   !HEAP_XMAX_IS_LOCKED_ONLY(tuple->t_infomask) &&
		   TransactionIdIsCurrentTransactionId(
			   HeapTupleHeaderGetUpdateXid(tuple)) &&
		   HeapTupleHeaderGetCmax(tuple) >= since;
}

/*
 * The birth of a version that has its key now, is about to have it by another
 * transaction, or had it when the command since began.
 */
static Birth
holder_birth(TupleTableSlot *slot, CommandId since)
{
	Buffer buffer = ((BufferHeapTupleTableSlot *) slot)->buffer;
	HeapTuple tuple = ExecFetchSlotHeapTuple(slot, false, NULL);
	SnapshotData dirty;
	Birth birth;
	bool holds;

	InitDirtySnapshot(dirty);
	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	birth = birth_of(tuple->t_data);
	holds = HeapTupleSatisfiesVisibility(tuple, &dirty, buffer) ||
			(birth <= since && is_taken_since(tuple->t_data, since));
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
	return holds ? birth : BIRTH_UNKNOWN;
}

/* The earliest holder among the versions that the scan keys find. */
static Birth
scan_holders(Relation table, Relation index, ScanKey keys, int count,
			 CommandId since)
{
	TupleTableSlot *slot = table_slot_create(table, NULL);
	IndexScanDesc scan =
		compat_index_beginscan(table, index, SnapshotAny, count);
	Birth earliest = BIRTH_UNKNOWN;

	index_rescan(scan, keys, count, NULL, 0);
	while (earliest != BIRTH_EARLIER &&
		   index_getnext_slot(scan, ForwardScanDirection, slot))
	{
		Birth birth = holder_birth(slot, since);

		earliest = Min(earliest, birth);
	}
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	return earliest;
}

/* The number, in another table of the same tree, of a column of this one. */
static AttrNumber
same_column(Relation rel, int attnum, Relation other)
{
	return get_attnum(
		RelationGetRelid(other),
		NameStr(TupleDescAttr(RelationGetDescr(rel), attnum - 1)->attname));
}

/* Looks in one table that stores rows of rel. */
static Birth
held_in_table(Relation table, Relation rel, List *attnums, RowValues row,
			  CommandId since)
{
	ScanKeyData keys[INDEX_MAX_KEYS];
	List *own_attnums = NIL;
	Birth birth = BIRTH_UNKNOWN;
	bool has_null = false;
	KeyGuard guard;
	Relation index;
	ListCell *cell;
	Oid index_oid;

	foreach(cell, attnums)
		own_attnums =
			lappend_int(own_attnums, same_column(rel, lfirst_int(cell), table));
	index_oid = key_index_find(table, own_attnums, &guard);
	if (!OidIsValid(index_oid) ||
		table->rd_tableam != GetHeapamTableAmRoutine())
		return BIRTH_UNKNOWN;

	index = index_open(index_oid, AccessShareLock);
	for (int i = 0; i < list_length(attnums); i++)
	{
		int column =
			same_column(table, index->rd_index->indkey.values[i], rel) - 1;

		has_null |= row.nulls[column];
		key_index_compare(&keys[i], index, i, BTEqualStrategyNumber,
						  row.values[column]);
	}
	if (!has_null)
		birth = scan_holders(table, index, keys, list_length(attnums), since);
	index_close(index, AccessShareLock);
	return birth;
}

/*
 * Since when some row has had this row's key; see holder_birth.  A partition
 * that is locked against readers is not one that this transaction wrote to.
 */
Birth
key_index_held_since(Relation rel, List *attnums, RowValues row,
					 CommandId since)
{
	Birth earliest = BIRTH_UNKNOWN;
	ListCell *cell;

	if (rel->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		return held_in_table(rel, rel, attnums, row, since);

	foreach(cell, find_all_inheritors(RelationGetRelid(rel), NoLock, NULL))
	{
		Relation table;

		if (!ConditionalLockRelationOid(lfirst_oid(cell), AccessShareLock))
			continue;
		table = try_table_open(lfirst_oid(cell), NoLock);
		if (table != NULL)
		{
			Birth birth = held_in_table(table, rel, attnums, row, since);

			earliest = Min(earliest, birth);
			table_close(table, AccessShareLock);
		}
	}
	return earliest;
}
