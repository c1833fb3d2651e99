/*
 * journal_ids.h
 *	  A stream's dedupe ids in its relation.
 */
#ifndef SR_STORAGE_JOURNAL_IDS_H
#define SR_STORAGE_JOURNAL_IDS_H

#include "storage/journal.h"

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

extern void journal_write_ids(Journal *journal, Relation rel,
							  const Layout *layout, int64 first,
							  const IdEntry *entries, int64 count);
extern void journal_read_ids(Relation rel, const Layout *layout, int64 first,
							 IdEntry *entries, int64 count);
extern void journal_blank_ids(Journal *journal, Relation rel,
							  const Layout *layout);

#endif
