/*
 * seq_set.h
 *	  A set of rising numbers, in a few bytes for each run of them.
 */
#ifndef SR_UTIL_SEQ_SET_H
#define SR_UTIL_SEQ_SET_H

#include "lib/stringinfo.h"

typedef struct SeqSetBuilder
{
	StringInfoData bytes;
	int64 written; /* the last number of the runs in bytes */
	int64 first;   /* the run that is still growing, if this is not 0 */
	int64 last;
} SeqSetBuilder;

typedef struct SeqSetCursor
{
	const uint8 *next;
	const uint8 *end;
	int64 first; /* the current run */
	int64 last;
} SeqSetCursor;

extern void seq_set_begin(SeqSetBuilder *builder);
extern void seq_set_add(SeqSetBuilder *builder, int64 seq);
extern void seq_set_add_run(SeqSetBuilder *builder, int64 first, int64 last);
extern Datum seq_set_finish(SeqSetBuilder *builder);

extern SeqSetCursor seq_set_open(Datum set);
extern bool seq_set_next_run(SeqSetCursor *cursor);
extern bool seq_set_reach(SeqSetCursor *cursor, int64 seq);
extern int64 seq_set_count(Datum set, int64 first, int64 last);

#endif
