/*
 * slow_wal.c
 *	  Gives the WAL a device of limited bandwidth, with no privilege needed.
 *
 * The benchmark preloads this into its own server.  Once noop.throttle_wal()
 * has set a rate, each write to a file in pg_wal also takes the time that its
 * bytes would take at that rate.  The server writes its WAL from one process at
 * a time, so that is the rate of the whole.  Flushes cost what they really do.
 */
#include <dlfcn.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NANOSECONDS_PER_SECOND INT64_C(1000000000)

/* Shared by the postmaster's children.  Zero is no limit. */
volatile int64_t *slow_wal_bytes_per_second;

static ssize_t (*real_pwrite)(int, const void *, size_t, off_t);

__attribute__((constructor)) static void
set_up(void)
{
	real_pwrite = dlsym(RTLD_NEXT, "pwrite");
	slow_wal_bytes_per_second =
		mmap(NULL, sizeof(int64_t), PROT_READ | PROT_WRITE,
			 MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (real_pwrite == NULL || slow_wal_bytes_per_second == MAP_FAILED)
		abort();
}

static int
is_wal_file(int descriptor)
{
	char link[64];
	char path[PATH_MAX] = "";

	snprintf(link, sizeof(link), "/proc/self/fd/%d", descriptor);
	return readlink(link, path, sizeof(path) - 1) > 0 &&
		   strstr(path, "/pg_wal/0") != NULL;
}

ssize_t
pwrite(int fd, const void *buf, size_t n, off_t offset)
{
	int64_t rate = *slow_wal_bytes_per_second;

	if (rate > 0 && is_wal_file(fd))
	{
		int64_t delay = (int64_t) n * NANOSECONDS_PER_SECOND / rate;
		struct timespec left = {delay / NANOSECONDS_PER_SECOND,
								delay % NANOSECONDS_PER_SECOND};

		while (nanosleep(&left, &left) != 0)
			continue;
	}
	return real_pwrite(fd, buf, n, offset);
}
