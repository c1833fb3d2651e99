/*
 * definition.h
 *	  A consumer's name, owner and settings, as kept in the system catalog.
 */
#ifndef SR_CONSUMER_DEFINITION_H
#define SR_CONSUMER_DEFINITION_H

#include "nodes/pg_list.h"
#include "storage/lock.h"
#include "utils/snapshot.h"

#define MAX_CONSUMERS 10000
#define MAX_PARTITIONS 10000
#define MAX_ATTEMPTS 1000000

/* The function that a definition's policy calls, in the internal schema. */
#define DEFINITION_FUNCTION "consumer"

typedef struct Definition
{
	Oid id; /* of its policy; invalid until it is stored */
	Oid stream;
	char name[NAMEDATALEN];
	Oid owner;
	Oid dead_letter; /* these two may be invalid */
	Oid handler;

	/*
	 * JSON text for selection.c, or NULL.  It is in the memory context in which
	 * the definition was read, so a copy that outlives that needs its own.
	 */
	const char *filter;

	bool skip_gaps;
	bool paused;
	bool crashed;		/* paused because its handler was running in crashes */
	bool approved;		/* the stream's owner lets it hold publishers back */
	bool bury_as_owner; /* the stream's owner chose dead_letter */
	int64 partitions;	/* 0: not shared */
	int64 max_attempts;
	int64 hold_bytes; /* 0: the stream's max_bytes */
	double backoff_seconds;
	double max_backoff_seconds;
	double handler_timeout_seconds;
} Definition;

/* What a consumer's locks guard. */
typedef enum ConsumerLock
{
	LOCK_USE = -1,		  /* its position: shared by workers, else exclusive */
	LOCK_DEFINITION = -2, /* its settings */
	LOCK_BOARD = -3,	  /* its board and its steps, for one call */
	LOCK_GAPS = -4,		  /* merging its list of gaps */
	LOCK_START = -5,	  /* giving it a position when it has none */
	LOCK_REPAIR = -6,	  /* a shared one's own row, and its letters' rows */
	LOCK_COPIES = -7	  /* a whole stream's; see rows_lock_copies */
} ConsumerLock;

/* Called in the transaction that creates, alters or restores a consumer. */
extern void (*definition_on_stored)(const Definition *def, bool restored);

extern LOCKTAG definition_lock_tag(const Definition *def, int what);
extern bool definition_lock(const Definition *def, int what, LOCKMODE mode,
							bool wait);
extern void definition_unlock(const Definition *def, int what, LOCKMODE mode);

extern bool definition_is_locked(const Definition *def, int what,
								 LOCKMODE mode);
extern int definition_lock_holder(const Definition *def, int what);

extern void definition_init(Definition *def, Oid stream, const char *name,
							Oid owner);
extern void definition_set(Definition *def, const char *settings);
extern char *definition_settings(const Definition *def);

extern bool definition_find(Oid stream, const char *name, Definition *def);
extern bool definition_find_uncommitted(Oid stream, const char *name,
										Definition *def);
extern bool definition_find_by_id(Oid id, Definition *def);
extern List *definition_list(Oid stream, Snapshot snapshot);
extern List *definition_list_owned(Oid stream, Oid owner);
extern int definition_count_owned(Oid stream, Oid owner);

extern bool definition_insert(Definition *def);
extern void definition_update(const Definition *def);
extern void definition_delete(const Definition *def);

#endif
