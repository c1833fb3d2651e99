/*
 * key_index.h
 *	  The unique index behind the key of a table's events.
 */
#ifndef SR_CAPTURE_KEY_INDEX_H
#define SR_CAPTURE_KEY_INDEX_H

#include "access/skey.h"
#include "row_json/row_json.h"
#include "utils/rel.h"

/* What keeps two rows from having one key. */
typedef enum KeyGuard
{
	KEY_UNGUARDED,
	KEY_IMMEDIATE,
	KEY_DEFERRABLE /* rows may share a key until the constraint is checked */
} KeyGuard;

/*
 * When a row version was written, as far as this transaction cares: before
 * it, or else one more than the id of the command that wrote it.
 */
typedef uint32 Birth;

#define BIRTH_EARLIER ((Birth) 0)
#define BIRTH_UNKNOWN ((Birth) PG_UINT32_MAX)

extern Birth birth_of(HeapTupleHeader tuple);
extern Oid key_index_find(Relation rel, List *attnums, KeyGuard *guard);
extern void key_index_compare(ScanKey key, Relation index, int column,
							  StrategyNumber strategy, Datum value);
extern Birth key_index_held_since(Relation rel, List *attnums, RowValues row,
								  CommandId since);

#endif
