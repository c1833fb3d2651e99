/*
 * session_headers.h
 *	  The setting stream_ring.headers.
 */
#ifndef SR_PUBLISH_SESSION_HEADERS_H
#define SR_PUBLISH_SESSION_HEADERS_H

#include "format/event.h"

extern void session_headers_define_setting(void);
extern bool session_headers_are_set(void);
extern void session_headers_add(Event *events, int count);

#endif
