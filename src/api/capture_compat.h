/*
 * capture_compat.h
 *	  What capture needs that differs between server versions.
 */
#ifndef SR_CAPTURE_COMPAT_H
#define SR_CAPTURE_COMPAT_H

#include "rewrite/rewriteHandler.h"
#include "utils/rel.h"

/* The expression of a virtual generated column, or NULL for any other. */
static inline Expr *
virtual_column_expression(Relation rel, int attnum)
{
#if PG_VERSION_NUM >= 180000
	if (TupleDescAttr(RelationGetDescr(rel), attnum - 1)->attgenerated ==
		ATTRIBUTE_GENERATED_VIRTUAL)
		return (Expr *) build_generation_expression(rel, attnum);
#endif
	return NULL;
}

#endif
