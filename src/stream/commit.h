/*
 * commit.h
 *	  Tying streams to the transaction.
 */
#ifndef SR_COMMIT_H
#define SR_COMMIT_H

#include "stream/stream.h"

extern void commit_register_callbacks(void);
extern int64 commit_last_published(Stream *stream);

#endif
