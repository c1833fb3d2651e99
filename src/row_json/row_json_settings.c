/*
 * row_json_settings.c
 *	  Keeping a session's settings out of the text of a value.
 *
 * Any role can choose a DateStyle that is ambiguous, or an extra_float_digits
 * that rounds.  While settings are pinned they have values that lose nothing,
 * and afterwards the session has its own again, even after an error.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "row_json/row_json_settings.h"
#include "utils/bytea.h"
#include "utils/float.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

static void
pin_setting(int *level, const char *name, const char *value)
{
	if (*level == 0)
		*level = NewGUCNestLevel();
	set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE,
					  true, 0, false);
}

/* Overrides these groups of settings.  Returns the level for unpin_settings. */
int
pin_settings(int groups)
{
	int level = 0;

	if (groups & SETTINGS_STYLES)
	{
		if (DateStyle != USE_ISO_DATES)
			pin_setting(&level, "datestyle", "ISO");
		if (IntervalStyle != INTSTYLE_POSTGRES)
			pin_setting(&level, "intervalstyle", "postgres");
		if (extra_float_digits < 1)
			pin_setting(&level, "extra_float_digits", "1");
		if (bytea_output != BYTEA_OUTPUT_HEX)
			pin_setting(&level, "bytea_output", "hex");
	}
	if (groups & SETTINGS_TIME_ZONE)
		pin_setting(&level, "timezone", "UTC");
	if (groups & SETTINGS_MONETARY)
		pin_setting(&level, "lc_monetary", "C");
	if (groups & SETTINGS_SEARCH_PATH)
		pin_setting(&level, "search_path", "pg_catalog, pg_temp");
	return level;
}

void
unpin_settings(int level)
{
	if (level != 0)
		AtEOXact_GUC(true, level);
}

/* The groups of settings that a type's output function may consult. */
int
settings_of_type(Oid type)
{
	char category;
	bool preferred;

	type = getBaseType(type);
	switch (type)
	{
		case BOOLOID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case NUMERICOID:
			return 0;
		case MONEYOID:
			return SETTINGS_MONETARY;
		case REGCLASSOID:
		case REGCOLLATIONOID:
		case REGCONFIGOID:
		case REGDICTIONARYOID:
		case REGOPERATOROID:
		case REGOPEROID:
		case REGPROCEDUREOID:
		case REGPROCOID:
		case REGTYPEOID:
			return SETTINGS_SEARCH_PATH;
	}
	if (type_is_multirange(type))
		return settings_of_type(get_multirange_range(type));
	if (type_is_range(type))
		return settings_of_type(get_range_subtype(type));
	if (type_is_array(type))
		return settings_of_type(get_element_type(type));
	if (type_is_rowtype(type))
		return SETTINGS_STYLES | SETTINGS_TIME_ZONE | SETTINGS_MONETARY |
			   SETTINGS_SEARCH_PATH;

	get_type_category_preferred(type, &category, &preferred);
	if (category == TYPCATEGORY_ENUM || category == TYPCATEGORY_STRING ||
		category == TYPCATEGORY_NETWORK)
		return 0;
	return SETTINGS_STYLES | SETTINGS_TIME_ZONE;
}
