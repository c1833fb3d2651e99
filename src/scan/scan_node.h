/*
 * scan_node.h
 *	  The plan node that scans a stream's relation.
 */
#ifndef SR_SCAN_SCAN_NODE_H
#define SR_SCAN_SCAN_NODE_H

#include "access/stratnum.h"
#include "nodes/extensible.h"

#define SCAN_NAME "Stream Scan"

/* custom_private has these, and then each bound's column and strategy. */
enum
{
	PRIVATE_BACKWARD,
	PRIVATE_USE,
	PRIVATE_BOUNDS
};

/* What a query may do with the numbers of the events that it gets. */
typedef enum ScanUse
{
	USE_NO_POSITION, /* it never sees them */
	USE_WHOLE, /* it returns every row as it is, as pg_dump --inserts does */
	USE_POSITIONS,
	USE_POLL,		/* seq > position ORDER BY seq */
	USE_JOINED_POLL /* a poll that a join may drop rows of */
} ScanUse;

/* The strategy of "key = ANY (value)". */
#define ANY_EQUAL (BTMaxStrategyNumber + 1)

extern const CustomScanMethods scan_node_methods;

#endif
