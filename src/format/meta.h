/*
 * meta.h
 *	  The bytes of the meta page, which holds a stream's state.  Needs no
 *	  server.
 */
#ifndef SR_FORMAT_META_H
#define SR_FORMAT_META_H

#include "format/state.h"

/* What an append changes lies before this offset. */
#define META_HOT_END (PAGE_HEADER_BYTES + 8 + 48 * 8)

extern int meta_encode(const StateHot *hot, const StateCold *cold, char *page);
extern bool meta_decode(const char *page, StreamState *state);
extern int64 meta_rewrites(const char *page);

#endif
