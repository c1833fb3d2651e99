/*
 * stage.h
 *	  One transaction's events for one stream, in memory and a temporary file.
 */
#ifndef SR_PUBLISH_STAGE_H
#define SR_PUBLISH_STAGE_H

#include "datatype/timestamp.h"
#include "lib/stringinfo.h"
#include "storage/fd.h"
#include "log/dedupe.h"

/* Says which note precedes each event. */
typedef enum StageKind
{
	STAGE_PLAIN,  /* none: the bytes are a batch's, ready to store */
	STAGE_IDS,	  /* a HashedId */
	STAGE_RESTORE /* a RestoreNote */
} StageKind;

typedef struct RestoreNote
{
	int64 seq;
	TimestampTz published_at;
} RestoreNote;

/* What a rollback to a savepoint restores. */
typedef struct StageTotals
{
	int64 staged_bytes; /* with notes and placeholders */
	int64 event_bytes;
	int64 events;	  /* with placeholders */
	int64 oversized;  /* placeholders, for events too large to store */
	int64 largest;	  /* event, in bytes */
	int64 duplicates; /* dropped already, and only to be counted */
	int64 local_ids;  /* ever put in the stage's set */
	bool must_fit;	  /* fail rather than drop, whatever the policy */
	RestoreNote last;
} StageTotals;

typedef struct Stage
{
	Oid relid; /* hash key */
	StageKind kind;
	StageTotals totals;
	int level; /* the latest subtransaction to have saved the totals */

	struct LocalIds *ids;
	IdCheck checked; /* what its ids have been compared with */

	/* The first file_bytes are in the file, and the rest in memory. */
	File file;
	int64 file_bytes;
	StringInfoData memory;
} Stage;

typedef struct StageCursor
{
	Stage *stage;
	int64 file_offset; /* of the end of the stage's memory */
	int offset;		   /* in that memory */

	/* The events that stage_keep has joined, in that memory too. */
	int kept_offset;
	int kept_bytes;

	/* The current event. */
	union
	{
		HashedId id;
		RestoreNote restore;
	} note;
	const char *event; /* NULL for a placeholder */
	int bytes;
} StageCursor;

extern void stage_init(Stage *stage);
extern void stage_expect(Stage *stage, int64 bytes);
extern void stage_add(Stage *stage, const void *note, const Event *event);
extern void stage_roll_back(Stage *stage, const StageTotals *totals);
extern void stage_rewind(StageCursor *cursor, Stage *stage);
extern void stage_next(StageCursor *cursor);
extern void stage_keep(StageCursor *cursor);
extern const char *stage_take_kept(StageCursor *cursor, int *bytes);
extern void stage_release(Stage *stage);
extern void stage_forget_all(void);

#endif
