/*
 * row_json_key.c
 *	  One spelling for values that a key takes to be equal.
 *
 * A stream compares keys as bytes, and a table does not: 1.0 and 1.00 are one
 * primary key.  If they were two keys in the stream, two workers could hold
 * the events of one row at once.  So such values are written in a common form.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "row_json/row_json_key.h"
#include "row_json/row_json_numeric.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/formatting.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

/* Carrying days into months cannot overflow an interval shorter than this. */
#define MAX_JUSTIFIED_MONTHS 2000000000

/* citext belongs to an extension, so it has no fixed OID. */
static bool
is_citext(Oid type)
{
	Form_pg_type form = catalog_cached_row(TYPEOID, type);

	if (form == NULL)
		elog(ERROR, "cache lookup failed for type %u", type);
	return form->typtype == TYPTYPE_BASE && form->typlen == -1 &&
		   strcmp(NameStr(form->typname), "citext") == 0;
}

/* With a typmod, equal numerics and chars are padded alike already. */
static KeySpelling
spelling_of(Oid type, int32 typmod, Oid collation)
{
	if (OidIsValid(collation) && !get_collation_isdeterministic(collation))
		return SPELL_HASH;
	if (type_is_multirange(type))
		type = get_multirange_range(type);
	if (type_is_range(type))
	{
		Oid subtype = getBaseType(get_range_subtype(type));

		if (subtype == NUMERICOID)
			return SPELL_TRIMMED;
		if (spelling_of(subtype, -1, get_range_collation(type)) != SPELL_AS_IS)
			return SPELL_HASH;
	}

	switch (type)
	{
		case NUMERICOID:
			return typmod < 0 ? SPELL_TRIMMED : SPELL_AS_IS;
		case BPCHAROID:
			return typmod < 0 ? SPELL_UNPADDED : SPELL_AS_IS;
		case FLOAT4OID:
		case FLOAT8OID:
			return SPELL_UNSIGNED_ZERO;
		case INTERVALOID:
			return SPELL_JUSTIFIED;
		case JSONBOID:
			return SPELL_JSONB;
		default:
			return is_citext(type) ? SPELL_LOWER : SPELL_AS_IS;
	}
}

/* Completes a format that scalar_format_init has made, for use in a key. */
void
key_spelling_init(ScalarFormat *format, int32 typmod, Oid collation)
{
	format->spelling = spelling_of(format->type, typmod, collation);
	format->collation = collation;
	if (format->spelling == SPELL_HASH &&
		!OidIsValid(
			lookup_type_cache(format->type, TYPECACHE_HASH_EXTENDED_PROC)
				->hash_extended_proc))
		format->spelling = SPELL_AS_IS;
}

/* Writes a hash, for values with no common form, as under some collations. */
static void
write_hash(JsonWriter *out, ScalarFormat *format, Datum value)
{
	TypeCacheEntry *type =
		lookup_type_cache(format->type, TYPECACHE_HASH_EXTENDED_PROC_FINFO);
	Datum hash = FunctionCall2Coll(&type->hash_extended_proc_finfo,
								   format->collation, value, Int64GetDatum(0));
	char text[20];

	json_write_string(out, text,
					  snprintf(text, sizeof(text), "#%016llx",
							   (unsigned long long) DatumGetUInt64(hash)));
}

/* The value that stands for all those equal to this one. */
static Datum
common_value(const ScalarFormat *format, Datum value)
{
	switch (format->spelling)
	{
		case SPELL_UNPADDED:
			return DirectFunctionCall1(rtrim1, value);
		case SPELL_LOWER:
			return DirectFunctionCall1Coll(lower, DEFAULT_COLLATION_OID, value);
		case SPELL_UNSIGNED_ZERO:
			if (format->type == FLOAT4OID)
				return DatumGetFloat4(value) == 0 ? Float4GetDatum(0) : value;
			return DatumGetFloat8(value) == 0 ? Float8GetDatum(0) : value;
		case SPELL_JUSTIFIED:
			if (llabs(DatumGetIntervalP(value)->month) > MAX_JUSTIFIED_MONTHS)
				return value;
			return DirectFunctionCall1(interval_justify_interval, value);
		default:
			return value;
	}
}

/* As json_write_scalar, in the spelling that key_spelling_init has chosen. */
void
json_write_key_scalar(JsonWriter *out, ScalarFormat *format, Datum value)
{
	int start = out->buf.len;

	if (format->spelling == SPELL_HASH)
		write_hash(out, format, value);
	else if (format->spelling == SPELL_JSONB)
		json_write_jsonb(out, &DatumGetJsonbP(value)->root, true);
	else
		json_write_scalar(out, format, common_value(format, value));
	if (format->spelling == SPELL_TRIMMED)
		json_trim_fractions(out, start);
}
