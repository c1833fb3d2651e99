/*
 * streams.c
 *	  The SQL functions that create, change, check and drop streams.
 *
 * Each change is made by running the command that would make it, so there is
 * one way in, through guard.c, and event triggers and audit logs see it.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/reloptions.h"
#include "access/xact.h"
#include "capture/catalog.h"
#include "catalog/namespace.h"
#include "commands/event_trigger.h"
#include "common/hashfn.h"
#include "ddl/define.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parser.h"
#include "read/verify.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "value/args.h"
#include "value/label.h"

PG_FUNCTION_INFO_V1(sr_create_stream);
PG_FUNCTION_INFO_V1(sr_alter_stream);
PG_FUNCTION_INFO_V1(sr_trim_stream);
PG_FUNCTION_INFO_V1(sr_reset_stream);
PG_FUNCTION_INFO_V1(sr_drop_stream);
PG_FUNCTION_INFO_V1(sr_verify_stream);
PG_FUNCTION_INFO_V1(sr_parse_settings);

bool define_require_budget;

/* create_stream's arguments after the name, and alter_stream's. */
static const char *const create_options[] = {"retention_seconds",
											 "max_bytes",
											 "max_events",
											 "on_full",
											 NULL,
											 "durable",
											 "max_delivery_seconds",
											 "dedupe_ids",
											 NULL,
											 "compression",
											 "max_scheduled_bytes",
											 "two_phase"};
static const char *const alter_options[] = {
	"retention_seconds",	"max_bytes",  "max_events", "on_full",
	"max_delivery_seconds", "dedupe_ids", NULL,			"compression",
	"max_scheduled_bytes",	"two_phase"};

/* The arguments that were given, as options. */
static List *
options_from_arguments(FunctionCallInfo fcinfo, const char *stream,
					   const char *const *names, int count)
{
	List *options = NIL;

	for (int i = 0; i < count; i++)
	{
		Value value = payload_argument(fcinfo, i + 1);
		Label label;

		if (names[i] == NULL || value.isnull)
			continue;

		/*
		 * The types of these arguments are float8 and int8 under other names.
		 */
		if (value.type >= FirstUnpinnedObjectId)
			value.type =
				strstr(names[i], "_seconds") != NULL ? FLOAT8OID : INT8OID;
		if (value.type == BOOLOID)
			value = (Value){CStringGetTextDatum(
								DatumGetBool(value.datum) ? "true" : "false"),
							TEXTOID};
		label = label_from_value(stream, value, names[i]);
		options = lappend(
			options,
			makeDefElem(pstrdup(names[i]),
						(Node *) makeString(pnstrdup(label.text, label.bytes)),
						-1));
	}
	return options;
}

static Node *
parse_command(const char *sql)
{
	return linitial_node(RawStmt, raw_parser(sql, RAW_PARSE_DEFAULT))->stmt;
}

static void
run_command(Node *command, const char *sql)
{
	PlannedStmt *planned = makeNode(PlannedStmt);

	planned->commandType = CMD_UTILITY;
	planned->utilityStmt = command;
	ProcessUtility(planned, sql, false, PROCESS_UTILITY_QUERY, NULL, NULL,
				   None_Receiver, NULL);
	CommandCounterIncrement();
}

static const char *
read_payload_type(FunctionCallInfo fcinfo, const char *stream)
{
	static const char *const types[] = {"json", "text", "bytea"};
	char *type = arg_text_or_null(fcinfo, 5);

	for (int i = 0; i < lengthof(types); i++)
		if (type == NULL || pg_strcasecmp(type, types[i]) == 0)
			return types[i];
	ereport(
		ERROR,
		(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
		 errmsg("invalid value \"%s\" for payload_type of stream \"%s\"", type,
				stream),
		 errhint(
			 "Choose json, text or bytea. A json stream takes jsonb values too.")));
	pg_unreachable();
}

/* The server would refuse too, without saying what to do. */
static void
require_create(Oid schema)
{
	if (!DatumGetBool(DirectFunctionCall2(has_schema_privilege_id,
										  ObjectIdGetDatum(schema),
										  CStringGetTextDatum("CREATE"))))
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("permission denied for schema %s", STREAM_SCHEMA),
			 errhint("Have its owner run GRANT CREATE ON SCHEMA %s TO %s.",
					 STREAM_SCHEMA,
					 quote_identifier(GetUserNameFromId(GetUserId(), false)))));
}

Datum
sr_create_stream(PG_FUNCTION_ARGS)
{
	char *name = arg_new_name(fcinfo, 0, "stream");
	List *options = options_from_arguments(fcinfo, name, create_options,
										   lengthof(create_options));
	Oid schema = get_namespace_oid(STREAM_SCHEMA, false);
	bool if_not_exists = arg_flag(fcinfo, 9);
	char *sql;
	CreateStmt *command;

	registry_require();
	PreventCommandIfReadOnly("create_stream");
	/* Workers that start together must not race to create it. */
	if (if_not_exists && !OidIsValid(get_relname_relid(name, schema)))
		LockDatabaseObject(
			RelationRelationId,
			hash_bytes((const unsigned char *) name, (int) strlen(name)), 1,
			ExclusiveLock);
	if (relid_is_stream(get_relname_relid(name, schema)))
	{
		ereport(
			if_not_exists ? NOTICE : ERROR,
			(errcode(ERRCODE_DUPLICATE_TABLE),
			 errmsg("stream \"%s\" already exists%s", name,
					if_not_exists ? ", skipping" : ""),
			 if_not_exists
				 ? 0
				 : errhint(
					   "Use if_not_exists => true, or stream_ring.alter_stream.")));
		PG_RETURN_VOID();
	}
	require_create(schema);
	if (define_require_budget &&
		(PG_ARGISNULL(1) || PG_ARGISNULL(2) || PG_ARGISNULL(4)))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("stream \"%s\" must declare its budget", name),
			 errdetail("stream_ring.require_declared_budget is on."),
			 errhint(
				 "Give retention_seconds, max_bytes and on_full. stream_ring.size_retention helps to choose them.")));

	sql = psprintf(
		"CREATE TABLE %s (seq pg_catalog.int8, published_at pg_catalog.timestamptz, key pg_catalog.text, "
		"payload pg_catalog.%s) USING " STREAM_ACCESS_METHOD,
		quote_qualified_identifier(STREAM_SCHEMA, name),
		read_payload_type(fcinfo, name));
	command = castNode(CreateStmt, parse_command(sql));
	command->options = options;
	if (PG_ARGISNULL(10))
		command->options =
			list_concat(options, define_default_compression(PG_ARGISNULL(6) ||
															PG_GETARG_BOOL(6)));

	/* The caller's query has no such text.  guard.c tells a dump's by this. */
	command->relation->location = -1;
	run_command((Node *) command, sql);
	PG_RETURN_VOID();
}

static List *
read_reset(FunctionCallInfo fcinfo, const char *stream)
{
	List *reset = NIL;
	Values names = {0};

	if (!PG_ARGISNULL(7))
		payload_elements(stream, payload_argument(fcinfo, 7), "reset", &names);
	for (int i = 0; i < names.count; i++)
	{
		char *name =
			names.nulls[i] ? "NULL" : TextDatumGetCString(names.datums[i]);
		int known = 0;

		while (known < lengthof(alter_options) &&
			   (alter_options[known] == NULL ||
				strcmp(name, alter_options[known]) != 0))
			known++;
		if (known == lengthof(alter_options))
			ereport(
				ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("cannot reset \"%s\" of stream \"%s\"", name, stream),
				 errhint(
					 "Name arguments of alter_stream, as in reset => '{max_events}'.")));
		reset = lappend(
			reset, makeDefElemExtended(NULL, name, NULL, DEFELEM_DROP, -1));
	}
	return reset;
}

/* Does a query or cursor of this session have the locked relation open? */
static bool
is_in_use(Oid relid)
{
	Relation rel = relation_open(relid, NoLock);
	bool in_use = rel->rd_refcnt > 1;

	relation_close(rel, NoLock);
	return in_use;
}

/*
 * The server refuses every ALTER TABLE on a relation that is in use, as it is
 * in "SELECT alter_stream('s', max_events => count(*)) FROM streams.s".  New
 * settings disturb no scan, so make the change here, between the event
 * triggers that the command would have fired.
 */
static void
alter_while_in_use(Oid relid, AlterTableStmt *command)
{
	AlterTableCmd *change = linitial_node(AlterTableCmd, command->cmds);
	bool has_triggers;

	extension_require_current();
	has_triggers = EventTriggerBeginCompleteQuery();
	PG_TRY();
	{
		EventTriggerDDLCommandStart((Node *) command);
		define_alter(command->relation->relname, (List *) change->def, NIL);
		EventTriggerAlterTableStart((Node *) command);
		EventTriggerAlterTableRelid(relid);
		EventTriggerCollectAlterTableSubcmd((Node *) change,
											InvalidObjectAddress);
		EventTriggerAlterTableEnd();
		EventTriggerDDLCommandEnd((Node *) command);
	}
	PG_FINALLY();
	{
		if (has_triggers)
			EventTriggerEndCompleteQuery();
	}
	PG_END_TRY();
}

/* Run ALTER TABLE ... SET and RESET on a stream, with these options. */
static void
run_alter(const char *name, List *set, List *reset)
{
	StringInfoData sql;
	AlterTableStmt *command = makeNode(AlterTableStmt);
	AlterTableCmd *change = makeNode(AlterTableCmd);
	ListCell *cell;

	/*
	 * This gives the errors of a missing stream or right in the words of
	 * streams.
	 */
	Oid relid = stream_lookup(name, STREAM_ALTER, false);

	/*
	 * One subcommand carries the resets too, so that the result is judged as a
	 * whole.
	 */
	change->subtype = AT_SetRelOptions;
	change->def = (Node *) list_concat_copy(set, reset);
	command->relation = makeRangeVar(STREAM_SCHEMA, pstrdup(name), -1);
	command->objtype = OBJECT_TABLE;
	command->cmds = list_make1(change);

	/* The text is what audit logs show. */
	initStringInfo(&sql);
	appendStringInfo(&sql, "ALTER TABLE %s",
					 quote_qualified_identifier(STREAM_SCHEMA, name));
	foreach(cell, (List *) change->def)
	{
		DefElem *option = lfirst_node(DefElem, cell);

		appendStringInfoString(&sql,
							   foreach_current_index(cell) > 0 ? ", " : " ");
		if (option->defaction == DEFELEM_DROP)
			appendStringInfo(&sql, "RESET (%s)", option->defname);
		else
			appendStringInfo(&sql, "SET (%s = %s)", option->defname,
							 quote_literal_cstr(strVal(option->arg)));
	}
	if (change->def == NULL)
		return;
	if (is_in_use(relid))
		alter_while_in_use(relid, command);
	else
		run_command((Node *) command, sql.data);
}

Datum
sr_alter_stream(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "stream");

	run_alter(name,
			  options_from_arguments(fcinfo, name, alter_options,
									 lengthof(alter_options)),
			  read_reset(fcinfo, name));
	PG_RETURN_VOID();
}

/*
 * Not run as a command, which could not be while a query has the stream open.
 */
Datum
sr_trim_stream(PG_FUNCTION_ARGS)
{
	arg_require(fcinfo, 1, "through_seq");
	define_trim(arg_text(fcinfo, 0, "stream"), PG_GETARG_INT64(1));
	PG_RETURN_VOID();
}

Datum
sr_reset_stream(PG_FUNCTION_ARGS)
{
	define_reset(arg_text(fcinfo, 0, "stream"));
	PG_RETURN_VOID();
}

/* The server would refuse too, and suggest a CASCADE that drop_stream lacks. */
static void
refuse_if_captured_into(const char *name)
{
	const char *first = NULL;
	ListCell *cell;

	foreach(cell, capture_triggers_of(InvalidOid, NULL))
	{
		const CaptureTrigger *capture = lfirst(cell);
		const char *table = get_rel_name(capture->relid);

		if (table != NULL && !OidIsValid(capture->parent) &&
			strcmp(capture->trigger.tgargs[0], name) == 0 &&
			capture_trigger_is_of_capture_table(&capture->trigger) &&
			(first == NULL || strcmp(table, first) < 0))
			first = table;
	}
	if (first != NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
			 errmsg(
				 "cannot drop stream \"%s\" because table \"%s\" is captured into it",
				 name, first),
			 errhint("Call stream_ring.drop_capture first.")));
}

Datum
sr_drop_stream(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 0, "stream");
	Oid relid = stream_lookup(name, STREAM_EXCLUSIVE, arg_flag(fcinfo, 1));

	if (OidIsValid(relid))
	{
		char *sql = psprintf("DROP TABLE %s",
							 quote_qualified_identifier(STREAM_SCHEMA, name));

		refuse_if_captured_into(name);
		settings_lock_row(relid);
		run_command(parse_command(sql), sql);
	}
	else
		ereport(NOTICE,
				(errmsg("stream \"%s\" does not exist, skipping", name)));
	PG_RETURN_VOID();
}

Datum
sr_verify_stream(PG_FUNCTION_ARGS)
{
	Stream stream;
	Verified verified;
	Output result;

	arg_stream(fcinfo, &stream, STREAM_READ);
	verify_stream(&stream, &verified);
	stream_close(&stream);

	result_begin_row(&result, fcinfo);
	result_int64(&result, verified.pages);
	result_int64(&result, verified.batches);
	result_int64(&result, verified.events);
	return result_end_row(&result);
}

/*
 * An option is stored as it was typed, so "on", "yes" and "true" all occur. SQL
 * learns what a stream's options mean from here.
 */
Datum
sr_parse_settings(PG_FUNCTION_ARGS)
{
	StreamSettings settings;
	Output result;

	settings_parse(PG_ARGISNULL(1) ? NIL
								   : untransformRelOptions(PG_GETARG_DATUM(1)),
				   arg_text(fcinfo, 0, "stream"), &settings);
	result_begin_row(&result, fcinfo);
	result_add(&result, Float8GetDatum(settings.retention_seconds), true);
	result_int64(&result, settings.max_bytes);
	result_nonzero(&result, settings.max_events);
	result_text(&result, full_policy_names[settings.on_full]);
	result_add(&result, BoolGetDatum(settings.durable), true);
	result_add(&result, Float8GetDatum(settings.max_delivery_seconds),
			   settings.max_delivery_seconds > 0);
	result_int64(&result, settings.dedupe_ids);
	result_text(&result, codec_names[settings.compression]);
	result_add(&result, BoolGetDatum(settings.following), true);
	result_add(&result, BoolGetDatum(settings.moved), true);
	result_int64(&result, settings.max_scheduled_bytes);
	result_add(&result, BoolGetDatum(settings.two_phase), true);
	return result_end_row(&result);
}
