/*
 * catalog_rows.h
 *	  Reading rows of the system catalogs.
 */
#ifndef SR_UTIL_CATALOG_ROWS_H
#define SR_UTIL_CATALOG_ROWS_H

#include "access/attnum.h"
#include "catalog/pg_depend.h"
#include "nodes/pg_list.h"
#include "storage/lockdefs.h"
#include "utils/snapshot.h"
#include "utils/syscache.h"

extern List *catalog_rows(Oid catalog, Oid index, AttrNumber column, Oid value,
						  Snapshot snapshot);
extern HeapTuple catalog_tuple(Oid class, Oid object, Snapshot snapshot);
extern void *catalog_row(Oid class, Oid object, Snapshot snapshot);
extern void *catalog_cached_row(int cache, Oid object);
extern Oid function_owner(Oid function);
extern List *table_with_partitions(Oid relid, LOCKMODE lock);
extern List *catalog_all_rows(Oid catalog);
extern List *catalog_dependents(Oid class, Oid object);
extern List *catalog_dependencies(Oid class, Oid object);

#endif
