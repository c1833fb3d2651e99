/*
 * make_way.h
 *	  Leaving a database that a command needs to itself.
 */
#ifndef SR_WORKER_MAKE_WAY_H
#define SR_WORKER_MAKE_WAY_H

extern void make_way_install_hook(void);

#endif
