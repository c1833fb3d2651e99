/*
 * plan.c
 *	  What a capture trigger works out once and keeps for every row.
 *
 * A backend keeps one plan per trigger that it has fired, until a catalog that
 * went into the plan changes.  Word of that can come at any catalog access,
 * while the plan is in use, and a cast can fire another capture trigger.  So a
 * stale plan is only retired, and is freed once no plan is in use.
 */
#include "postgres.h"

#include "capture/catalog.h"
#include "capture/options.h"
#include "capture/plan.h"
#include "capture/shard.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "row_json/row_json_settings.h"
#include "util/compat.h"
#include "util/subtransaction.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

typedef struct PlanEntry
{
	Oid trigger_oid;
	CapturePlan *plan;
} PlanEntry;

static HTAB *plans;
static MemoryContext retired_context; /* parent of every plan not in plans */
static int plans_in_use;
static uint64 invalidations;

/* Retires the plans that depend on a relation; InvalidOid means all. */
static void
relation_changed(Datum arg, Oid relid)
{
	HASH_SEQ_STATUS scan;
	PlanEntry *entry;

	invalidations++;
	hash_seq_init(&scan, plans);
	while ((entry = hash_seq_search(&scan)) != NULL)
	{
		if (OidIsValid(relid) && !list_member_oid(entry->plan->relids, relid))
			continue;
		MemoryContextSetParent(entry->plan->context, retired_context);
		hash_search(plans, &entry->trigger_oid, HASH_REMOVE, NULL);
	}
}

static void
catalog_changed(Datum arg, int cache_id, uint32 hash)
{
	relation_changed(arg, InvalidOid);
}

/* Done when a backend first fires a capture trigger. */
static void
create_cache(void)
{
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(PlanEntry)};

	retired_context = AllocSetContextCreate(
		CacheMemoryContext, "stream_ring retired plans", ALLOCSET_SMALL_SIZES);
	plans = hash_create("stream_ring capture plans", 16, &control,
						HASH_ELEM | HASH_BLOBS);

	CacheRegisterRelcacheCallback(relation_changed, (Datum) 0);
	CacheRegisterSyscacheCallback(NAMESPACEOID, catalog_changed, (Datum) 0);

	/* Which casts there are, who owns functions, and who may execute them. */
	CacheRegisterSyscacheCallback(CASTSOURCETARGET, catalog_changed, (Datum) 0);
	CacheRegisterSyscacheCallback(PROCOID, catalog_changed, (Datum) 0);
	CacheRegisterSyscacheCallback(AUTHOID, catalog_changed, (Datum) 0);
	CacheRegisterSyscacheCallback(AUTHMEMROLEMEM, catalog_changed, (Datum) 0);
}

static char *
table_members(Oid relid, const CaptureOptions *options)
{
	char *schema = get_namespace_name(get_rel_namespace(relid));
	char *table = get_rel_name(relid);

	if (schema == NULL || table == NULL)
		elog(ERROR, "cache lookup failed for relation %u", relid);
	return shard_table_members(options, schema, table);
}

/* Notes what it takes to compare and to name each captured column. */
static void
plan_columns(CapturePlan *plan, TupleDesc desc, List *attnums)
{
	ListCell *cell;

	plan->columns = palloc(list_length(attnums) * sizeof(PlanColumn));
	foreach(cell, attnums)
	{
		Form_pg_attribute column = TupleDescAttr(desc, lfirst_int(cell) - 1);
		StringInfoData name;

		initStringInfo(&name);
		escape_json(&name, NameStr(column->attname));
		plan->columns[plan->column_count++] =
			(PlanColumn){column->attnum - 1, column->attlen, column->attbyval,
						 pstrdup(name.data)};
		pfree(name.data);
	}
}

/* An index on one partition alone lets other partitions have the same key. */
static KeyGuard
key_guard_of(Relation rel, const CaptureDefinition *definition)
{
	KeyGuard guard;
	Oid index = key_index_find(rel, definition->key, &guard);

	if (guard == KEY_IMMEDIATE && list_length(definition->lineage) > 1 &&
		!get_rel_relispartition(index))
		return KEY_UNGUARDED;
	return guard;
}

/*
 * For subtransaction_attempt.  Preparing an expression evaluates its constant
 * parts, and checks the right to execute its functions.
 */
static void
prepare_expression(void *arg)
{
	VirtualColumn *column = arg;
	int level = pin_settings(SETTINGS_STYLES);

	column->expression = ExecInitExpr(expression_planner(column->source), NULL);
	unpin_settings(level);
}

/* Prepares the expressions of those columns that are not stored. */
static List *
plan_virtual_columns(Relation rel, List *attnums)
{
	List *columns = NIL;
	ListCell *cell;

	foreach(cell, attnums)
	{
		Expr *expression = compat_virtual_column(rel, lfirst_int(cell));
		VirtualColumn *column;

		if (expression == NULL)
			continue;
		column = palloc(sizeof(VirtualColumn));
		*column = (VirtualColumn){lfirst_int(cell) - 1, expression};
		subtransaction_attempt(prepare_expression, column);
		columns = lappend(columns, column);
	}
	return columns;
}

/* Checks the stream.  The trigger's dependency keeps it from being replaced. */
static void
plan_stream(CapturePlan *plan, const Trigger *trigger)
{
	Stream stream;

	stream_open(&stream, plan->stream, STREAM_CAPTURE);
	if (!capture_trigger_depends_on(trigger->tgoid, stream.relid))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "capture trigger \"%s\" is not authorized to publish to stream \"%s\"",
				 trigger->tgname, plan->stream),
			 errdetail(
				 "Its creator's rights were not checked, as happens when stream_ring is not in "
				 "shared_preload_libraries."),
			 errhint("Drop the trigger and create it again.")));
	capture_check_payload_type(&stream);
	plan->strict = stream.settings.payload_type == JSONOID;
	stream_close(&stream);
}

static bool *
column_flags(TupleDesc desc, List *attnums)
{
	bool *flags = palloc0(desc->natts * sizeof(bool));
	ListCell *cell;

	foreach(cell, attnums)
		flags[lfirst_int(cell) - 1] = true;
	return flags;
}

/* Fills in what the plan needs to write rows, in the current memory context. */
static void
plan_formats(CapturePlan *plan, Relation rel,
			 const CaptureDefinition *definition)
{
	TupleDesc desc = RelationGetDescr(rel);
	RowStyle style = definition->options.exact_text ? ROW_AS_TEXT : ROW_AS_JSON;

	plan_columns(plan, desc, definition->columns);
	plan->row =
		row_format_create(desc, definition->columns, style, &plan->relids);
	if (definition->options.given[OPTION_OLD_COLUMNS])
		plan->old_columns = column_flags(
			desc, list_union_int(definition->old_columns, definition->key));
	plan->key_attnums = list_copy(definition->key);
	plan->key =
		row_format_create(desc, definition->key, ROW_AS_KEY, &plan->relids);
	plan->header_attnums = list_copy(definition->headers);
	plan->uncaptured_headers =
		list_difference_int(definition->headers, definition->columns);
	plan->headers =
		row_format_create(desc, definition->headers, style, &plan->relids);
	plan->virtual_columns = plan_virtual_columns(
		rel,
		list_union_int(list_union_int(definition->columns, definition->key),
					   definition->headers));
}

/* The plan starts out retired, so that an error leaves nothing behind. */
static CapturePlan *
build_plan(Relation rel, const Trigger *trigger)
{
	MemoryContext context = AllocSetContextCreate(
		retired_context, "stream_ring capture plan", ALLOCSET_SMALL_SIZES);
	MemoryContext caller_context;
	CaptureDefinition definition;
	CapturePlan *plan;

	capture_definition_read(&definition, rel, trigger);
	plan = MemoryContextAllocZero(context, sizeof(CapturePlan));
	plan->context = context;
	plan->role = GetUserId();
	plan->stream = MemoryContextStrdup(context, definition.options.stream);
	plan->managed = definition.options.managed;
	plan->skip_unchanged = definition.options.skip_unchanged;
	plan->only_changed = definition.options.only_changed;
	plan->key_guard = key_guard_of(rel, &definition);

	/*
	 * Rows that share a key are told apart by their images.  An UPDATE that is
	 * skipped may store the same value anew, and must not change one.
	 */
	plan->fetches_late =
		plan->managed && (plan->only_changed || plan->old_columns != NULL) &&
		!(plan->skip_unchanged && plan->key_guard != KEY_IMMEDIATE);
	plan_stream(plan, trigger);

	caller_context = MemoryContextSwitchTo(context);
	plan->lineage = list_copy(definition.lineage);
	plan->relids = list_copy(definition.lineage);
	plan->table =
		table_members(llast_oid(definition.lineage), &definition.options);
	if (list_length(definition.lineage) > 1)
		plan->partition =
			table_members(RelationGetRelid(rel), &definition.options);
	plan->shard = shard_member(&definition.options);
	plan->shard_rows = shard_rows(&definition.options);
	plan_formats(plan, rel, &definition);
	MemoryContextSwitchTo(caller_context);

	return plan;
}

/* A statement keeps firing the trigger that it began with, even if replaced. */
static bool
trigger_is_current(Relation rel, const Trigger *trigger)
{
	for (int i = 0; rel->trigdesc != NULL && i < rel->trigdesc->numtriggers;
		 i++)
	{
		const Trigger *current = &rel->trigdesc->triggers[i];
		bool same = current->tgoid == trigger->tgoid &&
					current->tgnargs == trigger->tgnargs;

		for (int arg = 0; same && arg < trigger->tgnargs; arg++)
			same = strcmp(current->tgargs[arg], trigger->tgargs[arg]) == 0;
		if (same)
			return true;
	}
	return false;
}

/* Caches the new plan, unless the catalogs changed while it was being built. */
static CapturePlan *
build_and_keep_plan(Relation rel, const Trigger *trigger)
{
	uint64 invalidations_before = invalidations;
	CapturePlan *plan = build_plan(rel, trigger);

	if (invalidations == invalidations_before &&
		trigger_is_current(rel, trigger))
	{
		bool found;
		PlanEntry *entry =
			hash_search(plans, &trigger->tgoid, HASH_ENTER, &found);

		if (found)
			MemoryContextSetParent(entry->plan->context, retired_context);
		entry->plan = plan;
		MemoryContextSetParent(plan->context, CacheMemoryContext);
	}
	return plan;
}

/* The caller must call capture_plan_release afterwards, even after an error. */
CapturePlan *
capture_plan_acquire(Relation rel, const Trigger *trigger)
{
	PlanEntry *entry;
	CapturePlan *plan;

	if (plans == NULL)
		create_cache();
	if (plans_in_use == 0)
		MemoryContextDeleteChildren(retired_context);

	entry = hash_search(plans, &trigger->tgoid, HASH_FIND, NULL);

	/* A backfill reads each partition by the trigger of its whole table. */
	if (entry != NULL &&
		linitial_oid(entry->plan->lineage) == RelationGetRelid(rel) &&
		(entry->plan->virtual_columns == NIL ||
		 entry->plan->role == GetUserId()))
		plan = entry->plan;
	else
		plan = build_and_keep_plan(rel, trigger);
	plans_in_use++;
	return plan;
}

void
capture_plan_release(void)
{
	Assert(plans_in_use > 0);
	plans_in_use--;
}
