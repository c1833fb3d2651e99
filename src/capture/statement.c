/*
 * statement.c
 *	  Which command made a change, and where its events belong.
 *
 * AFTER triggers fire when their statement ends, so the statements that ran
 * inside it have fired theirs first.  Command ids tell them apart.  A row
 * trigger finds the id in its tuple.  A transition table has none, and holds
 * the rows of its own statement followed by those of any cascades, which fire
 * no triggers of their own; so cascades are counted as they finish.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "capture/key_index.h"
#include "capture/statement.h"
#include "catalog/pg_inherits.h"
#include "executor/executor.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/snapmgr.h"

/* A statement of a foreign key's that has added to a transition table. */
typedef struct Cascade
{
	Oid relid;
	CmdType operation;
	Moment moment;
	int64 rows;
	Tuplestorestate *table; /* NULL until a trigger has fired for it */
} Cascade;

/* A statement that has made its changes, and is firing its AFTER triggers. */
typedef struct FinishingQuery
{
	Moment moment;
	Moment place; /* of its events among other rows' */
	List *cascades;
	MemoryContext context;
} FinishingQuery;

static FinishingQuery *innermost;
static Moment latest_captured; /* in this transaction */

/* While a trigger fires, the active snapshot is its statement's. */
Moment
moment_of_statement(void)
{
	return MomentOfCommand(ActiveSnapshotSet() ? GetActiveSnapshot()->curcid
											   : GetCurrentCommandId(false));
}

/* For a row trigger, which may be a cascade's or deferred. */
Moment
moment_of_row(const TriggerData *data)
{
	HeapTuple tuple = TRIGGER_FIRED_BY_UPDATE(data->tg_event)
						  ? data->tg_newtuple
						  : data->tg_trigtuple;
	Birth birth;

	if (!TTS_IS_BUFFERTUPLE(data->tg_trigslot))
		return moment_of_statement();
	if (TRIGGER_FIRED_BY_DELETE(data->tg_event))
		return MomentOfCommand(HeapTupleHeaderGetCmax(tuple->t_data));

	/* COPY FREEZE writes rows that seem to be older than the transaction. */
	birth = birth_of(tuple->t_data);
	return birth == BIRTH_EARLIER ? moment_of_statement()
								  : MomentOfCommand(birth - 1);
}

/* When this transaction wrote the earliest row version that the table has. */
static Birth
first_birth(Oid relid)
{
	Relation rel = table_open(relid, AccessShareLock);
	Birth first = BIRTH_UNKNOWN;

	if (rel->rd_tableam == GetHeapamTableAmRoutine())
	{
		TableScanDesc scan = compat_table_beginscan(rel, SnapshotAny);
		HeapTuple tuple;

		while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
		{
			Birth birth = birth_of(tuple->t_data);

			if (birth != BIRTH_EARLIER)
				first = Min(first, birth);
		}
		table_endscan(scan);
	}
	table_close(rel, NoLock);
	return first;
}

/*
 * Other triggers of a TRUNCATE may have written rows, before the table was
 * emptied or after.  It belongs just before the first write that has survived.
 */
Moment
moment_of_truncate(Relation rel)
{
	Birth first = BIRTH_UNKNOWN;
	ListCell *cell;

	foreach(cell, table_with_partitions(RelationGetRelid(rel), NoLock))
	{
		Birth birth = first_birth(lfirst_oid(cell));

		first = Min(first, birth);
	}
	return first == BIRTH_UNKNOWN ? MomentOfCommand(GetCurrentCommandId(false))
								  : MomentOfCommand(first - 1) - 1;
}

/*
 * The moment by which a change is sorted among other rows'.  A nested statement
 * has a higher command id than the outer one, yet readers usually need it
 * first, as when a BEFORE trigger inserts the parent of the new row.  So the
 * outer statement's changes go after all that was captured inside it.
 */
Moment
moment_for_readers(Relation rel, Moment moment)
{
	if (innermost != NULL && innermost->moment == moment)
		return innermost->place;

	/* COPY does not go through the executor. */
	if (rel->trigdesc != NULL && rel->trigdesc->trig_insert_before_row &&
		moment == moment_of_statement())
		return Max(moment, latest_captured);
	return moment;
}

/* For a statement trigger, before it reads one of its transition tables. */
void
row_commands_begin(RowCommands *commands, const TriggerData *data,
				   Tuplestorestate *rows)
{
	CmdType operation =
		TRIGGER_FIRED_BY_DELETE(data->tg_event) ? CMD_DELETE : CMD_UPDATE;
	Tuplestorestate *table =
		operation == CMD_DELETE ? data->tg_oldtable : data->tg_newtable;
	ListCell *cell;

	*commands =
		(RowCommands){moment_of_statement(), tuplestore_tuple_count(rows)};
	if (innermost == NULL || TRIGGER_FIRED_BY_INSERT(data->tg_event))
		return;

	/* Once a trigger has fired for a table, later cascades fill a new one. */
	foreach(cell, innermost->cascades)
	{
		Cascade *cascade = lfirst(cell);

		if (cascade->relid != RelationGetRelid(data->tg_relation) ||
			cascade->operation != operation ||
			(cascade->table != NULL && cascade->table != table))
			continue;
		cascade->table = table;
		commands->cascades = lappend(commands->cascades, cascade);
		commands->rows_left -= cascade->rows;
	}
}

/* The moment of the table's next row. */
Moment
row_commands_next(RowCommands *commands)
{
	if (commands->rows_left <= 0 &&
		commands->next < list_length(commands->cascades))
	{
		Cascade *cascade = list_nth(commands->cascades, commands->next++);

		commands->moment = cascade->moment;
		commands->rows_left = cascade->rows;
	}
	commands->rows_left--;
	return commands->moment;
}

/* Notes how many rows a foreign key's cascade added to a transition table. */
static void
note_cascade(QueryDesc *query)
{
	ModifyTableState *modify = (ModifyTableState *) query->planstate;
	MemoryContext caller_context;
	Cascade *cascade;

	if (innermost == NULL || !IsA(modify, ModifyTableState) ||
		modify->mt_transition_capture == NULL ||
		query->estate->es_processed == 0)
		return;
	caller_context = MemoryContextSwitchTo(innermost->context);
	cascade = palloc(sizeof(Cascade));
	*cascade = (Cascade){
		RelationGetRelid(modify->rootResultRelInfo->ri_RelationDesc),
		query->operation, MomentOfCommand(query->estate->es_output_cid),
		(int64) query->estate->es_processed};
	innermost->cascades = lappend(innermost->cascades, cascade);
	MemoryContextSwitchTo(caller_context);
}

/*
 * Fires a writing statement's AFTER triggers.  If it writes in WITH, nested
 * statements usually read what it wrote, so its changes stay ahead of theirs.
 */
static void
finish_writer(QueryDesc *query, ExecutorFinish_hook_type finish)
{
	FinishingQuery *outer = innermost;
	FinishingQuery finishing = {
		.moment = MomentOfCommand(query->estate->es_output_cid),
		.context = query->estate->es_query_cxt};

	finishing.place = query->plannedstmt->hasModifyingCTE
						  ? finishing.moment
						  : Max(finishing.moment, latest_captured);
	innermost = &finishing;
	PG_TRY();
	{
		finish(query);
	}
	PG_FINALLY();
	{
		innermost = outer;
	}
	PG_END_TRY();
}

/* Calls finish, which fires AFTER triggers unless they are deferred. */
void
statement_finish(QueryDesc *query, ExecutorFinish_hook_type finish)
{
	if (query->operation == CMD_SELECT && !query->plannedstmt->hasModifyingCTE)
		finish(query);
	else if (query->estate->es_top_eflags & EXEC_FLAG_SKIP_TRIGGERS)
	{
		finish(query);
		note_cascade(query);
	}
	else
		finish_writer(query, finish);
}

/* Called for each event, to whichever stream. */
void
statement_note_captured(Moment moment)
{
	latest_captured = Max(latest_captured, moment);
}

void
statement_end_transaction(void)
{
	latest_captured = 0;
}
