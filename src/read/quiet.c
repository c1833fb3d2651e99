/*
 * quiet.c
 *	  What this connection knows to hold nothing for a filter.
 *
 * A reader whose key is quiet gets no event, and so no new position.  It would
 * look at the same unwanted events at every call, and meet a gap once they were
 * evicted.  So each read or wait notes how far it got before it found a wanted
 * event or a gap.  The next call from within that stretch starts at its end,
 * and read_position tells the client, for use on other connections.
 */
#include "postgres.h"

#include "read/quiet.h"
#include "utils/hsearch.h"

/* A stretch that loses its slot is only read again. */
#define STRETCH_SLOTS 256

typedef struct Stretch
{
	Oid relid;
	bool gap_skipped;	/* a read has chosen to skip the gap that follows */
	int64 renumberings; /* a follower that starts over reuses numbers */
	uint64 filter;
	int64 after_seq;
	int64 through_seq;
} Stretch;

typedef struct Latest
{
	Oid relid;
	int64 position;
} Latest;

static Stretch stretches[STRETCH_SLOTS];
static HTAB *latest_table;

static Stretch *
slot_of(const StateCopy *copy, const Filter *filter)
{
	return &stretches[(filter->identity + copy->stream->relid) % STRETCH_SLOTS];
}

static bool
covers(const Stretch *stretch, const StateCopy *copy, const Filter *filter,
	   int64 seq)
{
	return stretch->relid == copy->stream->relid &&
		   stretch->renumberings == copy->state.cold.renumberings &&
		   stretch->filter == filter->identity && stretch->after_seq <= seq &&
		   seq <= stretch->through_seq;
}

/* The position to look from, in place of after_seq.  filter may be NULL. */
int64
quiet_skip(const StateCopy *copy, const Filter *filter, int64 after_seq)
{
	const Stretch *stretch = filter ? slot_of(copy, filter) : NULL;

	return stretch && covers(stretch, copy, filter, after_seq)
			   ? stretch->through_seq
			   : after_seq;
}

/* No wanted event, and no gap, lies after after_seq up to through_seq. */
void
quiet_note(const StateCopy *copy, const Filter *filter, int64 after_seq,
		   int64 through_seq)
{
	HASHCTL info = {.keysize = sizeof(Oid), .entrysize = sizeof(Latest)};
	Stretch *stretch = filter ? slot_of(copy, filter) : NULL;

	if (latest_table == NULL)
		latest_table = hash_create("stream_ring read positions", 16, &info,
								   HASH_ELEM | HASH_BLOBS);
	((Latest *) hash_search(latest_table, &copy->stream->relid, HASH_ENTER,
							NULL))
		->position = through_seq;

	if (stretch && covers(stretch, copy, filter, after_seq))
		stretch->through_seq = Max(stretch->through_seq, through_seq);
	else if (stretch)
		*stretch = (Stretch){
			copy->stream->relid, false,		copy->state.cold.renumberings,
			filter->identity,	 after_seq, through_seq};
}

/*
 * A read that skips gaps has found no event to report one on.  Its position
 * stays before the gap, so without this note every wait would end at once.
 */
void
quiet_note_skipped_gap(const StateCopy *copy, const Filter *filter, int64 seq)
{
	Stretch *stretch = slot_of(copy, filter);

	stretch->gap_skipped |= covers(stretch, copy, filter, seq);
}

bool
quiet_gap_is_skipped(const StateCopy *copy, const Filter *filter, int64 seq)
{
	const Stretch *stretch = slot_of(copy, filter);

	return covers(stretch, copy, filter, seq) && stretch->gap_skipped;
}

/* The end of the stretch last noted for the stream.  False if there is none. */
bool
quiet_latest(const Stream *stream, int64 *position)
{
	const Latest *latest =
		latest_table
			? hash_search(latest_table, &stream->relid, HASH_FIND, NULL)
			: NULL;

	*position = latest ? latest->position : 0;
	return latest != NULL;
}
