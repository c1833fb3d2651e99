/*
 * guard.h
 *	  Deciding which commands a stream's relation takes.
 */
#ifndef SR_DDL_GUARD_H
#define SR_DDL_GUARD_H

extern void guard_install_hooks(void);

#endif
