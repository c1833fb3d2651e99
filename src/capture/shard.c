/*
 * shard.c
 *	  Capturing a table that is one shard of a table spread over servers.
 *
 * Each shard is captured as a table is, into its own server's stream.  Its
 * trigger's options say which shard it is and which rows it has, so its events
 * need nothing else to name the whole table and their part of it.
 *
 * The whole table has no rows, and its trigger does nothing.  It is there to be
 * copied to each shard, also to one that is made later on another server.  The
 * functions in sql/install/78_citus.sql, which alone know how tables are
 * spread, give each copy its options as it is created.
 */
#include "postgres.h"

#include "capture/catalog.h"
#include "capture/shard.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "parser/parse_func.h"
#include "util/extension.h"
#include "util/table_name.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/json.h"

/* A longer name may have had its middle replaced by a hash. */
#define MAX_SHARD_NAME_BYTES 59

static bool in_own_command;

/*
 * What events call a captured table, or a partition of one.  A shard's name is
 * its table's, an underscore and a number.
 */
const char *
shard_table_name(const CaptureOptions *options, const char *table)
{
	const char *suffix = options->shard ? strrchr(table, '_') : NULL;

	if (suffix != NULL && strlen(table) > MAX_SHARD_NAME_BYTES)
		ereport(
			ERROR,
			(errcode(ERRCODE_NAME_TOO_LONG),
			 errmsg(
				 "the name of shard \"%s\" is too long to tell its table's name",
				 table),
			 errhint("Give the table a name of at most %d bytes.",
					 MAX_SHARD_NAME_BYTES - (int) strlen(suffix))));
	return suffix ? pnstrdup(table, suffix - table) : table;
}

/* As table_name_members, with that name. */
char *
shard_table_members(const CaptureOptions *options, const char *schema,
					const char *table)
{
	return table_name_members(schema, shard_table_name(options, table));
}

/* The last member of every event, after a comma; or nothing. */
char *
shard_member(const CaptureOptions *options)
{
	return options->shard ? psprintf(",\"shard\":%s", options->shard) : "";
}

/*
 * The SQL that the shard's rows meet, or NULL if it has all.  The hash of a
 * record of one column is that of the column, whatever its type.
 */
char *
shard_rows(const CaptureOptions *options)
{
	if (options->shard_column == NULL || options->shard_hashes == NULL)
		return NULL;
	return psprintf("hash_record(ROW(%s)) BETWEEN %s",
					quote_identifier(options->shard_column),
					options->shard_hashes);
}

/* A condition within a shard's rows.  Either may be NULL, for every row. */
char *
shard_narrow(const char *rows, const char *condition)
{
	if (rows == NULL || condition == NULL)
		return unconstify(char *, rows ? rows : condition);

	/* A user's condition may end in a comment. */
	return psprintf("%s AND (%s\n)", rows, condition);
}

/* The member "condition" after a comma; for NULL, nothing. */
char *
condition_member(const char *condition)
{
	StringInfoData member;

	initStringInfo(&member);
	if (condition != NULL)
	{
		appendStringInfoString(&member, ",\"condition\":");
		escape_json(&member, condition);
	}
	return member.data;
}

/* With keep, a shard that is here stays until this transaction has ended. */
ShardPlace
shard_place(const CaptureOptions *options, bool keep)
{
	char *place;

	if (options->shard == NULL)
		return SHARD_HERE;
	place = extension_ask("shard_place",
						  (Texts){options->shard, keep ? "t" : "f"}, true);
	return strcmp(place, "here") == 0	  ? SHARD_HERE
		   : strcmp(place, "moving") == 0 ? SHARD_MOVING
										  : SHARD_ELSEWHERE;
}

/*
 * For capture_table: the value of the option "distributed", or NULL for a table
 * that keeps its own rows.
 */
char *
shard_publisher(Oid relid, const CaptureOptions *options)
{
	return extension_ask(
		"publishing_node",
		(Texts){psprintf("%u", relid), options->stream, options->backfill_role},
		false);
}

/* Does every shard that is to publish such a table's rows have its trigger? */
bool
shard_all_are_captured(Oid relid, const CaptureOptions *options)
{
	return extension_ask("shards_are_captured",
						 (Texts){psprintf("%u", relid), options->stream},
						 false)[0] == 't';
}

/* Creates or drops a trigger of such a table, with the copies on its shards. */
void
shard_run_everywhere(const char *command)
{
	in_own_command = true;
	PG_TRY();
	{
		extension_ask("run_trigger_command", (Texts){command}, false);
	}
	PG_FINALLY();
	{
		in_own_command = false;
	}
	PG_END_TRY();
}

/* String nodes as the text of an array. */
static char *
array_text(List *strings)
{
	ArrayBuildState *array =
		initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach(cell, strings)
		accumArrayResult(array, CStringGetTextDatum(strVal(lfirst(cell))),
						 false, TEXTOID, CurrentMemoryContext);
	return OidOutputFunctionCall(F_ARRAY_OUT,
								 makeArrayResult(array, CurrentMemoryContext));
}

/* The reverse. */
static List *
array_strings(char *literal)
{
	ArrayIterator array =
		array_create_iterator(DatumGetArrayTypeP(OidInputFunctionCall(
								  F_ARRAY_IN, literal, TEXTOID, -1)),
							  0, NULL);
	List *strings = NIL;
	Datum value;
	bool isnull;

	while (array_iterate(array, &value, &isnull))
		strings = lappend(strings, makeString(TextDatumGetCString(value)));
	return strings;
}

/*
 * Gives a capture trigger that is about to be created the options for its
 * table's part.  Returns what the server is to run.
 */
PlannedStmt *
shard_place_trigger(PlannedStmt *planned, bool top_level)
{
	const CreateTrigStmt *create = (CreateTrigStmt *) planned->utilityStmt;
	char *arguments;
	Oid relid;

	if (!IsA(create, CreateTrigStmt) || IsBinaryUpgrade ||
		create->args == NIL ||
		strcmp(strVal(llast(create->funcname)), "capture") != 0 ||
		!OidIsValid(extension_oid()) || extension_is_outdated() ||
		LookupFuncName(create->funcname, 0, NULL, true) != capture_function() ||
		!OidIsValid(relid = RangeVarGetRelid(create->relation, NoLock, true)))
		return planned;
	arguments =
		extension_ask("place_trigger",
					  (Texts){psprintf("%u", relid), array_text(create->args),
							  top_level || in_own_command ? "t" : "f"},
					  false);
	planned = copyObject(planned);
	((CreateTrigStmt *) planned->utilityStmt)->args = array_strings(arguments);
	return planned;
}
