/*
 * commit.h
 *	  Tying streams to the transaction.
 */
#ifndef SR_RUNTIME_COMMIT_H
#define SR_RUNTIME_COMMIT_H

#include "relation/open.h"

extern void commit_register_callbacks(void);
extern int64 commit_last_published(Stream *stream);

#endif
