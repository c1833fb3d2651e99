/*
 * table_name.c
 *	  How an event's JSON names a table.
 */
#include "postgres.h"

#include "util/table_name.h"
#include "utils/json.h"

/* The members that name a table.  Consumers' filters compare them as bytes. */
char *
table_name_members(const char *schema, const char *table)
{
	StringInfoData members;

	initStringInfo(&members);
	appendStringInfoString(&members, "\"schema\":");
	escape_json(&members, schema);
	appendStringInfoString(&members, ",\"table\":");
	escape_json(&members, table);
	return repalloc(members.data, members.len + 1);
}

/* A list's copy of such members, or NULL. */
char *
table_name_find(List *tables, const char *members, uint32 bytes)
{
	ListCell *cell;

	foreach(cell, tables)
		if (strlen(lfirst(cell)) == bytes &&
			memcmp(lfirst(cell), members, bytes) == 0)
			return lfirst(cell);
	return NULL;
}
