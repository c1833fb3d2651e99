/*
 * row_json.c
 *	  Rows as JSON, from formats that are worked out once.
 *
 * The result is to_json's, byte for byte.  to_json itself looks up every
 * column's type for every row, obeys the session's settings, and calls any
 * cast to json that a type's owner has made, at any depth.  So arrays and
 * composites are taken apart here, and only their leaves go to
 * row_json_scalar.c.
 *
 * Writing allocates in the current memory context, which the caller resets.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "capture/row_json.h"
#include "capture/row_json_scalar.h"
#include "util/compat.h"

/* An array if it has an element, a composite if it has fields, else a scalar.
 */
typedef struct ValueFormat
{
	ScalarFormat scalar;

	struct ValueFormat *element;
	ArrayMetaState element_storage;

	RowFormat *fields;
	TupleDesc desc;
} ValueFormat;

typedef struct ColumnFormat
{
	int index; /* in RowValues */
	char *name;
	char *label; /* the name as JSON, with its colon and any comma before it */
	int label_bytes;
	ValueFormat value;
} ColumnFormat;

struct RowFormat
{
	int count;
	ColumnFormat columns[FLEXIBLE_ARRAY_MEMBER];
};

static void write_value(JsonWriter *out, ValueFormat *format, Datum value,
						bool isnull);

static void
value_format_init(ValueFormat *format, Oid type, List **relids)
{
	Oid element_type;

	check_stack_depth();
	type = getBaseType(type);
	element_type = get_element_type(type);

	if (OidIsValid(element_type))
	{
		ArrayMetaState *storage = &format->element_storage;

		storage->element_type = element_type;
		get_typlenbyvalalign(element_type, &storage->typlen, &storage->typbyval,
							 &storage->typalign);
		format->element = palloc0(sizeof(ValueFormat));
		value_format_init(format->element, element_type, relids);
	}
	else if (type_is_rowtype(type))
	{
		List *attnums = NIL;

		*relids = list_append_unique_oid(*relids, get_typ_typrelid(type));
		format->desc = lookup_rowtype_tupdesc_copy(type, -1);
		for (int i = 0; i < format->desc->natts; i++)
		{
			if (!TupleDescAttr(format->desc, i)->attisdropped)
				attnums = lappend_int(attnums, i + 1);
		}
		format->fields = row_format_create(format->desc, attnums, relids);
	}
	else
		scalar_format_init(&format->scalar, type);
}

/*
 * The format of these columns, in the current memory context.  It holds until
 * a cast changes, or one of the composite types that it adds to *relids.
 */
RowFormat *
row_format_create(TupleDesc desc, List *attnums, List **relids)
{
	int count = list_length(attnums);
	RowFormat *format =
		palloc0(offsetof(RowFormat, columns) + count * sizeof(ColumnFormat));
	StringInfoData label;

	format->count = count;
	initStringInfo(&label);
	for (int i = 0; i < count; i++)
	{
		ColumnFormat *column = &format->columns[i];
		Form_pg_attribute attribute =
			TupleDescAttr(desc, list_nth_int(attnums, i) - 1);

		column->index = attribute->attnum - 1;
		column->name = pstrdup(NameStr(attribute->attname));

		resetStringInfo(&label);
		if (i > 0)
			appendStringInfoChar(&label, ',');
		escape_json(&label, column->name);
		appendStringInfoChar(&label, ':');
		column->label = pstrdup(label.data);
		column->label_bytes = label.len;

		value_format_init(&column->value, attribute->atttypid, relids);
	}
	pfree(label.data);
	return format;
}

static inline void
open_level(JsonWriter *out, char bracket)
{
	json_write_char(out, bracket);
	out->depth++;
}

static inline void
close_level(JsonWriter *out, char bracket)
{
	json_write_char(out, bracket);
	out->depth--;
}

static void
write_dimension(JsonWriter *out, ValueFormat *element, ArrayIterator elements,
				const int *lengths, int dimensions)
{
	open_level(out, '[');
	for (int i = 0; i < lengths[0] && !json_writer_overflowed(out); i++)
	{
		Datum value;
		bool isnull;

		CHECK_FOR_INTERRUPTS();
		if (i > 0)
			json_write_char(out, ',');
		if (dimensions > 1)
			write_dimension(out, element, elements, lengths + 1,
							dimensions - 1);
		else if (array_iterate(elements, &value, &isnull))
			write_value(out, element, value, isnull);
	}
	close_level(out, ']');
}

static void
write_array(JsonWriter *out, ValueFormat *format, ArrayType *array)
{
	ArrayIterator elements;

	if (ARR_NDIM(array) == 0)
	{
		json_write_text(out, "[]");
		return;
	}
	elements = array_create_iterator(array, 0, &format->element_storage);
	write_dimension(out, format->element, elements, ARR_DIMS(array),
					ARR_NDIM(array));
	array_free_iterator(elements);
}

static void
write_composite(JsonWriter *out, ValueFormat *format, HeapTupleHeader header)
{
	HeapTupleData tuple = {.t_len = HeapTupleHeaderGetDatumLength(header),
						   .t_data = header};
	RowValues row = {palloc(format->desc->natts * sizeof(Datum)),
					 palloc(format->desc->natts * sizeof(bool))};

	check_stack_depth();
	heap_deform_tuple(&tuple, format->desc, row.values, row.nulls);
	json_write_row(out, format->fields, row, NULL);
	pfree(row.values);
	pfree(row.nulls);
}

static void
write_value(JsonWriter *out, ValueFormat *format, Datum value, bool isnull)
{
	if (isnull)
		json_write_text(out, "null");
	else if (format->element != NULL)
		write_array(out, format, DatumGetArrayTypeP(value));
	else if (format->fields != NULL)
		write_composite(out, format, DatumGetHeapTupleHeader(value));
	else
		json_write_scalar(out, &format->scalar, value);
}

/* Replaces the JSON written from start on with a string that holds it. */
static void
stringify(JsonWriter *out, int start)
{
	int bytes = out->buf.len - start;
	char *json = pnstrdup(out->buf.data + start, bytes);

	out->buf.len = start;
	json_write_string(out, json, bytes);
	pfree(json);
}

/*
 * Writes a row as an object.  A column that a strict writer refuses is written
 * as a string holding its JSON, and its name is appended to *stringified.  With
 * stringified NULL that is left to the enclosing row.
 */
void
json_write_row(JsonWriter *out, RowFormat *format, RowValues row,
			   List **stringified)
{
	open_level(out, '{');
	for (int i = 0; i < format->count && !json_writer_overflowed(out); i++)
	{
		ColumnFormat *column = &format->columns[i];
		int start;

		json_write_bytes(out, column->label, column->label_bytes);
		start = out->buf.len;
		write_value(out, &column->value, row.values[column->index],
					row.nulls[column->index]);

		if (unlikely(out->refused) && stringified != NULL)
		{
			stringify(out, start);
			*stringified = lappend(*stringified, column->name);
			out->refused = false;
		}
	}
	close_level(out, '}');
}

/*
 * Writes a key: one column as its text, several as an array.  Returns false if
 * there is none, for want of a column or of a value in the only one.
 */
bool
json_write_key(JsonWriter *out, RowFormat *format, RowValues row)
{
	if (format->count == 0)
		return false;

	if (format->count == 1)
	{
		ColumnFormat *column = &format->columns[0];

		if (row.nulls[column->index])
			return false;
		out->bare =
			column->value.element == NULL && column->value.fields == NULL;
		write_value(out, &column->value, row.values[column->index], false);
		out->bare = false;
		return true;
	}

	open_level(out, '[');
	for (int i = 0; i < format->count && !json_writer_overflowed(out); i++)
	{
		ColumnFormat *column = &format->columns[i];

		if (i > 0)
			json_write_char(out, ',');
		write_value(out, &column->value, row.values[column->index],
					row.nulls[column->index]);
	}
	close_level(out, ']');
	return true;
}
