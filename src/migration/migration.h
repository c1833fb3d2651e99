/*
 * migration.h
 *	  Keeping capture in step with a command, and announcing what it did.
 */
#ifndef SR_MIGRATION_MIGRATION_H
#define SR_MIGRATION_MIGRATION_H

#include "nodes/pg_list.h"

typedef struct AlteredColumn
{
	Oid relid;
	int attnum;
} AlteredColumn;

/* The lists may have repeats. */
typedef struct Command
{
	CommandId first; /* the catalogs as of this id are as they were before */
	CommandId last;	 /* of its own work, which event triggers come after */
	Oid owner;		 /* of the object that it alters by name, if it does */
	List *tables;	 /* OIDs */
	List *altered;	 /* AlteredColumn pointers */
	List *types;	 /* OIDs of those that were altered */
	List *retyped;	 /* OIDs of types whose values now read differently */
	List *filled; /* OIDs of partitions that came or went with rows in them */
	bool renamed_schema;
} Command;

extern void migration_finish(Command *command);

#endif
