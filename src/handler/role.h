/*
 * role.h
 *	  Acting as a handler's owner, and as nobody else.
 */
#ifndef SR_HANDLER_ROLE_H
#define SR_HANDLER_ROLE_H

extern void role_assume(Oid role);
extern void role_begin_transaction(void);
extern void role_commit_transaction(void);
extern void role_abort_transaction(void);

#endif
