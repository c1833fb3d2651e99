/*
 * mend_trigger.c
 *	  Keeping a capture trigger as it was meant, through a migration.
 *
 * Options name their columns, since a dump keeps names and not numbers.  The
 * server does not know that, so a rename or a drop is carried over here, at
 * once: an event trigger may write to the table before the command is over.
 *
 * A column's type is often changed by putting a new column in its place, and
 * nothing says which column is the successor but the name.  So columns=,
 * exclude= and headers= follow a column to its new name, and keep the old name
 * too.  While no column has that, absent= lists it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "capture/truncate.h"
#include "catalog/indexing.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "migration/mend_trigger.h"
#include "migration/table_shape.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

/* Makes an option list the name, or not list it. */
static void
set_listed(CaptureOptions *options, ListOption option, char *name, bool listed)
{
	List **names = &options->names[option];
	ListCell *cell;

	foreach(cell, *names)
	{
		if (!listed && strcmp(lfirst(cell), name) == 0)
			*names = foreach_delete_current(*names, cell);
	}
	if (listed && !capture_options_name(options, option, name))
		*names = lappend(*names, name);
	if (option == OPTION_ABSENT)
		options->given[option] = *names != NIL;
}

/*
 * A rename may bring an excluded column to the name of a header, or a header or
 * a part of the key to an excluded name.  The exclusion then prevails.
 */
static void
follow_rename(CaptureOptions *options, char *old, char *new)
{
	bool was_header = capture_options_name(options, OPTION_HEADERS, old);
	bool was_excluded = capture_options_name(options, OPTION_EXCLUDE, old);
	bool becomes_excluded =
		!was_excluded && capture_options_name(options, OPTION_EXCLUDE, new);
	ListCell *cell;

	if (was_excluded)
		set_listed(options, OPTION_EXCLUDE, new, true);
	if (capture_options_name(options, OPTION_COLUMNS, old))
		set_listed(options, OPTION_COLUMNS, new, true);
	if (capture_options_name(options, OPTION_OLD_COLUMNS, old))
		set_listed(options, OPTION_OLD_COLUMNS, new, true);
	if (was_header || was_excluded)
		set_listed(options, OPTION_HEADERS, new,
				   was_header && !becomes_excluded);
	if (becomes_excluded && capture_options_name(options, OPTION_KEY, old))
		options->given[OPTION_KEY] = false;
	foreach(cell, options->names[OPTION_KEY])
	{
		if (strcmp(lfirst(cell), old) == 0)
			lfirst(cell) = new;
	}
}

/* Arguments as pg_trigger holds them, each with its terminator. */
static Datum
packed_arguments(List *arguments)
{
	StringInfoData packed;
	ListCell *cell;

	initStringInfo(&packed);
	foreach(cell, arguments)
		appendBinaryStringInfo(&packed, lfirst(cell),
							   (int) strlen(lfirst(cell)) + 1);
	return PointerGetDatum(cstring_to_text_with_len(packed.data, packed.len));
}

/* Sets when the trigger fires, and its options. */
static void
update_trigger(const CaptureTrigger *trigger, char enabled,
			   const CaptureOptions *options)
{
	Relation catalog = table_open(TriggerRelationId, RowExclusiveLock);
	List *arguments = capture_options_write(options);
	int columns[] = {Anum_pg_trigger_tgenabled, Anum_pg_trigger_tgnargs,
					 Anum_pg_trigger_tgargs};
	Datum values[] = {CharGetDatum(enabled),
					  Int16GetDatum(list_length(arguments)),
					  packed_arguments(arguments)};
	bool nulls[lengthof(columns)] = {0};
	HeapTuple tuple =
		catalog_tuple(TriggerRelationId, trigger->trigger.tgoid, NULL);

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "could not find tuple for trigger %u",
			 trigger->trigger.tgoid);
	tuple =
		heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog),
								  lengthof(columns), columns, values, nulls);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	table_close(catalog, RowExclusiveLock);

	CacheInvalidateRelcacheByRelid(trigger->relid);
}

/* Whether any option lists the name. */
static bool
any_lists(const CaptureOptions *options, const char *name)
{
	for (int option = 0; option < OPTION_ABSENT; option++)
	{
		if (capture_options_name(options, option, name))
			return true;
	}
	return false;
}

/* A column's name, as the command that is running has left it. */
static char *
new_name_of(Oid relid, int attnum)
{
	Snapshot snapshot = catalogs_before(InvalidCommandId);
	TableShape *table = table_shape_read(relid, snapshot);

	UnregisterSnapshot(snapshot);
	return NameStr(table_shape_column(table, attnum)->attname);
}

/*
 * For the object access hook, when a column is about to be dropped or has just
 * been altered.  The caches still have its old name.
 */
void
mend_trigger_column(Oid relid, int attnum, bool dropped)
{
	List *triggers = capture_triggers_of(relid, NULL);
	char *old = get_attname(relid, (AttrNumber) attnum, true);
	char *new = NULL;
	ListCell *cell;

	if (triggers == NIL || old == NULL)
		return;
	if (!dropped)
		new = new_name_of(relid, attnum);
	if (new != NULL && strcmp(old, new) == 0)
		return;
	foreach(cell, triggers)
	{
		CaptureTrigger *trigger = lfirst(cell);
		CaptureOptions options = capture_options_read(&trigger->trigger);

		if (options.shard_column != NULL &&
			strcmp(options.shard_column, old) == 0 && new != NULL)
			options.shard_column = new;
		else if (!any_lists(&options, old))
			continue;
		if (new != NULL)
			follow_rename(&options, old, new);
		set_listed(&options, OPTION_ABSENT, old, any_lists(&options, old));
		update_trigger(trigger, trigger->trigger.tgenabled, &options);
	}
}

/*
 * For when the command is over, so that a column of the key which it has
 * dropped and added again stays in the key.
 *
 * ENABLE TRIGGER ALL, which tools run after a bulk load, would leave
 * capture_table's triggers blind to replica sessions, so whenever they are
 * enabled they fire always.  The internal ones are never disabled, since they
 * ask their row triggers.
 */
void
mend_trigger(const CaptureTrigger *trigger)
{
	CaptureOptions options = capture_options_read(&trigger->trigger);
	char enabled = trigger->trigger.tgenabled;
	List *absent = list_copy(options.names[OPTION_ABSENT]);
	bool changed = capture_options_drop_broken_key(&options, trigger->relid);
	ListCell *cell;

	foreach(cell, absent)
	{
		if (get_attnum(trigger->relid, lfirst(cell)) <= 0 &&
			any_lists(&options, lfirst(cell)))
			continue;
		set_listed(&options, OPTION_ABSENT, lfirst(cell), false);
		changed = true;
	}
	if (trigger->trigger.tgisinternal ||
		((options.managed || options.distributed != NULL) &&
		 enabled != TRIGGER_DISABLED))
		enabled = TRIGGER_FIRES_ALWAYS;
	if (changed || enabled != trigger->trigger.tgenabled)
	{
		update_trigger(trigger, enabled, &options);
		CommandCounterIncrement();
	}
	if (options.managed)
		truncate_trigger_add(trigger);
}
