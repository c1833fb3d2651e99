/*
 * transaction.h
 *	  Tying streams to the transaction.
 */
#ifndef SR_HOOKS_TRANSACTION_H
#define SR_HOOKS_TRANSACTION_H

extern void commit_register_callbacks(void);

#endif
