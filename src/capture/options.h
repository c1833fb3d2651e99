/*
 * options.h
 *	  What a capture trigger asks for: its stream, its columns and its key.
 */
#ifndef SR_CAPTURE_OPTIONS_H
#define SR_CAPTURE_OPTIONS_H

#include "catalog/open.h"
#include "utils/rel.h"

/* Options that list columns, as in 'exclude=a,b'. */
typedef enum ListOption
{
	OPTION_KEY,
	OPTION_COLUMNS,
	OPTION_EXCLUDE,
	OPTION_HEADERS,
	OPTION_OLD_COLUMNS,
	OPTION_ABSENT, /* names in the others that a migration has left unused */
	LIST_OPTIONS
} ListOption;

/* Options that take no value, besides OPTION_MANAGED. */
#define OPTION_SKIP_UNCHANGED "skip_unchanged"
#define OPTION_ONLY_CHANGED "only_changed"
#define OPTION_EXACT_TEXT "exact_text"

/* A trigger's arguments, taken apart. */
typedef struct CaptureOptions
{
	char *stream;
	bool given[LIST_OPTIONS];
	List *names[LIST_OPTIONS];
	bool managed;
	bool skip_unchanged;
	bool only_changed;
	bool exact_text;
	char *backfill_role; /* NULL without auto_backfill */

	/* These are NULL but on a distributed table or a shard; see shard.c. */
	char *distributed; /* the trigger only stands for those of the shards */
	char *shard;
	char *shard_column;
	char *shard_hashes; /* the ends of a range, as after BETWEEN */
} CaptureOptions;

/* What those come to on one table. */
typedef struct CaptureDefinition
{
	CaptureOptions options;
	List *columns;	   /* attribute numbers, in the order of events' members */
	List *key;		   /* attribute numbers, in the key's order */
	List *headers;	   /* attribute numbers */
	List *old_columns; /* those that old_columns= names */
	List *excluded;	   /* attribute numbers that exclude= names */
	List *lineage; /* OIDs, from this table up to the one that events name */
} CaptureDefinition;

extern CaptureOptions capture_options_read(const Trigger *trigger);
extern List *capture_options_write(const CaptureOptions *options);
extern bool capture_options_name(const CaptureOptions *options,
								 ListOption option, const char *column);
extern bool capture_options_cover(const CaptureOptions *options,
								  const char *column);
extern bool capture_options_drop_broken_key(CaptureOptions *options, Oid relid);
extern void capture_definition_read(CaptureDefinition *definition, Relation rel,
									const Trigger *trigger);
extern void capture_check_payload_type(const Stream *stream);
extern List *primary_key_columns(Relation rel);
extern List *capture_default_key(const CaptureOptions *options,
								 List *primary_key, List *excluded);

#endif
