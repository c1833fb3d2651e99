/*
 * table.h
 *	  Reading and writing the tables of consumers and timers, a column to a
 *field.
 */
#ifndef SR_CATALOG_TABLE_H
#define SR_CATALOG_TABLE_H

#include "access/genam.h"
#include "executor/tuptable.h"
#include "utils/snapshot.h"

#define CONSUMER_TABLES 5
#define TABLE_COUNT (CONSUMER_TABLES + 1)
#define MAX_COLUMNS 24

/* Above any real number, and the sum of a few does not overflow. */
#define MAX_COUNT (MAX_SEQ / 4 - 1)

/* The C type of a column's field, and the values that a dump may bring. */
typedef enum ColumnKind
{
	COLUMN_OID,
	COLUMN_BOOL,
	COLUMN_INT,	   /* int32, not negative */
	COLUMN_COUNT,  /* int64, a number of events or of an event */
	COLUMN_SIGNED, /* the same, or its negative */
	COLUMN_WORD,   /* int64, any */
	COLUMN_TIME,   /* TimestampTz, finite */
	COLUMN_SINCE,  /* the same, or -infinity */
	COLUMN_RATE,   /* double, finite and not negative */
	COLUMN_STRING, /* char *, or NULL */
	COLUMN_VALUE   /* a varlena Datum, perhaps toasted, or 0 */
} ColumnKind;

typedef struct Column
{
	const char *name;
	ColumnKind kind;
	size_t offset;
} Column;

typedef struct Table
{
	int number; /* below TABLE_COUNT */
	const char *name;
	const char *index; /* the one that finds a row by its identity */
	int identity_columns;
	size_t row_bytes;
	const Column *columns;
	int column_count;
} Table;

/* What the struct of every row begins with. */
typedef struct RowHead
{
	ItemPointerData tid; /* invalid until it is stored */
	TransactionId xmin;
	bool mine;			/* this transaction wrote it */
	bool contended;		/* another is changing it, or just has */
	TransactionId xmax; /* that one */

	/* The first two columns. */
	Oid stream;
	const char *consumer; /* or a timer's id */
} RowHead;

/* The tables that a caller has open.  Zeroes are none. */
typedef struct Tables
{
	Relation relations[TABLE_COUNT];
	BlockNumber blocks[TABLE_COUNT];
} Tables;

/* The rows that agree with a pattern in the first columns of an index. */
typedef struct RowQuery
{
	const Table *table;
	const char *index; /* NULL: the table's own */
	const void *pattern;
	int columns;
	bool backward;
	Snapshot snapshot; /* NULL: the latest */
	ScanKey further;   /* a condition on the next columns, or NULL */
} RowQuery;

/* What transactions have made of a row by now.  Code relies on the order. */
typedef enum RowState
{
	ROW_VOID,	/* the one that inserted it has failed */
	ROW_GONE,	/* deleted, by this one or by one that has committed */
	ROW_ADDING, /* another has inserted it, and is open */
	ROW_TAKEN,	/* an open one has locked it, or another is deleting it */
	ROW_FREE
} RowState;

typedef struct RowScan
{
	RowQuery query;
	Relation index;
	IndexScanDesc scan;
	TupleTableSlot *slot;
	SnapshotData unvacuumed;
	MemoryContext row_context;
} RowScan;

extern Oid table_relid(const Table *table);
extern bool tables_exist(void);
extern void tables_close(Tables *tables);

extern void row_from_tuple(const Table *table, TupleDesc desc, HeapTuple tuple,
						   void *row);
extern void row_to_values(const Table *table, const void *row, Datum *values,
						  bool *nulls);
extern Datum row_value(const char *bytes, uint32 length);
extern const char *row_value_bytes(Datum value, uint32 *length);
extern const char *row_clamp(const Table *table, void *row);
extern bool row_is_after_snapshot(const RowHead *head);

extern void row_scan_begin(RowScan *scan, Tables *tables, RowQuery query);
extern bool row_scan_next(RowScan *scan, void *row);
extern RowState row_scan_state(RowScan *scan, const RowHead *head);
extern void row_scan_end(RowScan *scan);
extern void *row_copy(const Table *table, const void *row);
extern void *row_first(Tables *tables, RowQuery query);

extern bool row_fetch(Tables *tables, const Table *table, void *row);
extern bool row_fetch_dirty(Tables *tables, const Table *table, void *row);
extern bool row_is_settled(const RowHead *head);
extern void row_peek(Tables *tables, const Table *table, void *row);

extern void row_write(Tables *tables, const Table *table, void *row);
extern void row_delete(Tables *tables, const Table *table, ItemPointer tid);
extern bool row_try_delete(Tables *tables, const Table *table,
						   const RowHead *head, bool wait);
extern bool row_try_share(Tables *tables, const Table *table,
						  const RowHead *head);
extern void row_delete_all(Tables *tables, const Table *table, Oid stream,
						   const char *consumer);

#endif
