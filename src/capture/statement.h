/*
 * statement.h
 *	  Which command made a change, and where its events belong.
 */
#ifndef SR_CAPTURE_STATEMENT_H
#define SR_CAPTURE_STATEMENT_H

#include "commands/trigger.h"
#include "executor/executor.h"
#include "utils/tuplestore.h"

/*
 * A position in the transaction, made from a command id.  Commands have the
 * even numbers, so that a TRUNCATE can be put between any two.
 */
typedef int64 Moment;

#define MomentOfCommand(command) (2 * (Moment) (command) + 2)
#define CommandAtMoment(moment) ((CommandId) (((moment) -1) / 2))

/* Says of each row of a transition table, in turn, which command wrote it. */
typedef struct RowCommands
{
	Moment moment;
	int64 rows_left; /* at that moment */
	List *cascades;	 /* that wrote the rows after those */
	int next;
} RowCommands;

extern Moment moment_of_row(const TriggerData *data);
extern Moment moment_of_statement(void);
extern Moment moment_of_truncate(Relation rel);
extern Moment moment_for_readers(Relation rel, Moment moment);

extern void row_commands_begin(RowCommands *commands, const TriggerData *data,
							   Tuplestorestate *rows);
extern Moment row_commands_next(RowCommands *commands);

extern void statement_note_captured(Moment moment);
extern void statement_end_transaction(void);
extern void statement_finish(QueryDesc *query, ExecutorFinish_hook_type finish);

#endif
