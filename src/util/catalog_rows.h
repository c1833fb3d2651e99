/*
 * catalog_rows.h
 *	  Reading rows of the system catalogs into a list.
 */
#ifndef SR_UTIL_CATALOG_ROWS_H
#define SR_UTIL_CATALOG_ROWS_H

#include "access/attnum.h"
#include "catalog/pg_depend.h"
#include "nodes/pg_list.h"
#include "utils/snapshot.h"

extern List *catalog_rows(Oid catalog, Oid index, AttrNumber column, Oid value,
						  Snapshot snapshot);
extern List *catalog_all_rows(Oid catalog);
extern List *catalog_dependents(Oid class, Oid object);
extern List *catalog_dependencies(Oid class, Oid object);

#endif
