/*
 * dedupe.h
 *	  The window of recent dedupe ids.
 */
#ifndef SR_STREAM_DEDUPE_H
#define SR_STREAM_DEDUPE_H

#include "storage/id_index.h"
#include "stream/stream.h"
#include "utils/snapshot.h"

/* The ids of one transaction, in order.  Both functions take arg. */
typedef struct IdSource
{
	void (*rewind)(void *arg);
	bool (*next)(void *arg, HashedId *id);
	void *arg;

	/* Entries before this number have been compared with every id already. */
	int64 checked;
	bool preparing; /* the transaction is being prepared */
} IdSource;

/* What came of claiming them. */
typedef struct IdClaim
{
	int64 repeats;
	uint8 *repeated; /* a bit for each id, zeroed by the caller */
	int64 first;	 /* the others got the entries from first to before end */
	int64 end;
} IdClaim;

/* A pass over the ids that were in the window when a snapshot was taken. */
typedef struct IdExport
{
	Snapshot snapshot;
	int64 next;
	int64 end;
	bool incomplete; /* later ids may have overwritten some of them */
} IdExport;

extern int64 dedupe_find_seen(Stream *stream, const HashedId *ids, int count,
							  bool *seen);
extern void dedupe_claim(Stream *stream, IdSource *source, IdClaim *claim);
extern void dedupe_give_back(Stream *stream, const IdClaim *claim, int64 count);
extern void dedupe_export_begin(Stream *stream, Snapshot snapshot,
								IdExport *export);
extern int dedupe_export(Stream *stream, IdExport *export, DedupeId *ids,
						 int most);
extern void dedupe_import(Stream *stream, const DedupeId *ids, int count);
extern void dedupe_forget_all(Stream *stream);

/* For this folder alone, under the append lock. */
extern void dedupe_settle(Stream *stream);
extern void dedupe_relocate(Stream *stream, int64 dedupe_ids);
extern TransactionId dedupe_oldest_xid(Stream *stream, TransactionId horizon);

#endif
