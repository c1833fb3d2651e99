/*
 * unloaded.h
 *	  Keeping streams whole on a server that does not preload the library.
 */
#ifndef SR_DDL_UNLOADED_H
#define SR_DDL_UNLOADED_H

#include "util/object_event.h"

extern void unloaded_init(void);
extern void unloaded_object(const ObjectEvent *event);
extern void unloaded_pre_commit(void);
extern void unloaded_end_transaction(void);

#endif
