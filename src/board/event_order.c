/*
 * event_order.c
 *	  What an event must wait for.
 *
 * Keys and tables are known by hashes.  Two keys with the same hash share a
 * line, which keeps the order of both, and two such tables share barriers.
 */
#include "postgres.h"

#include "board/event_order.h"
#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "common/hashfn.h"
#include "format/origin.h"
#include "mb/pg_wchar.h"

/* The parts of EventOrder.tables, above its Barrier. */
#define NAME_BITS 30
#define ANY_NAME ((INT64CONST(1) << NAME_BITS) - 1)
#define NAME_SHIFT 2
#define OLD_NAME_SHIFT (NAME_SHIFT + NAME_BITS)
#define Name(tables) ((tables) >> NAME_SHIFT & ANY_NAME)
#define OldName(tables) ((tables) >> OLD_NAME_SHIFT & ANY_NAME)

/*
 * A text in UTF-8, or as it is if it has no such form.  Hashes are stored, and
 * must stay right through a restore into another encoding.
 */
const char *
key_in_utf8(const char *key, uint32 *bytes)
{
	int encoding = GetDatabaseEncoding();
	uint32 same = encoding == PG_UTF8 ? *bytes : 0;
	Size space = (Size) *bytes * MAX_CONVERSION_GROWTH + 1;
	Oid conversion;
	char *utf8;

	while (same < *bytes && !IS_HIGHBIT_SET(key[same]))
		same++;
	if (same == *bytes)
		return key;
	conversion = FindDefaultConversion(PG_CATALOG_NAMESPACE, encoding, PG_UTF8);
	if (!OidIsValid(conversion))
		return key;
	utf8 = palloc(space);
	if (pg_do_encoding_conversion_buf(conversion, encoding, PG_UTF8,
									  (unsigned char *) unconstify(char *, key),
									  (int) *bytes, (unsigned char *) utf8,
									  (int) space, true) != (int) *bytes)
	{
		pfree(utf8);
		return key;
	}
	*bytes = (uint32) strlen(utf8);
	return utf8;
}

/* The line of a key.  It is positive and odd, which no other line is. */
int64
line_of_key(const char *key, uint32 bytes)
{
	const char *utf8 = key_in_utf8(key, &bytes);
	uint64 hash =
		hash_bytes_extended((const unsigned char *) utf8, (int) bytes, 0);

	if (utf8 != key)
		pfree(unconstify(char *, utf8));
	return (int64) (hash >> 1) | 1;
}

/* The hash of a table's name, which is neither 0 nor ANY_NAME. */
static int64
hash_name(const char *name, uint32 bytes)
{
	return 1 + line_of_key(name, bytes) / 2 % (ANY_NAME - 1);
}

/* How a captured event keeps its place among those of its table. */
static Barrier
barrier_of(const Event *event)
{
	if (!event_is_barrier(event))
		return BARRIER_NONE;
	if (event->op == OP_BACKFILL_END)
		return BARRIER_TRAILING;
	if (event->op == OP_BACKFILL_START || origin_only_adds_columns(event))
		return BARRIER_LENIENT;
	return BARRIER_FULL;
}

/* The value of EventOrder.tables for a captured event. */
static int64
tables_of(const Event *event)
{
	uint32 bytes;
	const char *name;
	int64 tables;

	if (event->op == OP_UNKNOWN)
		return tables_any() | BARRIER_FULL;
	name = origin_table(event, &bytes);
	tables = hash_name(name, bytes) << NAME_SHIFT | barrier_of(event);
	if (event->op == OP_ALTER && (name = origin_old_table(event, &bytes)))
		tables |= hash_name(name, bytes) << OLD_NAME_SHIFT;
	return tables;
}

/* Where an event stands among the others. */
EventOrder
event_order(const Event *event, int64 seq)
{
	EventOrder order = {-seq, event->op == OP_PUBLISHED ? 0 : tables_of(event)};
	Barrier barrier = tables_barrier(order.tables);

	if (event->key != NULL)
		order.line = line_of_key(event->key, event->key_bytes);
	else if (barrier == BARRIER_FULL || barrier == BARRIER_LENIENT)
		order.line = line_of_barriers(order.tables);
	return order;
}

/* The line of the barriers that name the same tables.  It is even. */
int64
line_of_barriers(int64 tables)
{
	if (OldName(tables) != 0 || Name(tables) == ANY_NAME)
		return SHARED_BARRIER_LINE;
	return Name(tables) << NAME_SHIFT;
}

/* Is the name one of those in tables? */
static bool
names(int64 tables, int64 name)
{
	return name != 0 && Name(tables) != 0 &&
		   (name == Name(tables) || name == OldName(tables) ||
			name == ANY_NAME || Name(tables) == ANY_NAME);
}

/* Do two events concern one table? */
bool
tables_overlap(int64 tables, int64 others)
{
	return names(tables, Name(others)) || names(tables, OldName(others));
}

/* A value that shares a table with whatever either of these does. */
int64
tables_join(int64 tables, int64 others)
{
	if (tables == 0 || others == 0 || (tables ^ others) >> NAME_SHIFT == 0)
		return Max(tables, others);
	return tables_any();
}

/* A value that shares a table with every captured event. */
int64
tables_any(void)
{
	return ANY_NAME << NAME_SHIFT;
}
