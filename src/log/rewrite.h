/*
 * rewrite.h
 *	  Writing stored batches anew, without what was erased or has failed.
 */
#ifndef SR_LOG_REWRITE_H
#define SR_LOG_REWRITE_H

#include "format/erase.h"
#include "log/stream.h"

extern uint64 rewrite_erasing(Stream *stream, uint64 pos,
							  const Erasure *erasure);
extern void rewrite_without_joined(Stream *stream);

#endif
