/*
 * journal.h
 *	  One stream's pages in its relation.
 */
#ifndef SR_JOURNAL_H
#define SR_JOURNAL_H

#include "access/xlogdefs.h"
#include "storage/block.h"
#include "format/state.h"
#include "utils/relcache.h"

/* A dedupe id: a length byte and the id, or a digest of a longer one. */
#define DEDUPE_ID_BYTES 40

typedef struct DedupeId
{
	uint8 bytes[DEDUPE_ID_BYTES]; /* bytes[0] is 0 for no id */
} DedupeId;

typedef struct IdEntry
{
	DedupeId id;
	TransactionId xid;
	uint32 number; /* tells an entry from that of another lap */
} IdEntry;

/* What a writer knows of the file.  Under the stream's append lock. */
typedef struct Journal
{
	BlockNumber blocks;
	uint64 saved_tail_pos; /* the tail that the meta page shows */
} Journal;

extern int64 journal_id_capacity(int64 dedupe_ids);
extern void journal_plan(StateCold *cold, int64 max_bytes, int64 dedupe_ids);
extern bool journal_is_planned_for(const StateCold *cold, int64 max_bytes,
								   int64 dedupe_ids);
extern int64 journal_limit_bytes(const StateCold *cold);

extern bool journal_load(Relation rel, StreamState *state);
extern XLogRecPtr journal_open(Journal *journal, Relation rel,
							   const StreamState *state);
extern XLogRecPtr journal_save(Journal *journal, Relation rel,
							   const StreamState *state);
extern void journal_append(Journal *journal, Relation rel,
						   const StreamState *state, const StateHot *next,
						   const Batch *batch);
extern void journal_set_void(Relation rel, const StateCold *cold,
							 uint64 batch_pos);
extern bool journal_read(Relation rel, const StateCold *cold, uint64 number,
						 int offset, size_t bytes, char *out);
extern void journal_copy_pages(Journal *journal, Relation to,
							   const StreamState *state, Relation from,
							   const StateCold *from_cold);

extern void journal_write_ids(Journal *journal, Relation rel,
							  const StateCold *cold, int64 first,
							  const IdEntry *entries, int64 count);
extern void journal_read_ids(Relation rel, const StateCold *cold, int64 first,
							 IdEntry *entries, int64 count);

#endif
