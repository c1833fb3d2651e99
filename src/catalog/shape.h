/*
 * shape.h
 *	  What a stream's relation looks like in the catalog.
 */
#ifndef SR_CATALOG_SHAPE_H
#define SR_CATALOG_SHAPE_H

#include "utils/relcache.h"

extern bool shape_is_intact(Relation rel);
extern void shape_require(Relation rel);
extern void shape_add_missing_columns(Oid relid);

#endif
