/*
 * label.c
 *	  Turning SQL values into the text of keys and dedupe ids.
 *
 * The text depends on no setting, and points into the value where it can.
 */
#include "postgres.h"

#include <ctype.h>

#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "value/label.h"

/* A key or a dedupe id as text.  name says which it is, for errors. */
Label
label_from_value(const char *stream, Value value, const char *name)
{
	Label label = {0};
	Oid output;
	bool varlena;
	char *text;

	if (value.isnull)
		return label;
	if (value.type == TEXTOID)
	{
		label.text = payload_value_bytes(value, &label.bytes);
		return label;
	}

	if (value.type == INT4OID || value.type == INT8OID)
	{
		text = palloc(MAXINT8LEN + 1);
		pg_lltoa(value.type == INT4OID ? DatumGetInt32(value.datum)
									   : DatumGetInt64(value.datum),
				 text);
	}
	else if (value.type == FLOAT8OID || value.type == FLOAT4OID)
	{
		text = palloc(DOUBLE_SHORTEST_DECIMAL_LEN);
		if (value.type == FLOAT8OID)
			double_to_shortest_decimal_buf(DatumGetFloat8(value.datum), text);
		else
			float_to_shortest_decimal_buf(DatumGetFloat4(value.datum), text);
	}
	else if (value.type == UUIDOID || value.type == NUMERICOID ||
			 value.type == INT2OID || value.type == OIDOID ||
			 TypeCategory(value.type) == TYPCATEGORY_STRING)
	{
		getTypeOutputInfo(value.type, &output, &varlena);
		text = OidOutputFunctionCall(output, value.datum);
	}
	else
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 stream == NULL
					 ? errmsg("%s cannot be of type %s", name,
							  format_type_be(value.type))
					 : errmsg("%s for stream \"%s\" cannot be of type %s", name,
							  stream, format_type_be(value.type)),
				 errhint("Give text, a number or a uuid.")));
	return (Label){text, (uint32) strlen(text)};
}

static bool
is_all_digits(const char *text, uint32 bytes)
{
	while (bytes > 0 && isdigit((unsigned char) text[bytes - 1]))
		bytes--;
	return bytes == 0;
}

/*
 * A string without escapes or a whole number is used as it stands.  The rest go
 * through jsonb, which undoes escapes and writes numbers as numeric does.
 */
static Label
label_from_json(const char *stream, const char *json, uint32 bytes,
				const char *name, int position)
{
	Datum parsed;
	JsonbValue scalar;

	if (json[0] == '"' && memchr(json, '\\', bytes) == NULL)
		return (Label){json + 1, bytes - 2};
	if (is_all_digits(json, bytes))
		return (Label){json, bytes};
	if (json[0] == 'n')
		return (Label){0};

	parsed =
		DirectFunctionCall1(jsonb_in, CStringGetDatum(pnstrdup(json, bytes)));
	if (!JsonbExtractScalar(&DatumGetJsonbP(parsed)->root, &scalar) ||
		scalar.type == jbvBool)
		ereport(
			ERROR,
			(errcode(ERRCODE_DATATYPE_MISMATCH),
			 errmsg(
				 "element %d of %s for stream \"%s\" is not a string, a number or null",
				 position, name, stream),
			 errhint("Give text, a number or a uuid.")));
	if (scalar.type == jbvString)
		return (Label){scalar.val.string.val, (uint32) scalar.val.string.len};
	return label_from_value(
		stream, (Value){NumericGetDatum(scalar.val.numeric), NUMERICOID}, name);
}

/* One label for each element of an SQL or JSON array.  Returns how many. */
int
label_batch(const char *stream, Value array, const char *name, Label **labels)
{
	uint32 bytes;
	const char *json = payload_json_array(array, &bytes);
	Event *elements = NULL;
	Values values = {0};
	MemoryContext scratch;

	if (json != NULL)
		values.count = json_split_array(json, bytes, name, stream, &elements);
	else
		payload_elements(stream, array, name, &values);

	*labels = MemoryContextAllocHuge(CurrentMemoryContext,
									 (values.count + 1) * sizeof(Label));
	scratch = payload_scratch();
	for (int i = 0; i < values.count; i++)
	{
		Label *label = &(*labels)[i];

		CHECK_FOR_INTERRUPTS();
		MemoryContextSwitchTo(scratch);
		*label = json != NULL
					 ? label_from_json(stream, elements[i].payload,
									   elements[i].payload_bytes, name, i + 1)
					 : label_from_value(stream, ValuesAt(&values, i), name);
		label->text = payload_keep(scratch, label->text, label->bytes);
	}
	MemoryContextDelete(scratch);
	return values.count;
}

/* The strings of an array of names, which must have some, and no null. */
List *
label_names(const char *stream, Value array, const char *name)
{
	Label *labels;
	int count = label_batch(stream, array, name, &labels);
	List *names = NIL;

	for (int i = 0; i < count && labels[i].text != NULL; i++)
		names = lappend(names, pnstrdup(labels[i].text, labels[i].bytes));
	if (count == 0 || list_length(names) < count)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("%s must not be empty or contain null", name),
						errhint("Give an array of one or more names.")));
	return names;
}

/* An argument as publishers would have given it, as a C string or NULL. */
const char *
label_argument(const char *stream, FunctionCallInfo fcinfo, int arg,
			   const char *name)
{
	Label label = label_from_value(stream, payload_argument(fcinfo, arg), name);

	return label.text ? pnstrdup(label.text, label.bytes) : NULL;
}
