/*
 * quiet.h
 *	  What this connection knows to hold nothing for a filter.
 */
#ifndef SR_READ_QUIET_H
#define SR_READ_QUIET_H

#include "read/filter.h"
#include "stream/state_copy.h"

extern int64 quiet_skip(const StateCopy *copy, const Filter *filter,
						int64 after_seq);
extern void quiet_note(const StateCopy *copy, const Filter *filter,
					   int64 after_seq, int64 through_seq);
extern void quiet_note_skipped_gap(const StateCopy *copy, const Filter *filter,
								   int64 seq);
extern bool quiet_gap_is_skipped(const StateCopy *copy, const Filter *filter,
								 int64 seq);
extern bool quiet_latest(const Stream *stream, int64 *position);

#endif
