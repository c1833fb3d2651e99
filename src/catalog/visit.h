/*
 * visit.h
 *	  Looking at one stream among many.
 */
#ifndef SR_CATALOG_VISIT_H
#define SR_CATALOG_VISIT_H

#include "catalog/open.h"

#define VISIT_TEXT_BYTES 512

typedef void (*Visitor)(Stream *stream, void *arg);

/* Why a stream could not be looked at. */
typedef struct VisitFailure
{
	Oid relid;
	int code; /* an SQLSTATE */
	char message[VISIT_TEXT_BYTES];
	char detail[VISIT_TEXT_BYTES]; /* this and the hint may be empty */
	char hint[VISIT_TEXT_BYTES];
} VisitFailure;

extern List *visit_list_streams(void);
extern bool visit_stream(Oid relid, bool wait, Visitor visitor, void *arg);
extern const VisitFailure *visit_failure(Oid relid);
extern void visit_forget_failure(void);
extern void visit_report(const VisitFailure *failure, int level);

#endif
