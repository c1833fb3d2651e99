/*
 * utility.h
 *	  What happens around each utility command.
 */
#ifndef SR_HOOKS_UTILITY_H
#define SR_HOOKS_UTILITY_H

#include "ddl/consumer_ddl.h"
#include "ddl/guard.h"
#include "transfer/replication.h"

/* What each part of the extension keeps while one command runs. */
typedef struct CommandNotes
{
	ConsumerCommand consumers;
	ReplicationCommand replication;
	StreamCommand streams;
} CommandNotes;

/*
 * Of the innermost command; NULL if none is running, or it loaded the library.
 */
extern CommandNotes *utility_notes;

#endif
