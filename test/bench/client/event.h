/*
 * event.h
 *	  The JSON events that every system is given.
 */
#ifndef BENCH_EVENT_H
#define BENCH_EVENT_H

#include "util.h"

extern void event_append(Buffer *buffer, int64_t bytes);

#endif /* BENCH_EVENT_H */
