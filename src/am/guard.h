/*
 * guard.h
 *	  Deciding which commands a stream's relation takes.
 */
#ifndef SR_AM_GUARD_H
#define SR_AM_GUARD_H

extern void guard_install_hooks(void);

#endif
