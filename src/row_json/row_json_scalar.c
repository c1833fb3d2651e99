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
 * install, and casts that a superuser owns and the writer may execute.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "row_json/row_json_numeric.h"
#include "row_json/row_json_scalar.h"
#include "row_json/row_json_settings.h"
#include "row_json/row_json_time.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "util/subtransaction.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/cash.h"
#include "utils/lsyscache.h"
#include "utils/uuid.h"

/* A call of a type's cast to json. */
typedef struct CastCall
{
	JsonWriter *out;
	ScalarFormat *format;
	Datum value;
	text *json;
} CastCall;

/*
 * A type's cast to json, if a superuser owns its function.  Any other cast
 * would be its owner's code running with the rights of whoever writes a row.
 */
static Oid
trusted_json_cast(Oid type)
{
	Oid function;

	if (type < FirstNormalObjectId ||
		find_coercion_pathway(JSONOID, type, COERCION_EXPLICIT, &function) !=
			COERCION_PATH_FUNC)
		return InvalidOid;
	return superuser_arg(function_owner(function)) ? function : InvalidOid;
}

/* Types that are not listed go through a cast or their output function. */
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

/* Makes a format that writes any value, even an array, in its text form. */
void
scalar_format_init_text(ScalarFormat *format, Oid type)
{
	Oid function;
	bool is_varlena;

	format->type = getBaseType(type);
	format->kind = kind_of_type(format->type);
	if (format->kind == SCALAR_TEXT || format->kind == SCALAR_BYTEA ||
		format->kind == SCALAR_UUID || format->kind == SCALAR_MONEY)
		return;

	format->kind = SCALAR_OUTPUT;
	format->settings = settings_of_type(format->type);
	getTypeOutputInfo(format->type, &function, &is_varlena);
	fmgr_info(function, &format->output);
}

/* The format lives as long as the current memory context. */
void
scalar_format_init(ScalarFormat *format, Oid base_type)
{
	Oid cast;

	format->type = base_type;
	format->kind = kind_of_type(base_type);
	if (format->kind != SCALAR_OUTPUT)
		return;

	scalar_format_init_text(format, base_type);
	cast = trusted_json_cast(base_type);
	if (OidIsValid(cast))
	{
		format->kind = SCALAR_CAST;
		format->settings |= SETTINGS_STYLES | SETTINGS_TIME_ZONE;
		fmgr_info(cast, &format->cast);
	}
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
write_float(JsonWriter *out, float8 value, bool is_float4)
{
	char number[DOUBLE_SHORTEST_DECIMAL_LEN + 1];
	int bytes = is_float4
					? float_to_shortest_decimal_buf((float4) value, number)
					: double_to_shortest_decimal_buf(value, number);

	if (isfinite(value))
		json_write_bytes(out, number, bytes);
	else
		json_write_string(out, number, bytes);
}

/* As in the C locale.  Setting lc_monetary would reload a locale each time. */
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
write_bytea(JsonWriter *out, bytea *value)
{
	int bytes =
		(int) Min(VARSIZE_ANY_EXHDR(value), (size_t) out->max_bytes / 2 + 1);

	write_quote(out);
	json_write_text(out, out->bare ? "\\x" : "\\\\x");
	hex_encode(VARDATA_ANY(value), bytes, json_reserve(&out->buf, 2 * bytes));
	out->buf.len += 2 * bytes;
	write_quote(out);
}

static void
write_uuid(JsonWriter *out, const pg_uuid_t *value)
{
	static const char digits[] = "0123456789abcdef";
	static const uint8 places[UUID_LEN] = {0,  2,  4,  6,  9,  11, 14, 16,
										   19, 21, 24, 26, 28, 30, 32, 34};
	char text[2 * UUID_LEN + 4];

	memset(text, '-', sizeof(text));
	for (int i = 0; i < UUID_LEN; i++)
	{
		text[places[i]] = digits[value->data[i] >> 4];
		text[places[i] + 1] = digits[value->data[i] & 15];
	}
	write_quote(out);
	json_write_bytes(out, text, sizeof(text));
	write_quote(out);
}

/* Calls a cast or an output function under settings that lose no detail. */
static Datum
call_pinned(JsonWriter *out, ScalarFormat *format, FmgrInfo *function,
			Datum value)
{
	int level = pin_settings(out->utc ? format->settings
									  : format->settings & ~SETTINGS_TIME_ZONE);
	Datum result = FunctionCall1(function, value);

	unpin_settings(level);
	return result;
}

/* Writes the value's text form as a string. */
static void
write_output(JsonWriter *out, ScalarFormat *format, Datum value)
{
	const char *string =
		DatumGetCString(call_pinned(out, format, &format->output, value));

	json_write_string(out, string, strlen(string));
}

/* For subtransaction_attempt. */
static void
run_cast(void *arg)
{
	CastCall *call = arg;

	InvokeFunctionExecuteHook(call->format->cast.fn_oid);
	call->json = DatumGetTextPP(
		call_pinned(call->out, call->format, &call->format->cast, call->value));
}

/*
 * A cast may fail, as PostGIS's does on a curve.  One written in C can also
 * return what is not JSON, such as a bare NaN.  A format outlasts SET ROLE and
 * REVOKE, so the right to the cast is checked at each call, as to_json does.  A
 * row must have one key whoever writes it, so there the right is PUBLIC's.
 */
static void
write_cast(JsonWriter *out, ScalarFormat *format, Datum value)
{
	CastCall call = {out, format, value};

	if (compat_function_aclcheck(format->cast.fn_oid,
								 out->utc ? ACL_ID_PUBLIC : GetUserId(),
								 ACL_EXECUTE) == ACLCHECK_OK &&
		subtransaction_attempt(run_cast, &call) &&
		json_accepts(VARDATA_ANY(call.json), VARSIZE_ANY_EXHDR(call.json), 0))
		json_write_json(out, call.json);
	else
	{
		write_output(out, format, value);
		out->cast_failed = true;
	}
}

/* Writes a value that is not null. */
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
			write_float(out, DatumGetFloat4(value), true);
			break;
		case SCALAR_FLOAT8:
			write_float(out, DatumGetFloat8(value), false);
			break;
		case SCALAR_NUMERIC:
			json_write_numeric(out, PG_DETOAST_DATUM_PACKED(value), false);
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
			write_quote(out);
			json_write_time(out, value, format->type);
			write_quote(out);
			break;
		case SCALAR_JSON:
			json_write_json(out, DatumGetTextPP(value));
			break;
		case SCALAR_JSONB:
			json_write_jsonb(out, &DatumGetJsonbP(value)->root, false);
			break;
		case SCALAR_CAST:
			write_cast(out, format, value);
			break;
		case SCALAR_OUTPUT:
			write_output(out, format, value);
			break;
	}
}
