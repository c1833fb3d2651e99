/*
 * definition.h
 *	  What a capture trigger asks for: its stream, its columns and its key.
 */
#ifndef SR_CAPTURE_DEFINITION_H
#define SR_CAPTURE_DEFINITION_H

#include "utils/rel.h"

#include "relation/open.h"

typedef struct CaptureDefinition
{
	char *stream;
	List *columns;	/* attribute numbers, in the root table's order */
	List *key;		/* attribute numbers, in the key's order */
	List *excluded; /* attribute numbers that exclude= names */
	bool key_given; /* by key=, rather than by the primary key */
	List *lineage;	/* OIDs of the table, then of what it is a partition of */
} CaptureDefinition;

extern void capture_definition_read(CaptureDefinition *definition, Relation rel,
									const Trigger *trigger);
extern void capture_check_payload_type(const Stream *stream);
extern bool capture_trigger_feeds(Oid trigger_oid, Oid stream_relid);

#endif
