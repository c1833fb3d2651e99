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
#include "row_json/row_json.h"
#include "row_json/row_json_key.h"
#include "util/compat.h"
#include "utils/arrayaccess.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

/* Of an array if element is set, a composite if fields is, else a scalar. */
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
	char
		*label; /* the name as JSON, with a comma before it and a colon after */
	int label_bytes;
	ValueFormat value;
	ScalarFormat text; /* the column's text form, for when a cast fails */
} ColumnFormat;

struct RowFormat
{
	int count;
	ColumnFormat columns[FLEXIBLE_ARRAY_MEMBER];
};

/* An array being written. */
typedef struct Elements
{
	ValueFormat *array;
	array_iter iterator;
	int next;
} Elements;

static void write_value(JsonWriter *out, ValueFormat *format, Datum value,
						bool isnull);

/* An array's elements have the typmod and the collation of the array. */
static void
value_format_init(ValueFormat *format, Oid type, int32 typmod, Oid collation,
				  RowStyle style, List **relids)
{
	Oid element_type;

	check_stack_depth();
	type = getBaseTypeAndTypmod(type, &typmod);
	element_type = get_element_type(type);

	if (OidIsValid(element_type))
	{
		ArrayMetaState *storage = &format->element_storage;

		storage->element_type = element_type;
		get_typlenbyvalalign(element_type, &storage->typlen, &storage->typbyval,
							 &storage->typalign);
		format->element = palloc0(sizeof(ValueFormat));
		value_format_init(format->element, element_type, typmod, collation,
						  style, relids);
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
		format->fields =
			row_format_create(format->desc, attnums, style, relids);
	}
	else
	{
		scalar_format_init(&format->scalar, type);
		if (style == ROW_AS_KEY)
			key_spelling_init(&format->scalar, typmod, collation);
	}
}

/*
 * The format of these columns, in the current memory context.  It holds until
 * a cast changes, or one of the composite types that it adds to *relids.
 */
RowFormat *
row_format_create(TupleDesc desc, List *attnums, RowStyle style, List **relids)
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
		appendStringInfoChar(&label, ',');
		escape_json(&label, column->name);
		appendStringInfoChar(&label, ':');
		column->label = pstrdup(label.data);
		column->label_bytes = label.len;

		scalar_format_init_text(&column->text, attribute->atttypid);
		if (style == ROW_AS_TEXT)
			column->value.scalar = column->text;
		else
			value_format_init(&column->value, attribute->atttypid,
							  attribute->atttypmod, attribute->attcollation,
							  style, relids);
	}
	pfree(label.data);
	return format;
}

/* Writes the next elements, nested as the remaining dimensions say. */
static void
write_dimension(JsonWriter *out, Elements *elements, const int *lengths,
				int dimensions)
{
	json_open_level(out, '[');
	for (int i = 0; i < lengths[0] && !json_writer_overflowed(out); i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (i > 0)
			json_write_char(out, ',');
		if (dimensions > 1)
			write_dimension(out, elements, lengths + 1, dimensions - 1);
		else
		{
			bool isnull;
			Datum value = compat_array_next(&elements->iterator, &isnull,
											elements->next++,
											&elements->array->element_storage);

			write_value(out, elements->array->element, value, isnull);
		}
	}
	json_close_level(out, ']');
}

static void
write_array(JsonWriter *out, ValueFormat *format, ArrayType *array)
{
	Elements elements = {.array = format};

	if (ARR_NDIM(array) == 0)
	{
		json_write_text(out, "[]");
		return;
	}
	compat_array_begin(&elements.iterator, (AnyArrayType *) array,
					   &format->element_storage);
	write_dimension(out, &elements, ARR_DIMS(array), ARR_NDIM(array));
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
	json_write_row(out, format->fields, row, NULL, NULL);
	pfree(row.values);
	pfree(row.nulls);
}

/* Writes any value by its format, with all its parts. */
static void
write_value(JsonWriter *out, ValueFormat *format, Datum value, bool isnull)
{
	if (isnull)
		json_write_text(out, "null");
	else if (format->element != NULL)
		write_array(out, format, DatumGetArrayTypeP(value));
	else if (format->fields != NULL)
		write_composite(out, format, DatumGetHeapTupleHeader(value));
	else if (format->scalar.spelling != SPELL_AS_IS)
		json_write_key_scalar(out, &format->scalar, value);
	else
		json_write_scalar(out, &format->scalar, value);
}

/*
 * Replaces the column written from start on with a string.  That holds its
 * JSON if it has any, and otherwise its text form.
 */
static void
stringify(JsonWriter *out, int start, ColumnFormat *column, Datum value)
{
	int bytes = out->buf.len - start;
	char *json = pnstrdup(out->buf.data + start, bytes);

	out->buf.len = start;
	if (out->cast_failed)
		json_write_scalar(out, &column->text, value);
	else
		json_write_string(out, json, bytes);
	out->refused = out->cast_failed = false;
	pfree(json);
}

/*
 * Writes a row as an object, with the columns that are wanted (indexed as the
 * row is; NULL means all).  A column that cannot go as JSON goes as a string,
 * and its name is appended to *stringified.  With stringified NULL that is left
 * to the enclosing row.
 */
void
json_write_row(JsonWriter *out, RowFormat *format, RowValues row,
			   const bool *wanted, List **stringified)
{
	int first = 1;

	json_open_level(out, '{');
	for (int i = 0; i < format->count && !json_writer_overflowed(out); i++)
	{
		ColumnFormat *column = &format->columns[i];
		Datum value = row.values[column->index];
		int start;

		if (wanted != NULL && !wanted[column->index])
			continue;
		json_write_bytes(out, column->label + first,
						 column->label_bytes - first);
		first = 0;
		start = out->buf.len;
		write_value(out, &column->value, value, row.nulls[column->index]);

		if (unlikely(out->refused || out->cast_failed) && stringified != NULL)
		{
			stringify(out, start, column, value);
			*stringified = lappend(*stringified, column->name);
		}
	}
	json_close_level(out, '}');
}

/* Writes a value that is not null as ->> would return it. */
static void
write_bare(JsonWriter *out, ValueFormat *format, Datum value)
{
	out->bare = format->element == NULL && format->fields == NULL;
	write_value(out, format, value, false);
	out->bare = false;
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
		write_bare(out, &column->value, row.values[column->index]);
		return true;
	}

	json_open_level(out, '[');
	for (int i = 0; i < format->count && !json_writer_overflowed(out); i++)
	{
		ColumnFormat *column = &format->columns[i];

		if (i > 0)
			json_write_char(out, ',');
		write_value(out, &column->value, row.values[column->index],
					row.nulls[column->index]);
	}
	json_close_level(out, ']');
	return true;
}

/* A boolean or a finite number as that, and anything else as its text. */
static JsonbValue
flat_value(ValueFormat *format, Datum value, int max_bytes)
{
	JsonWriter out = {.max_bytes = max_bytes, .utc = true};
	ScalarKind kind =
		format->element || format->fields ? SCALAR_OUTPUT : format->scalar.kind;

	if (kind == SCALAR_BOOL)
		return (JsonbValue){.type = jbvBool,
							.val.boolean = DatumGetBool(value)};

	initStringInfo(&out.buf);
	write_bare(&out, format, value);
	out.buf.data[out.buf.len] = '\0';
	if (ScalarKindIsNumber(kind) && out.buf.data[out.buf.data[0] == '-'] <= '9')
		return (JsonbValue){
			.type = jbvNumeric,
			.val.numeric = DatumGetNumeric(DirectFunctionCall3(
				numeric_in, CStringGetDatum(out.buf.data),
				ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)))};
	return (JsonbValue){.type = jbvString,
						.val.string = {.len = Min(out.buf.len, max_bytes + 1),
									   .val = out.buf.data}};
}

/*
 * A row as a jsonb object of scalars.  If that would be longer than max_bytes,
 * so is the result, but its values may be cut short.
 */
struct varlena *
row_to_flat_jsonb(RowFormat *format, RowValues row, int max_bytes)
{
	CompatJsonbState state = {0};

	compat_push_jsonb(&state, WJB_BEGIN_OBJECT, NULL);
	for (int i = 0; i < format->count; i++)
	{
		ColumnFormat *column = &format->columns[i];
		JsonbValue name = {.type = jbvString,
						   .val.string = {.len = (int) strlen(column->name),
										  .val = column->name}};
		JsonbValue value = {.type = jbvNull};

		if (!row.nulls[column->index])
			value = flat_value(&column->value, row.values[column->index],
							   max_bytes);
		compat_push_jsonb(&state, WJB_KEY, &name);
		compat_push_jsonb(&state, WJB_VALUE, &value);
	}
	return (struct varlena *) JsonbValueToJsonb(
		compat_push_jsonb(&state, WJB_END_OBJECT, NULL));
}
