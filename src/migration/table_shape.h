/*
 * table_shape.h
 *	  A table's name, columns and key, as they are or as they were.
 */
#ifndef SR_MIGRATION_TABLE_SHAPE_H
#define SR_MIGRATION_TABLE_SHAPE_H

#include "capture/options.h"
#include "catalog/pg_attribute.h"
#include "lib/stringinfo.h"
#include "util/catalog_rows.h"
#include "utils/snapshot.h"

typedef struct TableShape
{
	char *schema;
	char *name;
	Oid file;
	Oid owner;
	Snapshot snapshot; /* that it was read under */
	Oid access_method;
	bool unlogged;	   /* never a partitioned table, which has no rows */
	List *columns;	   /* Form_pg_attribute, by number, without dropped ones */
	List *defaults;	   /* Form_pg_attrdef, of generated columns too */
	List *primary_key; /* attribute numbers */
} TableShape;

/* How what events say of a table differs after a command. */
typedef struct ShapeChange
{
	bool any;				 /* the events of its rows differ */
	bool redescribed;		 /* what an ALTER says of its columns does */
	bool renamed;			 /* the table itself */
	const char *missed_rows; /* why rows changed without events, or NULL */
} ShapeChange;

/* A table with a trigger's options, at one moment. */
typedef struct CapturedShape
{
	const TableShape *table;
	CaptureOptions options;
} CapturedShape;

extern Snapshot catalogs_before(CommandId command);
extern TableShape *table_shape_read(Oid relid, Snapshot snapshot);
extern bool table_may_have_rows(Oid relid);
extern Form_pg_attribute table_shape_column(const TableShape *table,
											int attnum);
extern bool table_shape_columns_differ(const TableShape *before,
									   const TableShape *after);

extern char *captured_shape_name(const CapturedShape *shape);
extern bool captured_shape_uses(const CapturedShape *shape,
								Form_pg_attribute column);
extern ShapeChange captured_shape_compare(const CapturedShape *before,
										  const CapturedShape *after,
										  const Bitmapset *altered);
extern char *captured_shape_describe(const CapturedShape *before,
									 const CapturedShape *after,
									 const Bitmapset *altered,
									 bool rows_changed);
extern void captured_shape_describe_columns(StringInfo json,
											const CapturedShape *shape);

#endif
