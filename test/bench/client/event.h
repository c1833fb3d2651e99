/*
 * event.h
 *	  The JSON events that every system is given.
 */
#ifndef BENCH_EVENT_H
#define BENCH_EVENT_H

#include "shape.h"

extern void event_load_file(const char *path);
extern void event_choose_source(Shape *shape);
extern size_t event_append(Buffer *buffer, const Shape *shape);
extern double event_mean_bytes(const Shape *shape);
extern int64_t event_least_bytes(const Shape *shape);
extern int64_t event_most_bytes(const Shape *shape);

#endif /* BENCH_EVENT_H */
