/*
 * define.h
 *	  What creating, changing and dropping a stream involves.
 */
#ifndef SR_DDL_DEFINE_H
#define SR_DDL_DEFINE_H

#include "catalog/open.h"

extern bool define_require_budget;

extern List *define_check_options(List *options, const char *stream,
								  StreamSettings *settings);
extern List *define_default_compression(bool durable);
extern void define_created(Oid relid);
extern void define_alter(const char *name, List *set, List *reset);
extern void define_trim(const char *name, int64 seq);
extern void define_reset(const char *name);
extern void define_truncate(const char *name);
extern void define_dropped(Oid relid, const char *name);

#endif
