/*
 * unloaded.h
 *	  Keeping streams whole on a server that does not preload the library.
 */
#ifndef SR_DDL_UNLOADED_H
#define SR_DDL_UNLOADED_H

extern void unloaded_install_hooks(void);

#endif
