/*
 * coverage.h
 *	  Whether capture sees every row of a table.
 */
#ifndef SR_MIGRATION_COVERAGE_H
#define SR_MIGRATION_COVERAGE_H

#include "migration/feed.h"
#include "migration/table_shape.h"

#define CAUSE_UNLOADED "it has yet to be loaded"
#define CAUSE_EMPTIED \
	"a crash, a failover or a restore may have emptied an unlogged table"

extern void coverage_require(Oid relid, const char *stream);
extern void coverage_admit_trigger(Oid trigger_oid);
extern bool coverage_follow(Feed feed, const TableShape *before,
							const TableShape *after);
extern void coverage_note_emptied(Feed feed);

#endif
