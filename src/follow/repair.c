/*
 * repair.c
 *	  Keeping a capture trigger as it was meant, through a migration.
 *
 * Options name their columns, since a dump keeps names and not numbers.  The
 * server does not know that, so a rename or a drop is carried over here.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"

#include "capture/truncate.h"
#include "follow/repair.h"

/*
 * What a column is now called, or NULL if it is gone.  One that a command drops
 * and adds again is taken to be the same, so that it stays excluded.
 */
static char *
new_name_of(char *name, const TableShape *before, const TableShape *after)
{
	Form_pg_attribute old = table_shape_find(before, name);
	Form_pg_attribute column =
		old ? table_shape_column(after, old->attnum) : NULL;

	if (column != NULL)
		return NameStr(column->attname);
	return old == NULL || table_shape_find(after, name) != NULL ? name : NULL;
}

/* Brings the options up to date with the table.  Returns whether any changed.
 */
static bool
follow_columns(CaptureOptions *options, const TableShape *before,
			   const TableShape *after)
{
	bool changed = false;

	for (int option = 0; option < LIST_OPTIONS; option++)
	{
		List *names = NIL;
		ListCell *cell;

		foreach(cell, options->names[option])
		{
			char *name = new_name_of(lfirst(cell), before, after);

			changed |= name == NULL || strcmp(name, lfirst(cell)) != 0;
			if (name != NULL)
				names = lappend(names, name);
		}

		/* Part of a key is no key, so the primary key takes over. */
		if (option == OPTION_KEY &&
			list_length(names) < list_length(options->names[option]))
			options->given[option] = false;
		options->names[option] = names;
	}
	return changed;
}

/* A column that later takes the name, as in a swap, will be published. */
static void
warn_of_dropped_exclusions(const CaptureTrigger *trigger,
						   const CaptureOptions *options,
						   const TableShape *before, const TableShape *after)
{
	ListCell *cell;

	if (OidIsValid(trigger->parent) || options->given[OPTION_COLUMNS])
		return;
	foreach(cell, options->names[OPTION_EXCLUDE])
	{
		if (new_name_of(lfirst(cell), before, after) == NULL)
			ereport(
				NOTICE,
				(errmsg(
					 "capture of table \"%s\" into stream \"%s\" no longer excludes the name \"%s\"",
					 after->name, options->stream, (char *) lfirst(cell)),
				 errhint(
					 "If another column takes its place, exclude that one too.")));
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

/* Sets when the trigger fires, and its arguments unless they are NIL. */
static void
update_trigger(const CaptureTrigger *trigger, char enabled, List *arguments)
{
	Relation catalog = table_open(TriggerRelationId, RowExclusiveLock);
	int columns[] = {Anum_pg_trigger_tgenabled, Anum_pg_trigger_tgnargs,
					 Anum_pg_trigger_tgargs};
	Datum values[] = {CharGetDatum(enabled),
					  Int16GetDatum(list_length(arguments)),
					  packed_arguments(arguments)};
	bool nulls[lengthof(columns)] = {0};
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_trigger_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(trigger->trigger.tgoid));
	scan = systable_beginscan(catalog, TriggerOidIndexId, true, NULL, 1, &key);
	tuple = systable_getnext(scan);
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "could not find tuple for trigger %u",
			 trigger->trigger.tgoid);
	tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(catalog),
									  arguments != NIL ? lengthof(columns) : 1,
									  columns, values, nulls);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	systable_endscan(scan);
	table_close(catalog, RowExclusiveLock);

	CacheInvalidateRelcacheByRelid(trigger->relid);
	CommandCounterIncrement();
}

/*
 * before is NULL for a table that is new.  ENABLE TRIGGER ALL, which tools run
 * after a bulk load, would leave capture_table's triggers blind to replica
 * sessions, so whenever they are enabled they fire always.  The internal ones
 * are never disabled, since they ask their row triggers.
 */
void
repair_trigger(const CaptureTrigger *trigger, const TableShape *before,
			   const TableShape *after)
{
	CaptureOptions options = capture_options_read(&trigger->trigger);
	char enabled = trigger->trigger.tgenabled;
	bool renamed = false;

	if (before != NULL)
	{
		warn_of_dropped_exclusions(trigger, &options, before, after);
		renamed = follow_columns(&options, before, after);
	}
	if (trigger->trigger.tgisinternal ||
		(options.managed && enabled != TRIGGER_DISABLED))
		enabled = TRIGGER_FIRES_ALWAYS;
	if (renamed || enabled != trigger->trigger.tgenabled)
		update_trigger(trigger, enabled,
					   renamed ? capture_options_write(&options) : NIL);
	if (options.managed)
		truncate_trigger_add(trigger);
}
