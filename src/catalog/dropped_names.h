/*
 * dropped_names.h
 *	  The last numbers of streams that have been dropped.
 */
#ifndef SR_CATALOG_DROPPED_NAMES_H
#define SR_CATALOG_DROPPED_NAMES_H

extern void dropped_names_remember(Oid relid, const char *name);
extern int64 dropped_names_last_seq(const char *name);

#endif
