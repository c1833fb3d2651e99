/*
 * table_name.h
 *	  How an event's JSON names a table.
 */
#ifndef SR_UTIL_TABLE_NAME_H
#define SR_UTIL_TABLE_NAME_H

extern char *table_name_members(const char *schema, const char *table);

#endif
