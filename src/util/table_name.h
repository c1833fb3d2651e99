/*
 * table_name.h
 *	  How an event's JSON names a table.
 */
#ifndef SR_UTIL_TABLE_NAME_H
#define SR_UTIL_TABLE_NAME_H

#include "nodes/pg_list.h"

extern char *table_name_members(const char *schema, const char *table);
extern char *table_name_find(List *tables, const char *members, uint32 bytes);

#endif
