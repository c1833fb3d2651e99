/*
 * util.h
 *	  Failure, memory, time and growable buffers for the benchmark client.
 */
#ifndef BENCH_UTIL_H
#define BENCH_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define lengthof(array) (sizeof(array) / sizeof((array)[0]))
#define Min(a, b) ((a) < (b) ? (a) : (b))
#define Max(a, b) ((a) > (b) ? (a) : (b))

#define KB INT64_C(1024)
#define MB (1024 * KB)
#define GB (1024 * MB)

#define ERROR_BYTES 240

/* Bytes that grow on demand.  A zero byte always follows them. */
typedef struct Buffer
{
	char *data;
	size_t length;
	size_t capacity;
} Buffer;

extern void fail(const char *format, ...)
	__attribute__((noreturn, format(printf, 1, 2)));
extern bool run_isolated(void (*step)(void *state), void *state,
						 size_t state_bytes, unsigned limit_seconds,
						 char *error);
extern void *allocate(size_t count, size_t bytes);
extern double now(void);
extern void sleep_until(double when);
extern uint64_t scramble(uint64_t number);
extern double percentile(double *values, size_t count, double fraction);

extern char *buffer_extend(Buffer *buffer, size_t bytes);
extern void buffer_append(Buffer *buffer, const void *data, size_t bytes);
extern void buffer_printf(Buffer *buffer, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

#endif /* BENCH_UTIL_H */
