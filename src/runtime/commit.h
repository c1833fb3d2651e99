/*
 * commit.h
 *	  Tying streams to the transaction.
 */
#ifndef SR_RUNTIME_COMMIT_H
#define SR_RUNTIME_COMMIT_H

extern void commit_register_callbacks(void);

#endif
