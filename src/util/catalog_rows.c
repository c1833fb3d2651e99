/*
 * catalog_rows.c
 *	  Reading rows of the system catalogs.
 *
 * Each member of a list is a copy of a row's fixed part, such as a
 * Form_pg_class, in the current memory context.  Without a snapshot, the rows
 * are those that the catalog has now.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_proc.h"
#include "util/catalog_rows.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

static List *
scan_rows(Oid catalog, Oid index, ScanKey keys, int key_count,
		  Snapshot snapshot)
{
	Relation rel = table_open(catalog, AccessShareLock);
	SysScanDesc scan = systable_beginscan(rel, index, OidIsValid(index),
										  snapshot, key_count, keys);
	List *rows = NIL;
	HeapTuple tuple;

	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		HeapTuple copy = heap_copytuple(tuple);

		rows = lappend(rows, GETSTRUCT(copy));
	}
	systable_endscan(scan);
	table_close(rel, AccessShareLock);
	return rows;
}

static void
match_oid(ScanKey key, AttrNumber column, Oid value)
{
	ScanKeyInit(key, column, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(value));
}

/* The rows that have this OID in a column.  index may be InvalidOid. */
List *
catalog_rows(Oid catalog, Oid index, AttrNumber column, Oid value,
			 Snapshot snapshot)
{
	ScanKeyData key;

	match_oid(&key, column, value);
	return scan_rows(catalog, index, &key, 1, snapshot);
}

/* A copy of an object's whole tuple, or NULL if the snapshot sees none. */
HeapTuple
catalog_tuple(Oid class, Oid object, Snapshot snapshot)
{
	Relation rel = table_open(class, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	match_oid(&key, get_object_attnum_oid(class), object);
	scan = systable_beginscan(rel, get_object_oid_index(class), true, snapshot,
							  1, &key);
	tuple = heap_copytuple(systable_getnext(scan));
	systable_endscan(scan);
	table_close(rel, AccessShareLock);
	return tuple;
}

/* The fixed part of that tuple, or NULL. */
void *
catalog_row(Oid class, Oid object, Snapshot snapshot)
{
	HeapTuple tuple = catalog_tuple(class, object, snapshot);

	return tuple ? GETSTRUCT(tuple) : NULL;
}

/* As catalog_row, for the present, from a cache whose key is an OID. */
void *
catalog_cached_row(int cache, Oid object)
{
	HeapTuple tuple = SearchSysCacheCopy1(cache, ObjectIdGetDatum(object));

	return tuple ? GETSTRUCT(tuple) : NULL;
}

/* The role that owns a function; InvalidOid if that is gone. */
Oid
function_owner(Oid function)
{
	return GetSysCacheOid1(PROCOID, Anum_pg_proc_proowner,
						   ObjectIdGetDatum(function));
}

/* A table and any partitions, which get that lock.  The table gets none. */
List *
table_with_partitions(Oid relid, LOCKMODE lock)
{
	if (get_rel_relkind(relid) != RELKIND_PARTITIONED_TABLE)
		return list_make1_oid(relid);
	return find_all_inheritors(relid, lock, NULL);
}

List *
catalog_all_rows(Oid catalog)
{
	return scan_rows(catalog, InvalidOid, NULL, 0, NULL);
}

/* The rows of pg_depend that say what depends on an object. */
List *
catalog_dependents(Oid class, Oid object)
{
	ScanKeyData keys[2];

	match_oid(&keys[0], Anum_pg_depend_refclassid, class);
	match_oid(&keys[1], Anum_pg_depend_refobjid, object);
	return scan_rows(DependRelationId, DependReferenceIndexId, keys, 2, NULL);
}

/* The rows of pg_depend that say what an object depends on. */
List *
catalog_dependencies(Oid class, Oid object)
{
	ScanKeyData keys[2];

	match_oid(&keys[0], Anum_pg_depend_classid, class);
	match_oid(&keys[1], Anum_pg_depend_objid, object);
	return scan_rows(DependRelationId, DependDependerIndexId, keys, 2, NULL);
}
