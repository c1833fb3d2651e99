/*
 * key_scan.c
 *	  Reading a table in the order of its key, a little at a time.
 *
 * A position is a key, so it stays good from one snapshot to the next, through
 * updates and rewrites.  It also holds the last key that the table had at the
 * start, so that the reading ends however fast rows are added.  It can be kept
 * for any time, so it begins with a signature of the key's index, types and
 * collations, and is invalid once any of those has changed.
 */
#include "postgres.h"

#include "access/nbtree.h"
#include "access/tableam.h"
#include "backfill/key_scan.h"
#include "capture/key_index.h"
#include "capture/options.h"
#include "catalog/dependency.h"
#include "catalog/pg_collation.h"
#include "miscadmin.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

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

static bool
is_descending(const KeyScan *scan, int column)
{
	return (scan->index->rd_indoption[column] & INDOPTION_DESC) != 0;
}

/* A new release of a collation's library may sort text in another order. */
static void
sign_collation(StringInfo signature, Oid collation)
{
	bool is_default = collation == DEFAULT_COLLATION_OID;
	LOCAL_FCINFO(call, 1);
	Datum version;

	InitFunctionCallInfoData(*call, NULL, 1, InvalidOid, NULL, NULL);
	call->args[0] = (NullableDatum){
		ObjectIdGetDatum(is_default ? MyDatabaseId : collation)};
	version = is_default ? pg_database_collation_actual_version(call)
						 : pg_collation_actual_version(call);
	if (!call->isnull)
		appendStringInfo(signature, " v%s", TextDatumGetCString(version));
}

/* A composite type can gain and lose attributes, at any depth, while in use. */
static void
sign_type(StringInfo signature, Oid type, Oid collation)
{
	check_stack_depth();
	type = getBaseType(type);
	appendStringInfo(signature, "(%u", type);
	if (type_is_array(type))
		sign_type(signature, get_element_type(type), collation);
	else if (type_is_multirange(type))
		sign_type(signature, get_multirange_range(type), InvalidOid);
	else if (type_is_range(type))
		sign_type(signature, get_range_subtype(type),
				  get_range_collation(type));
	else if (type_is_rowtype(type))
	{
		TupleDesc desc = lookup_rowtype_tupdesc_copy(type, -1);

		/* A dropped attribute keeps its place, with no type. */
		for (int i = 0; i < desc->natts; i++)
			if (TupleDescAttr(desc, i)->attisdropped)
				appendStringInfoChar(signature, '-');
			else
				sign_type(signature, TupleDescAttr(desc, i)->atttypid,
						  TupleDescAttr(desc, i)->attcollation);
	}
	else if (OidIsValid(collation))
		sign_collation(signature, collation);
	appendStringInfoChar(signature, ')');
}

/*
 * Any change to an index's columns, or to their types, order or collations,
 * makes a new index and a new constraint.  REINDEX CONCURRENTLY, which changes
 * no order, keeps the constraint.
 */
static char *
signature_of(const KeyScan *scan)
{
	Oid index = RelationGetRelid(scan->index);
	Oid constraint = get_index_constraint(index);
	StringInfoData signature;

	initStringInfo(&signature);
	appendStringInfo(&signature, "%u",
					 OidIsValid(constraint) ? constraint : index);
	for (int i = 0; i < scan->columns; i++)
		sign_type(&signature, scan->attributes[i].atttypid,
				  scan->index->rd_indcollation[i]);
	return signature.data;
}

/* Copies the key of the row in the slot. */
static void
copy_key(const KeyScan *scan, Datum *key)
{
	for (int i = 0; i < scan->columns; i++)
	{
		Form_pg_attribute column = &scan->attributes[i];
		bool isnull;
		Datum value = slot_getattr(scan->slot, column->attnum, &isnull);

		if (isnull)
			elog(ERROR, "null value in key column \"%s\"",
				 NameStr(column->attname));
		key[i] = column->attlen == -1
					 ? PointerGetDatum(PG_DETOAST_DATUM_COPY(value))
					 : datumCopy(value, column->attbyval, column->attlen);
	}
}

/*
 * Opens the scan for the keys that equal after in the first compared - 1
 * columns, and come later in the next, or with inclusive no earlier.  With
 * compared 0 it finds every row.
 */
static void
open_scan(KeyScan *scan, int compared, bool inclusive)
{
	ScanKeyData keys[INDEX_MAX_KEYS];

	for (int i = 0; i < compared; i++)
	{
		StrategyNumber later = is_descending(scan, i) ? BTLessStrategyNumber
													  : BTGreaterStrategyNumber;

		if (inclusive)
			later = is_descending(scan, i) ? BTLessEqualStrategyNumber
										   : BTGreaterEqualStrategyNumber;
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

/* Opens the scan at a position.  False if that has another signature. */
static bool
open_at(KeyScan *scan, const bytea *position)
{
	size_t signature_bytes = strlen(scan->signature) + 1;
	char *next = VARDATA(position);
	bool inclusive;
	bool isnull;

	if (VARSIZE(position) <= VARHDRSZ + signature_bytes ||
		memcmp(next, scan->signature, signature_bytes) != 0)
		return false;
	next += signature_bytes;
	inclusive = *next++ != 0;
	for (int i = 0; i < scan->columns; i++)
	{
		scan->after[i] = datumRestore(&next, &isnull);
		scan->through[i] = datumRestore(&next, &isnull);
	}
	open_scan(scan, scan->columns, inclusive);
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

/*
 * A position is the signature, whether the row at after is still to be read,
 * and then each column of after and of through.
 */
static bytea *
write_position(const KeyScan *scan, const Datum *after, bool inclusive)
{
	StringInfoData position;

	initStringInfo(&position);
	position.len = VARHDRSZ;
	appendStringInfoString(&position, scan->signature);
	appendStringInfoChar(&position, '\0');
	appendStringInfoChar(&position, (char) inclusive);
	for (int i = 0; i < scan->columns; i++)
	{
		append_datum(&position, after[i], &scan->attributes[i]);
		append_datum(&position, scan->through[i], &scan->attributes[i]);
	}
	SET_VARSIZE(position.data, position.len);
	return (bytea *) position.data;
}

/*
 * Goes on from a position, or with NULL starts at the first row.  Returns
 * false, and will find no row, if the position has another signature.
 */
bool
key_scan_begin(KeyScan *scan, Relation table, Relation index, Snapshot snapshot,
			   const bytea *position)
{
	bool empty;

	*scan = (KeyScan){.slot = table_slot_create(table, NULL),
					  .table = table,
					  .index = index,
					  .snapshot = snapshot,
					  .columns = IndexRelationGetNumberOfKeyAttributes(index)};
	scan->attributes = palloc(scan->columns * sizeof(FormData_pg_attribute));
	for (int i = 0; i < scan->columns; i++)
		memcpy(&scan->attributes[i],
			   TupleDescAttr(RelationGetDescr(table),
							 index->rd_index->indkey.values[i] - 1),
			   ATTRIBUTE_FIXED_PART_SIZE);
	scan->signature = signature_of(scan);
	if (position != NULL)
		return open_at(scan, position);

	open_scan(scan, 0, false);
	empty = !index_getnext_slot(scan->scan, BackwardScanDirection, scan->slot);
	if (!empty)
		copy_key(scan, scan->through);
	close_scan(scan);
	if (!empty)
		open_scan(scan, 0, false);
	return true;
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
			open_scan(scan, scan->compared - 1, false);
	}
	return false;
}

/* A copy of the key of the last row found. */
Datum *
key_scan_key(const KeyScan *scan)
{
	Datum *key = palloc(scan->columns * sizeof(Datum));

	copy_key(scan, key);
	return key;
}

/* The position of the row with that key.  The scan may have ended. */
bytea *
key_scan_position(const KeyScan *scan, const Datum *key)
{
	return write_position(scan, key, true);
}

/* Whether scan->after comes before scan->through in the index. */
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

/* Ends the scan.  Returns where to go on from, or NULL if the table is done. */
bytea *
key_scan_end(KeyScan *scan)
{
	bytea *position = NULL;

	if (scan->scan != NULL)
	{
		copy_key(scan, scan->after);
		if (is_before_the_end(scan))
			position = write_position(scan, scan->after, false);
	}
	ExecDropSingleTupleTableSlot(scan->slot);
	close_scan(scan);
	return position;
}
