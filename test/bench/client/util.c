/*
 * util.c
 *	  Failure, memory, time and growable buffers for the benchmark client.
 *
 * Everything that talks to a server runs in a short-lived child process, under
 * run_isolated().  So a failure anywhere is just fail(), which spoils one trial
 * and no other, and the child's exit releases its memory, threads and
 * connections.
 */
#include "util.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* In a child, where fail() leaves its message for the parent. */
static char *shared_error;

/* End this process, giving the first line of the message as the reason. */
void
fail(const char *format, ...)
{
	static pthread_mutex_t first_failure = PTHREAD_MUTEX_INITIALIZER;
	char message[ERROR_BYTES];
	va_list args;

	pthread_mutex_lock(&first_failure);
	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	message[strcspn(message, "\n")] = '\0';

	if (shared_error != NULL)
		memcpy(shared_error, message, sizeof(message));
	else
		fprintf(stderr, "bench: %s\n", message);
	_exit(2);
}

/*
 * Run a step in a child process, and bring back its changes to *state.  If it
 * fails or overruns, return false with the reason in error[ERROR_BYTES].
 */
bool
run_isolated(void (*step)(void *state), void *state, size_t state_bytes,
			 unsigned limit_seconds, char *error)
{
	size_t bytes = state_bytes + ERROR_BYTES;
	char *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
						MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t child;
	int status;

	fflush(NULL);
	if (shared == MAP_FAILED)
		fail("could not map shared memory: %s", strerror(errno));
	child = fork();
	if (child == 0)
	{
		shared_error = shared + state_bytes;
		alarm(limit_seconds);
		step(state);
		memcpy(shared, state, state_bytes);
		_exit(0);
	}
	if (child < 0 || waitpid(child, &status, 0) < 0)
		fail("could not run a child process: %s", strerror(errno));

	if (status == 0)
		memcpy(state, shared, state_bytes);
	else if (WIFEXITED(status))
		memcpy(error, shared + state_bytes, ERROR_BYTES);
	else if (WTERMSIG(status) == SIGALRM)
		snprintf(error, ERROR_BYTES, "did not finish in %u s", limit_seconds);
	else
		snprintf(error, ERROR_BYTES, "client ended by signal %d",
				 WTERMSIG(status));
	munmap(shared, bytes);
	return status == 0;
}

/* A zeroed array. */
void *
allocate(size_t count, size_t bytes)
{
	void *memory = calloc(Max(count, 1), bytes);

	if (memory == NULL)
		fail("out of memory");
	return memory;
}

/* Seconds on the monotonic clock. */
double
now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double) time.tv_sec + (double) time.tv_nsec / 1e9;
}

void
sleep_until(double when)
{
	struct timespec time = {.tv_sec = (time_t) when};

	time.tv_nsec = (long) ((when - (double) time.tv_sec) * 1e9);
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL) ==
		   EINTR)
		continue;
}

/*
 * SplitMix64's one-to-one mixing function: repeatable randomness without
 * state.
 */
uint64_t
scramble(uint64_t number)
{
	number += UINT64_C(0x9e3779b97f4a7c15);
	number = (number ^ (number >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
	number = (number ^ (number >> 27)) * UINT64_C(0x94d049bb133111eb);
	return number ^ (number >> 31);
}

static int
compare_doubles(const void *a, const void *b)
{
	double left = *(const double *) a;
	double right = *(const double *) b;

	return (left > right) - (left < right);
}

/* The interpolated percentile of one or more values, which are left sorted. */
double
percentile(double *values, size_t count, double fraction)
{
	double rank = fraction * (double) (count - 1);
	size_t below = (size_t) rank;
	size_t above = Min(below + 1, count - 1);

	qsort(values, count, sizeof(double), compare_doubles);
	return values[below] +
		   (values[above] - values[below]) * (rank - (double) below);
}

/* Lengthen the buffer, and return the new bytes for the caller to fill. */
char *
buffer_extend(Buffer *buffer, size_t bytes)
{
	if (buffer->data == NULL || buffer->length + bytes >= buffer->capacity)
	{
		buffer->capacity = 2 * (buffer->length + bytes) + 64;
		buffer->data = realloc(buffer->data, buffer->capacity);
		if (buffer->data == NULL)
			fail("out of memory");
	}
	buffer->length += bytes;
	buffer->data[buffer->length] = '\0';
	return buffer->data + buffer->length - bytes;
}

void
buffer_append(Buffer *buffer, const void *data, size_t bytes)
{
	memcpy(buffer_extend(buffer, bytes), data, bytes);
}

void
buffer_printf(Buffer *buffer, const char *format, ...)
{
	va_list args;
	size_t bytes;

	va_start(args, format);
	bytes = (size_t) vsnprintf(NULL, 0, format, args);
	va_end(args);
	va_start(args, format);
	vsnprintf(buffer_extend(buffer, bytes), bytes + 1, format, args);
	va_end(args);
}
