/*
 * capture_table.c
 *	  capture_table and drop_capture.
 *
 * All that capture_table makes is one row trigger, with the options as its
 * arguments.  What else it takes to miss nothing follows from that trigger's
 * creation (see migration.c), and so happens in a restore as well.  It runs
 * CREATE TRIGGER as the caller could, so that event triggers and audits see it.
 */
#include "postgres.h"

#include "access/relation.h"
#include "capture/capture.h"
#include "capture/options.h"
#include "capture/shard.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "commands/event_trigger.h"
#include "commands/trigger.h"
#include "common/hashfn.h"
#include "executor/spi.h"
#include "migration/capture_table.h"
#include "migration/command.h"
#include "migration/coverage.h"
#include "migration/bookmark.h"
#include "migration/errands.h"
#include "migration/need.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/varlena.h"
#include "value/args.h"

/* The trigger that capture_table is to make or replace. */
typedef struct Wanted
{
	Oid relid;
	char *name;
	List *arguments;
} Wanted;

/* In the order of ListOption. */
static const struct
{
	int position;
	const char *name;
} list_arguments[OPTION_ABSENT] = {{4, "key"},
								   {2, "columns"},
								   {3, "exclude"},
								   {5, "headers"},
								   {9, "old_columns"}};

PG_FUNCTION_INFO_V1(sr_capture_table);
PG_FUNCTION_INFO_V1(sr_drop_capture);
PG_FUNCTION_INFO_V1(sr_trigger_options);

/* Checks the rights on a table that capture takes.  Needs no lock on it. */
void
capture_table_check(Oid relid)
{
	char kind = get_rel_relkind(relid);

	if (kind == '\0')
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("relation with OID %u does not exist", relid)));
	if ((kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE) ||
		relid_is_stream(relid))
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("cannot capture \"%s\", which is not a table",
							   get_rel_name(relid)),
						errhint("Capture the tables that store its rows.")));
	if (pg_class_aclcheck(relid, GetUserId(), ACL_TRIGGER) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(relid));
	capture_check_readable(relid);
}

/* The trigger that capture_table made, else a copy of a parent's, or NULL. */
CaptureTrigger *
capture_table_find_trigger(Oid relid, const char *stream)
{
	CaptureTrigger *found = NULL;
	ListCell *cell;

	foreach(cell, capture_triggers_of(relid, NULL))
	{
		CaptureTrigger *trigger = lfirst(cell);

		if (strcmp(trigger->trigger.tgargs[0], stream) == 0 &&
			capture_trigger_is_of_capture_table(&trigger->trigger) &&
			(found == NULL || OidIsValid(found->parent)))
			found = trigger;
	}
	return found;
}

/* The column names in an array argument. */
static List *
names_from_array(ArrayType *array, const char *argument)
{
	List *names = NIL;
	Datum *elements;
	bool *nulls;
	int count;

	deconstruct_array(array, TEXTOID, -1, false, TYPALIGN_INT, &elements,
					  &nulls, &count);
	if (count > MaxHeapAttributeNumber)
		ereport(ERROR, (errcode(ERRCODE_TOO_MANY_COLUMNS),
						errmsg("%s has more names than a table has columns",
							   argument)));
	for (int i = 0; i < count; i++)
	{
		if (nulls[i])
			ereport(ERROR,
					(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
					 errmsg("%s must not contain NULL", argument),
					 errhint("List the columns by name, as in '{id,total}'.")));
		names = lappend(names, TextDatumGetCString(elements[i]));
	}
	return names;
}

/* The arguments of capture_table, as the trigger is to have them. */
static CaptureOptions
options_from_arguments(FunctionCallInfo fcinfo)
{
	CaptureOptions options = {.stream = arg_text(fcinfo, 1, "stream"),
							  .skip_unchanged = arg_flag(fcinfo, 6),
							  .only_changed = arg_flag(fcinfo, 7),
							  .exact_text = arg_flag(fcinfo, 8)};

	if (arg_flag(fcinfo, 10))
		options.backfill_role = GetUserNameFromId(GetUserId(), false);
	for (int option = 0; option < OPTION_ABSENT; option++)
	{
		int position = list_arguments[option].position;

		options.given[option] = !PG_ARGISNULL(position);
		if (options.given[option])
			options.names[option] = names_from_array(
				PG_GETARG_ARRAYTYPE_P(position), list_arguments[option].name);
	}
	return options;
}

static void
refuse_if_excluded(const CaptureOptions *options, const char *column,
				   const char *where)
{
	if (capture_options_name(options, OPTION_EXCLUDE, column))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg(
				 "excluded column \"%s\" would be published in each event's %s",
				 column, where),
			 errhint("Name other columns as %s, or none with %s => '{}'.",
					 where, where)));
}

/*
 * After a migration, an option can list a name that no column has.  A call may
 * repeat such a name only along with all of that option's others.  Otherwise a
 * call written before a rename would end the exclusion of the renamed column.
 */
static void
keep_absent_names(CaptureOptions *options, const CaptureTrigger *own)
{
	CaptureOptions present = capture_options_read(&own->trigger);
	ListCell *cell;

	for (int option = 0; option < OPTION_ABSENT; option++)
	{
		bool whole = true;
		bool any_absent = false;

		foreach(cell, present.names[option])
		{
			whole &= capture_options_name(options, option, lfirst(cell));
			any_absent |=
				capture_options_name(&present, OPTION_ABSENT, lfirst(cell)) &&
				capture_options_name(options, option, lfirst(cell));
		}
		if (any_absent && !whole)
			return;
	}
	options->given[OPTION_ABSENT] = present.given[OPTION_ABSENT];
	options->names[OPTION_ABSENT] = present.names[OPTION_ABSENT];
}

/* Each name must be a column's, and no excluded one may be a key or header. */
static void
check_columns(Relation rel, const CaptureOptions *options)
{
	ListCell *cell;

	for (int option = 0; option < OPTION_ABSENT; option++)
	{
		foreach(cell, options->names[option])
		{
			const char *name = lfirst(cell);

			if (strlen(name) >= NAMEDATALEN ||
				(get_attnum(RelationGetRelid(rel), name) <= 0 &&
				 !capture_options_name(options, OPTION_ABSENT, name)))
				ereport(
					ERROR,
					(errcode(ERRCODE_UNDEFINED_COLUMN),
					 errmsg("column \"%s\" of relation \"%s\" does not exist",
							name, RelationGetRelationName(rel)),
					 errhint(
						 "The names in %s are taken exactly, one to an element.",
						 list_arguments[option].name)));
			if (option == OPTION_KEY || option == OPTION_HEADERS)
				refuse_if_excluded(options, name, list_arguments[option].name);
		}
	}
	foreach(cell, options->given[OPTION_KEY] ? NIL : primary_key_columns(rel))
		refuse_if_excluded(options,
						   get_attname(RelationGetRelid(rel),
									   (AttrNumber) lfirst_int(cell), false),
						   "key");
}

/* A second trigger for one stream would publish each change twice. */
static void
check_no_other_trigger(Oid relid, const char *stream, const CaptureTrigger *own)
{
	ListCell *table;
	ListCell *cell;

	foreach(table,
			own ? list_make1_oid(relid) : table_with_partitions(relid, NoLock))
	{
		foreach(cell, capture_triggers_of(lfirst_oid(table), NULL))
		{
			CaptureTrigger *other = lfirst(cell);

			if (other->trigger.tgisinternal ||
				strcmp(other->trigger.tgargs[0], stream) != 0 ||
				(own != NULL && other->trigger.tgoid == own->trigger.tgoid &&
				 !OidIsValid(own->parent)))
				continue;
			other = capture_trigger_top(other, NULL);
			ereport(
				ERROR,
				(errcode(ERRCODE_DUPLICATE_OBJECT),
				 errmsg("table \"%s\" is captured into stream \"%s\" already",
						get_rel_name(lfirst_oid(table)), stream),
				 errdetail("Trigger \"%s\" on table \"%s\" does that.",
						   other->trigger.tgname, get_rel_name(other->relid)),
				 errhint("To replace it, drop it in the same transaction.")));
		}
	}
}

/* Do the table and all its partitions have the wanted trigger, enabled? */
static bool
is_in_place(const Wanted *wanted, const char *stream)
{
	ListCell *cell;

	foreach(cell, table_with_partitions(wanted->relid, NoLock))
	{
		CaptureTrigger *found =
			capture_table_find_trigger(lfirst_oid(cell), stream);

		if (found == NULL || found->trigger.tgenabled != TRIGGER_FIRES_ALWAYS ||
			found->trigger.tgnargs != list_length(wanted->arguments))
			return false;
		for (int i = 0; i < found->trigger.tgnargs; i++)
		{
			if (strcmp(found->trigger.tgargs[i],
					   list_nth(wanted->arguments, i)) != 0)
				return false;
		}
	}
	return true;
}

/*
 * The trigger's name, which is alike in all databases with the same migrations.
 * It includes the table's, so that a captured table can be attached to another.
 */
static char *
trigger_name(Oid relid, const char *stream)
{
	char *table = get_rel_name(relid);
	char *name = psprintf("capture_%s_to_%s", table, stream);

	if (strlen(name) < NAMEDATALEN)
		return name;
	return makeObjectName("capture", table,
						  psprintf("%08x", hash_bytes((unsigned char *) name,
													  (int) strlen(name))));
}

static void
run_command(const char *sql, bool distributed)
{
	if (distributed)
	{
		shard_run_everywhere(sql);
		return;
	}
	SPI_connect();
	if (SPI_execute(sql, false, 0) != SPI_OK_UTILITY)
		elog(ERROR, "could not execute \"%s\"", sql);
	SPI_finish();
}

/* Creates or replaces the trigger.  create.c checks it like any other. */
static void
create_trigger(const Wanted *wanted, bool distributed)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	appendStringInfo(
		&sql,
		"CREATE %sTRIGGER %s AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW EXECUTE FUNCTION " EXTENSION_SCHEMA
		".capture(",
		distributed || capture_table_find_trigger(wanted->relid,
												  linitial(wanted->arguments))
			? "OR REPLACE "
			: "",
		quote_identifier(wanted->name), qualified_table_name(wanted->relid));
	foreach(cell, wanted->arguments)
		appendStringInfo(&sql, "%s%s",
						 foreach_current_index(cell) > 0 ? ", " : "",
						 quote_literal_cstr(lfirst(cell)));
	appendStringInfoChar(&sql, ')');
	run_command(sql.data, distributed);
}

/*
 * A call replaces all options.  If it was only meant to add auto_backfill, the
 * server would soon publish a secret of every row.
 */
static void
warn_of_exposure(Oid relid, const CaptureOptions *options,
				 const CaptureTrigger *own)
{
	CaptureOptions present = capture_options_read(&own->trigger);
	ListCell *cell;

	foreach(cell, present.names[OPTION_EXCLUDE])
		if (get_attnum(relid, lfirst(cell)) > 0 &&
			capture_options_cover(options, lfirst(cell)))
			ereport(
				WARNING,
				(errmsg(
					 "column \"%s\" is no longer excluded, and the server will publish it for every row",
					 (char *) lfirst(cell)),
				 errhint(
					 "A call of capture_table replaces all options, so repeat those that are to stay.")));
}

/* Locks the table, checks the options, and returns whether there is work. */
static bool
needs_trigger(Wanted *wanted, CaptureOptions options, LOCKMODE lock)
{
	Relation rel = relation_open(wanted->relid, lock);
	CaptureTrigger *own =
		capture_table_find_trigger(wanted->relid, options.stream);

	if (own != NULL)
		keep_absent_names(&options, own);
	check_columns(rel, &options);
	if (own != NULL && options.backfill_role != NULL && lock != AccessShareLock)
		warn_of_exposure(wanted->relid, &options, own);
	check_no_other_trigger(wanted->relid, options.stream, own);
	wanted->name =
		own ? own->trigger.tgname : trigger_name(wanted->relid, options.stream);
	wanted->arguments = capture_options_write(&options);
	relation_close(rel, lock == AccessShareLock ? lock : NoLock);
	return !is_in_place(wanted, options.stream);
}

/*
 * This server remembers the capture of a distributed table as that of any, to
 * tell when it has ended.  Its trigger gets its dependency only now, since that
 * would keep it from being copied.  Shards that have backfills by the server
 * load themselves whenever their capture begins.
 */
static void
capture_shards(Wanted *wanted, const CaptureOptions *options, Feed feed)
{
	bool interrupted =
		capture_table_find_trigger(feed.table, options->stream) != NULL &&
		!shard_all_are_captured(feed.table, options);
	Oid trigger;

	/* The trigger stays as it is found. */
	LockRelationOid(feed.table, AccessShareLock);
	if (needs_trigger(wanted, *options, AccessShareLock) || interrupted)
	{
		needs_trigger(wanted, *options, ShareRowExclusiveLock);
		create_trigger(wanted, true);
		CommandCounterIncrement();
	}
	trigger =
		capture_table_find_trigger(feed.table, options->stream)->trigger.tgoid;
	if (!capture_trigger_depends_on(trigger, feed.stream))
		capture_trigger_depend_on(trigger, feed.stream);
	CommandCounterIncrement();
	interrupted |= feed_begin(feed);
	feed_confirm_name(feed);
	if (interrupted && options->backfill_role == NULL)
		feed_note_missed_rows(feed, "capture was interrupted");
}

/* A call that changes nothing takes no lock that would stop a writer. */
Datum
sr_capture_table(PG_FUNCTION_ARGS)
{
	CaptureOptions options = options_from_arguments(fcinfo);
	Wanted wanted;
	Feed feed;
	bool was_automatic;

	arg_require(fcinfo, 0, "table");
	PreventCommandIfReadOnly("capture_table()");
	feed.table = wanted.relid = PG_GETARG_OID(0);
	capture_table_check(feed.table);
	feed.stream = stream_lookup(options.stream, STREAM_PUBLISH, false);
	options.distributed = shard_publisher(feed.table, &options);
	if (options.distributed != NULL)
	{
		capture_shards(&wanted, &options, feed);
		PG_RETURN_VOID();
	}
	options.managed = true;
	coverage_require(feed.table, options.stream);

	was_automatic = feed_backfill_role(feed) != NULL;
	if (needs_trigger(&wanted, options, AccessShareLock) &&
		needs_trigger(&wanted, options, ShareRowExclusiveLock))
		create_trigger(&wanted, false);
	feed_confirm_name(feed);
	if (options.backfill_role != NULL && !was_automatic &&
		!bookmark_has_been_whole(feed))
		feed_note_missed_rows(feed, CAUSE_UNLOADED);
	else if (options.backfill_role != NULL && need_first(feed, &(Need){0}))
		errands_add_at_commit(feed);
	PG_RETURN_VOID();
}

/* A shard may have lost its copy of a trigger. */
static char *
drop_command(const CaptureTrigger *trigger)
{
	return psprintf(
		"DROP TRIGGER %s%s ON %s",
		capture_trigger_is_distributed(&trigger->trigger) ? "IF EXISTS " : "",
		quote_identifier(trigger->trigger.tgname),
		qualified_table_name(trigger->relid));
}

/*
 * DROP TRIGGER is for the table's owner alone.  For another who may end the
 * capture, this does what that command would, with its event triggers.
 */
static void
drop_for_another(void *arg)
{
	const CaptureTrigger *trigger = arg;
	Node *command =
		linitial_node(RawStmt, pg_parse_query(drop_command(trigger)))->stmt;
	bool collecting = EventTriggerBeginCompleteQuery();
	ObjectAddress address;

	ObjectAddressSet(address, TriggerRelationId, trigger->trigger.tgoid);
	PG_TRY();
	{
		EventTriggerDDLCommandStart(command);
		performDeletion(&address, DROP_RESTRICT, 0);
		EventTriggerSQLDrop(command);
		EventTriggerDDLCommandEnd(command);
	}
	PG_FINALLY();
	{
		if (collecting)
			EventTriggerEndCompleteQuery();
	}
	PG_END_TRY();
}

/* The table's owner may end its capture, and so may whoever could begin it. */
static void
check_may_drop(Oid relid, const char *stream)
{
	if (OidIsValid(relid) && compat_owns_relation(relid, GetUserId()))
		return;
	if (OidIsValid(relid))
		capture_table_check(relid);
	stream_lookup(stream, STREAM_PUBLISH, true);
}

/*
 * Returns whether the table, or one of that name, was captured.  The capture is
 * forgotten first, so that the loss of its trigger raises no alert.
 */
static bool
end_capture(Feed feed, const char *stream, const char *name)
{
	CaptureTrigger *trigger = NULL;
	bool remembered;
	bool distributed;

	if (OidIsValid(feed.table) &&
		capture_table_find_trigger(feed.table, stream) != NULL)
	{
		LockRelationOid(feed.table, AccessExclusiveLock);
		trigger = capture_table_find_trigger(feed.table, stream);
	}
	remembered = feed_forget(feed, name);
	if (trigger == NULL)
		return remembered;
	distributed = capture_trigger_is_distributed(&trigger->trigger);
	if (distributed || compat_owns_relation(feed.table, GetUserId()))
		run_command(drop_command(trigger), distributed);
	else
		command_run(drop_for_another, trigger, NULL);
	return true;
}

/* Takes a regclass, or a name, which may be that of a table that is gone. */
Datum
sr_drop_capture(PG_FUNCTION_ARGS)
{
	char *stream = arg_text(fcinfo, 1, "stream");
	char *name = NULL;
	Feed feed;

	arg_require(fcinfo, 0, "table");
	PreventCommandIfReadOnly("drop_capture()");
	if (get_fn_expr_argtype(fcinfo->flinfo, 0) == REGCLASSOID)
		feed.table = PG_GETARG_OID(0);
	else
	{
		name = arg_text(fcinfo, 0, "table");
		feed.table =
			RangeVarGetRelid(makeRangeVarFromNameList(
								 textToQualifiedNameList(PG_GETARG_TEXT_PP(0))),
							 NoLock, true);
	}
	if (get_rel_name(feed.table) != NULL)
		name = qualified_table_name(feed.table);
	else
		feed.table = InvalidOid;

	check_may_drop(feed.table, stream);
	feed.stream = stream_lookup(stream, STREAM_CAPTURE, true);
	PG_RETURN_BOOL(end_capture(feed, stream, name));
}

/* A list of names as an array, or NULL if the option is not given. */
static void
result_names(Output *result, const CaptureOptions *options, ListOption option)
{
	ArrayBuildState *names =
		initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach(cell, options->names[option])
		accumArrayResult(names, CStringGetTextDatum(lfirst(cell)), false,
						 TEXTOID, CurrentMemoryContext);
	result_add(result, makeArrayResult(names, CurrentMemoryContext),
			   options->given[option]);
}

/* For the view captures.  It checks no rights, since pg_trigger is public. */
Datum
sr_trigger_options(PG_FUNCTION_ARGS)
{
	CaptureTrigger *trigger = capture_trigger_fetch(PG_GETARG_OID(0), NULL);
	CaptureOptions options;
	Output result;

	if (trigger == NULL)
		PG_RETURN_NULL();
	options = capture_options_read(&trigger->trigger);
	result_begin_row(&result, fcinfo);
	result_add(
		&result,
		BoolGetDatum(capture_trigger_is_of_capture_table(&trigger->trigger)),
		true);
	for (int option = 0; option < OPTION_ABSENT; option++)
		result_names(&result, &options, option);
	result_add(&result, BoolGetDatum(options.skip_unchanged), true);
	result_add(&result, BoolGetDatum(options.only_changed), true);
	result_add(&result, BoolGetDatum(options.exact_text), true);
	result_text(&result, options.backfill_role);
	result_text(&result, options.stream);
	result_text(&result, options.distributed);
	return result_end_row(&result);
}
