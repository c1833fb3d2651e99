/*
 * append.h
 *	  Numbering and storing one transaction's batches in one stream.
 */
#ifndef SR_LOG_APPEND_H
#define SR_LOG_APPEND_H

#include "datatype/timestamp.h"
#include "log/stream.h"
#include "storage/buffile.h"

/* A batch that lacks only its place: its header has no number, time or id yet.
 */
typedef struct CutBatch
{
	BatchHeader header; /* a restored one has first_seq, published_at and txn */
	int64 dropped_before; /* events too large to store, which come just before
							 it */

	/* Both NULL if they come next in the file. */
	const char *summary;
	const char *stored;
	int64 labels_end; /* its labels are those of the Cut before this index */
} CutBatch;

/* All that a transaction has for a stream. */
typedef struct Cut
{
	uint32 settings_version; /* of the settings that it was cut for */
	bool restore;
	bool must_fit; /* judge room by the ack horizon, whatever the policy */

	/* Leading events that later ones would only evict. */
	int64 skipped;
	LossReason skip_reason;

	CutBatch *batches;
	int64 count;
	Space needed;
	BufFile *file;

	int64
		dropped_after; /* trailing events that are too large, or have no room */
	int64 duplicates;
	int64 offered_bytes; /* what all would take, were there room */

	bool labels_known; /* false if there were too many to keep */
	uint32 *labels;	   /* in TopTransactionContext */
	int64 label_count;

	/* A restore's first batch has the events of the stream's last one, too. */
	bool replaces_last;
} Cut;

extern bool append_cut(Stream *stream, const Cut *cut, bool evict_anything,
					   Space *room);
extern void append_end_transaction(bool commit);
extern int64 append_last_published(Stream *stream);

#endif
