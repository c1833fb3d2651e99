/*
 * row.c
 *	  A row of the table of consumers, as a struct and as a tuple.
 *
 * A tuple may come from a dump, so it is checked.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "consumer/row.h"
#include "utils/array.h"
#include "utils/builtins.h"

#define FIXED_COLUMNS 21
#define FIXED_BYTES (offsetof(ConsumerRow, bury_as_owner) + sizeof(bool))

enum
{
	COLUMN_NAME = FIXED_COLUMNS,
	COLUMN_DEAD_LETTER,
	COLUMN_LAST_ERROR,
	COLUMN_GAPS,
	COLUMNS
};

StaticAssertDecl(COLUMNS == ROW_COLUMNS, "the columns must be counted alike");

/* Structs of int64 are kept and dumped as bigint[]. */
Datum
words_to_array(const void *words, size_t bytes)
{
	int count = (int) (bytes / sizeof(int64));
	Datum *datums = palloc((count + 1) * sizeof(Datum));

	for (int i = 0; i < count; i++)
		datums[i] = Int64GetDatum(((const int64 *) words)[i]);
	return PointerGetDatum(construct_array(datums, count, INT8OID,
										   sizeof(int64), FLOAT8PASSBYVAL,
										   TYPALIGN_DOUBLE));
}

/* Returns the number of structs. */
int64
words_from_array(Datum array, void *words, size_t item_bytes, int max_items)
{
	ArrayType *values = DatumGetArrayTypeP(array);
	size_t bytes =
		ArrayGetNItems(ARR_NDIM(values), ARR_DIMS(values)) * sizeof(int64);

	if (ARR_HASNULL(values) || bytes % item_bytes != 0 ||
		bytes / item_bytes > (size_t) max_items)
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("saved stream state has a malformed list")));
	memcpy(words, ARR_DATA_PTR(values), bytes);
	return (int64) (bytes / item_bytes);
}

HeapTuple
row_to_tuple(TupleDesc desc, const Row *row)
{
	const char *texts[] = {row->name, row->dead_letter, row->last_error};
	Datum values[COLUMNS];
	bool nulls[COLUMNS] = {0};
	HeapTuple tuple;

	/* The struct overwrites these. */
	for (int i = 0; i < FIXED_COLUMNS; i++)
		values[i] = Int64GetDatum(0);
	for (int i = 0; i < lengthof(texts); i++)
	{
		nulls[COLUMN_NAME + i] = texts[i] == NULL;
		values[COLUMN_NAME + i] =
			texts[i] ? CStringGetTextDatum(texts[i]) : (Datum) 0;
	}
	nulls[COLUMN_GAPS] = row->gaps == NULL;
	values[COLUMN_GAPS] = row->gaps
							  ? words_to_array(row->gaps->losses,
											   row->gaps->length * sizeof(Loss))
							  : (Datum) 0;
	tuple = heap_form_tuple(desc, values, nulls);
	memcpy(GETSTRUCT(tuple), &row->f, FIXED_BYTES);
	return tuple;
}

void
row_from_tuple(TupleDesc desc, HeapTuple tuple, Row *row)
{
	const char **texts[] = {&row->name, &row->dead_letter, &row->last_error};
	Datum values[COLUMNS];
	bool nulls[COLUMNS];

	heap_deform_tuple(tuple, desc, values, nulls);
	if (memchr(nulls, true, COLUMN_NAME + 1) != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED),
				 errmsg("saved consumer has a null where none is allowed")));
	*row = (Row){.tid = tuple->t_self};
	memcpy(&row->f, GETSTRUCT(tuple), FIXED_BYTES);
	for (int i = 0; i < lengthof(texts); i++)
		*texts[i] = nulls[COLUMN_NAME + i]
						? NULL
						: TextDatumGetCString(values[COLUMN_NAME + i]);
	if (!nulls[COLUMN_GAPS])
	{
		row->gaps = palloc(sizeof(LossList));
		row->gaps->length = words_from_array(
			values[COLUMN_GAPS], row->gaps->losses, sizeof(Loss), MAX_LOSSES);
	}
	if (row->f.part < PART_GAPS || row->f.part >= MAX_PARTITIONS ||
		row->f.partitions < 0 || row->f.partitions > MAX_PARTITIONS ||
		row->f.acked_seq < 0 || row->f.acked_seq > MAX_SEQ ||
		(row->gaps && !loss_list_valid(row->gaps)))
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED),
				 errmsg("saved consumer \"%s\" is malformed", row->name)));
}
