/*
 * row_json_scalar.c
 *	  JSON for values that have no parts.
 *
 * A value comes out as to_json writes it under default settings, whatever the
 * session's own settings are.  Common types are written straight into the
 * buffer and consult no setting but TimeZone, which loses nothing.  The others
 * go through their output function, with the settings it may consult pinned.
 *
 * The only functions called are output functions, which take a superuser to
 * install, and casts that a superuser owns.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/cash.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/uuid.h"

#include "capture/row_json_scalar.h"
#include "capture/row_json_settings.h"
#include "capture/row_json_time.h"
#include "util/compat.h"

/*
 * A type's cast to json, if a superuser owns its function.  Any other cast
 * would be its owner's code running with the rights of whoever writes a row.
 */
static Oid
trusted_json_cast(Oid type)
{
	Oid function;
	HeapTuple tuple;
	Oid owner;

	if (type < FirstNormalObjectId ||
		find_coercion_pathway(JSONOID, type, COERCION_EXPLICIT, &function) !=
			COERCION_PATH_FUNC)
		return InvalidOid;

	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for function %u", function);
	owner = ((Form_pg_proc) GETSTRUCT(tuple))->proowner;
	ReleaseSysCache(tuple);

	return superuser_arg(owner) ? function : InvalidOid;
}

static ScalarKind
kind_of_type(Oid type)
{
	switch (type)
	{
		case BOOLOID:
			return SCALAR_BOOL;
		case INT2OID:
			return SCALAR_INT2;
		case INT4OID:
			return SCALAR_INT4;
		case INT8OID:
			return SCALAR_INT8;
		case FLOAT4OID:
			return SCALAR_FLOAT4;
		case FLOAT8OID:
			return SCALAR_FLOAT8;
		case NUMERICOID:
			return SCALAR_NUMERIC;
		case MONEYOID:
			return SCALAR_MONEY;
		case TEXTOID:
		case VARCHAROID:
		case BPCHAROID:
			return SCALAR_TEXT;
		case BYTEAOID:
			return SCALAR_BYTEA;
		case UUIDOID:
			return SCALAR_UUID;
		case DATEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return SCALAR_DATETIME;
		case JSONOID:
			return SCALAR_JSON;
		case JSONBOID:
			return SCALAR_JSONB;
		default:
			return SCALAR_OUTPUT;
	}
}

/* The format lives as long as the current memory context. */
void
scalar_format_init(ScalarFormat *format, Oid base_type)
{
	Oid function;
	bool is_varlena;

	format->type = base_type;
	format->kind = kind_of_type(base_type);
	if (format->kind != SCALAR_OUTPUT)
		return;

	function = trusted_json_cast(base_type);
	if (OidIsValid(function))
	{
		format->kind = SCALAR_CAST;
		format->settings = SETTINGS_STYLES | SETTINGS_TIME_ZONE;
	}
	else
	{
		getTypeOutputInfo(base_type, &function, &is_varlena);
		format->settings = settings_of_type(base_type);
	}
	fmgr_info(function, &format->function);
}

/* Opens or closes a string that needs no escapes. */
static inline void
write_quote(JsonWriter *out)
{
	if (!out->bare)
		json_write_char(out, '"');
}

static void
write_integer(JsonWriter *out, int64 value)
{
	int bytes = pg_lltoa(value, json_reserve(&out->buf, MAXINT8LEN + 1));

	out->buf.len += bytes;
}

/* JSON has no number for NaN or an infinity, so they are strings. */
static void
write_number(JsonWriter *out, const char *number, bool finite)
{
	if (finite)
		json_write_text(out, number);
	else
		json_write_string(out, number, strlen(number));
}

static void
write_float4(JsonWriter *out, float4 value)
{
	char number[FLOAT_SHORTEST_DECIMAL_LEN];

	float_to_shortest_decimal_buf(value, number);
	write_number(out, number, isfinite(value));
}

static void
write_float8(JsonWriter *out, float8 value)
{
	char number[DOUBLE_SHORTEST_DECIMAL_LEN + 1];

	double_to_shortest_decimal_buf(value, number);
	write_number(out, number, isfinite(value));
}

static void
write_numeric(JsonWriter *out, Datum value)
{
	const char *number =
		DatumGetCString(DirectFunctionCall1(numeric_out, value));

	write_number(out, number, number[number[0] == '-'] <= '9');
}

/* As in the C locale.  Pinning lc_monetary would reload the locale each time.
 */
static void
write_money(JsonWriter *out, Cash value)
{
	uint64 cents = value < 0 ? -(uint64) value : (uint64) value;
	char text[32];
	char *end = text + sizeof(text);
	char *start = end;

	for (int place = -2; place <= 0 || cents > 0; place++, cents /= 10)
	{
		if (place == 0)
			*--start = '.';
		else if (place > 0 && place % 3 == 0)
			*--start = ',';
		*--start = (char) ('0' + cents % 10);
	}
	*--start = '$';
	if (value < 0)
		*--start = '-';
	json_write_string(out, start, end - start);
}

static void
write_hex(JsonWriter *out, const char *data, int bytes)
{
	hex_encode(data, bytes, json_reserve(&out->buf, 2 * bytes));
	out->buf.len += 2 * bytes;
}

static void
write_bytea(JsonWriter *out, bytea *value)
{
	write_quote(out);
	json_write_text(out, out->bare ? "\\x" : "\\\\x");
	write_hex(
		out, VARDATA_ANY(value),
		(int) Min(VARSIZE_ANY_EXHDR(value), (size_t) out->max_bytes / 2 + 1));
	write_quote(out);
}

static void
write_uuid(JsonWriter *out, const pg_uuid_t *value)
{
	static const int group_bytes[] = {4, 2, 2, 2, 6};
	const char *next = (const char *) value->data;

	write_quote(out);
	for (size_t group = 0; group < lengthof(group_bytes); group++)
	{
		if (group > 0)
			json_write_char(out, '-');
		write_hex(out, next, group_bytes[group]);
		next += group_bytes[group];
	}
	write_quote(out);
}

static void
write_datetime(JsonWriter *out, Datum value, Oid type)
{
	write_quote(out);
	json_write_time(out, value, type);
	write_quote(out);
}

static void
write_jsonb(JsonWriter *out, Jsonb *value)
{
	int start = out->buf.len;

	JsonbToCString(&out->buf, &value->root, (int) VARSIZE(value));
	json_check_written(out, start);
}

static Datum
call_pinned(JsonWriter *out, ScalarFormat *format, Datum value)
{
	int level = pin_settings(out->utc ? format->settings
									  : format->settings & ~SETTINGS_TIME_ZONE);
	Datum result = FunctionCall1(&format->function, value);

	unpin_settings(level);
	return result;
}

void
json_write_scalar(JsonWriter *out, ScalarFormat *format, Datum value)
{
	switch (format->kind)
	{
		case SCALAR_BOOL:
			json_write_text(out, DatumGetBool(value) ? "true" : "false");
			break;
		case SCALAR_INT2:
			write_integer(out, DatumGetInt16(value));
			break;
		case SCALAR_INT4:
			write_integer(out, DatumGetInt32(value));
			break;
		case SCALAR_INT8:
			write_integer(out, DatumGetInt64(value));
			break;
		case SCALAR_FLOAT4:
			write_float4(out, DatumGetFloat4(value));
			break;
		case SCALAR_FLOAT8:
			write_float8(out, DatumGetFloat8(value));
			break;
		case SCALAR_NUMERIC:
			write_numeric(out, value);
			break;
		case SCALAR_MONEY:
			write_money(out, DatumGetCash(value));
			break;
		case SCALAR_TEXT:
		{
			text *string = DatumGetTextPP(value);

			json_write_string(out, VARDATA_ANY(string),
							  VARSIZE_ANY_EXHDR(string));
			break;
		}
		case SCALAR_BYTEA:
			write_bytea(out, DatumGetByteaPP(value));
			break;
		case SCALAR_UUID:
			write_uuid(out, DatumGetUUIDP(value));
			break;
		case SCALAR_DATETIME:
			write_datetime(out, value, format->type);
			break;
		case SCALAR_JSON:
			json_write_json(out, DatumGetTextPP(value));
			break;
		case SCALAR_JSONB:
			write_jsonb(out, DatumGetJsonbP(value));
			break;
		case SCALAR_CAST:
			json_write_json(out,
							DatumGetTextPP(call_pinned(out, format, value)));
			break;
		case SCALAR_OUTPUT:
		{
			const char *string =
				DatumGetCString(call_pinned(out, format, value));

			json_write_string(out, string, strlen(string));
			break;
		}
	}
}
