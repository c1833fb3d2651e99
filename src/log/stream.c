/*
 * stream.c
 *	  Small things that are asked of an open stream.
 */
#include "postgres.h"

#include "log/stream.h"
#include "utils/builtins.h"

/* Ask to be woken from wake_nap at the stream's next change. */
void
stream_watch(Stream *stream)
{
	wake_watch(stream->shared->waiters);
}

char *
format_bytes(int64 bytes)
{
	return TextDatumGetCString(
		DirectFunctionCall1(pg_size_pretty, Int64GetDatum(bytes)));
}
