/*
 * append.h
 *	  Numbering and storing one transaction's batches in one stream.
 */
#ifndef SR_STREAM_APPEND_H
#define SR_STREAM_APPEND_H

#include "datatype/timestamp.h"
#include "storage/buffile.h"
#include "stream/stream.h"

/*
 * A batch that lacks only its place: its header has no number, time or id yet.
 */
typedef struct CutBatch
{
	BatchHeader header; /* a restored one has first_seq, published_at and txn */
	int64 dropped_before; /* events too large to store, which come just before
							 it */

	int64 first_label; /* among those of the Cut */
	int64 label_count;
	const char *summary;
	const char *stored;
} CutBatch;

/* In a file, each CutBatch is followed by its labels, summary and events. */
#define CutBodyBytes(batch) \
	((batch)->label_count * sizeof(uint32) + (batch)->header.summary_bytes + \
	 BatchPaddedBytes(&(batch)->header))

/* All that a transaction has for a stream. */
typedef struct Cut
{
	uint32 settings_version; /* of the settings that it was cut for */
	bool restore;
	bool any_addressed; /* some event is for one consumer alone */
	bool must_fit;		/* judge room by the ack horizon, whatever the policy */

	/* Leading events that later ones would only evict. */
	int64 skipped;
	LossReason skip_reason;

	/* The batches are either in the array, or come next in the file. */
	CutBatch *batches;
	int64 count;
	Space needed;
	BufFile *file;

	int64
		dropped_after; /* trailing events that are too large, or have no room */
	int64 duplicates;
	int64 offered_bytes; /* what all would take, were there room */

	/* In TopTransactionContext; none if the batches are in the file. */
	uint32 *labels;
	int64 label_count;

	/* A restore's first batch has the events of the stream's last one, too. */
	bool replaces_last;
} Cut;

extern bool append_cut(Stream *stream, const Cut *cut, bool evict_anything,
					   Space *room);
extern void append_as_backfill(void);
extern void append_pre_prepare(void);
extern void append_end_transaction(bool commit, bool prepared);
extern int64 append_last_published(Stream *stream);

#endif
