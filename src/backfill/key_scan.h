/*
 * key_scan.h
 *	  Reading a table in the order of its key, a little at a time.
 */
#ifndef SR_BACKFILL_KEY_SCAN_H
#define SR_BACKFILL_KEY_SCAN_H

#include "access/genam.h"
#include "executor/tuptable.h"
#include "utils/rel.h"

typedef struct KeyScan
{
	TupleTableSlot *slot; /* the row that key_scan_next has found */

	/* The rest is private. */
	Relation table;
	Relation index;
	Snapshot snapshot;
	int columns;
	FormData_pg_attribute
		*attributes; /* copies of the table's, in the index's order */
	char *signature; /* what the order of the keys depends on */
	Datum after[INDEX_MAX_KEYS];   /* the key that the reading goes on from */
	Datum through[INDEX_MAX_KEYS]; /* the last key when the reading began */
	IndexScanDesc scan;
	int compared; /* the columns that this scan compares with after */
} KeyScan;

extern Oid key_scan_index_on(Relation table, List *attnums);
extern Oid key_scan_choose_index(Relation table, List *key);
extern bool key_scan_begin(KeyScan *scan, Relation table, Relation index,
						   Snapshot snapshot, const bytea *position);
extern bool key_scan_next(KeyScan *scan);
extern Datum *key_scan_key(const KeyScan *scan);
extern bytea *key_scan_position(const KeyScan *scan, const Datum *key);
extern bytea *key_scan_end(KeyScan *scan);

#endif
