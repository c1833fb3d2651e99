/*
 * replication.h
 *	  Streams under logical replication, which cannot carry them.
 */
#ifndef SR_TRANSFER_REPLICATION_H
#define SR_TRANSFER_REPLICATION_H

extern void replication_install_hooks(void);

#endif
