/*
 * origin_mark.h
 *	  Keeping an event's origin while the event is outside its stream's pages.
 */
#ifndef SR_STORAGE_ORIGIN_MARK_H
#define SR_STORAGE_ORIGIN_MARK_H

#include "format/origin.h"

extern const char *origin_mark(const Event *event);
extern bool origin_from_mark(Event *event, const char *mark);
extern void origin_show(Event *event);
extern void origin_pack(Event *event);
extern void origin_unpack(Event *event);

#endif
