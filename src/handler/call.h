/*
 * call.h
 *	  Calling a handler's function, with a limit on its time.
 */
#ifndef SR_HANDLER_CALL_H
#define SR_HANDLER_CALL_H

#include "value/event_rows.h"

/* The events of one call, as they are collected. */
typedef struct EventArray
{
	TupleDesc desc;
	Oid payload_type;
	RowSpace space;
	StringInfoData json;  /* a text or bytea payload, as a JSON string */
	StringInfoData array; /* room for the header, then the elements so far */
	int count;
} EventArray;

extern void call_begin_events(EventArray *events, const Stream *stream,
							  MemoryContext context);
extern void call_add_event(EventArray *events, const StoredEvent *stored,
						   int64 missed);
extern void call_function(Oid function, EventArray *events);

extern void call_start_timer(int64 timeout_ms);
extern bool call_stop_timer(void);

#endif
