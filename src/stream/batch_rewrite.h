/*
 * batch_rewrite.h
 *	  Writing stored batches anew, without events that were erased or failed.
 */
#ifndef SR_STREAM_BATCH_REWRITE_H
#define SR_STREAM_BATCH_REWRITE_H

#include "format/erasure.h"
#include "stream/stream.h"

extern void batch_rewrite_erase(Stream *stream, const Erasure *erasure);
extern void batch_rewrite_failed_join(Stream *stream);

#endif
