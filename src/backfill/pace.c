/*
 * pace.c
 *	  How much a backfill may publish without costing a consumer an event.
 *
 * A backfill keeps the slowest consumer's backlog under half of each of the
 * stream's bounds.  The other half is left to the writers, who do not wait.
 */
#include "postgres.h"

#include "backfill/pace.h"
#include "consumer/progress.h"
#include "utils/timestamp.h"

/* Writers wait while a chunk is stored, which takes about 1 ms for this. */
#define MAX_CHUNK_BYTES (512 * 1024)
#define MAX_CHUNK_EVENTS 4096

/* What a consumer is taken to manage each second, until it has shown more. */
#define LEAST_DRAIN_RATE 100.0

/* The consumer that needs the oldest event. */
typedef struct SlowestConsumer
{
	const char *name; /* NULL: there is no consumer */
	int64 position;
	MemoryContext context;
} SlowestConsumer;

/* A ProgressVisitor. */
static void
note_if_slowest(StateCopy *copy, Consumer *consumer, const Progress *progress,
				void *arg)
{
	SlowestConsumer *slowest = arg;

	if (slowest->name != NULL && progress->stream_seq >= slowest->position)
		return;
	slowest->name = MemoryContextStrdup(slowest->context, consumer->def.name);
	slowest->position = progress->stream_seq;
}

/*
 * Measures what the stream holds from the slowest consumer on.  Chunks that are
 * behind another's unfinished commit cannot be read yet, but take room all the
 * same.  So does the finished part of the consumer's batch, which can only be
 * evicted with the rest.
 */
static PacedBacklog
slowest_backlog(Stream *stream)
{
	SlowestConsumer slowest = {.context = CurrentMemoryContext};
	PacedBacklog backlog = {0};
	Lag *lag = &backlog.lag;
	StateCopy copy;
	int64 unreadable;

	copy_take(&copy, stream, NULL);
	progress_of_each(&copy, note_if_slowest, &slowest);
	if (slowest.name == NULL)
		return backlog;

	copy_measure(&copy, slowest.position, lag);
	if (lag->events == 0)
		lag->first_time = copy.now;
	else
		lag->events += lag->first_seq - lag->batch.seq;
	backlog.head = copy.state.hot.head;
	unreadable = backlog.head.ordinal - copy_end(&copy).ordinal;
	lag->events += unreadable;
	lag->bytes += (int64) (backlog.head.pos - copy_end(&copy).pos);
	backlog.blame = unreadable > lag->events / 2
						? STALLED_COMMIT
						: psprintf("consumer \"%s\"", slowest.name);
	return backlog;
}

/*
 * The most events that the backlog may have: half of max_events, and no more
 * than the consumer drains in a quarter of retention_seconds, lest they expire.
 */
static double
most_events(const Pacing *pace, const StreamSettings *settings, const Lag *lag,
			TimestampTz now)
{
	double seconds = (double) Max(now - pace->began, 1) / USECS_PER_SEC;
	double rate =
		Max((double) (pace->events - lag->events) / seconds, LEAST_DRAIN_RATE);
	double most = rate * settings->retention_seconds / 4;

	if (settings->max_events > 0)
		most = Min(most, (double) settings->max_events / 2);
	return Max(most, 1);
}

/* With no consumer to wait for, warns once that rows are being evicted. */
static void
warn_if_overflowing(Pacing *pace, const Stream *stream)
{
	const StreamSettings *settings = &stream->settings;

	if (pace->warned ||
		(pace->bytes < settings->max_bytes &&
		 (settings->max_events == 0 || pace->events < settings->max_events)))
		return;
	pace->warned = true;
	ereport(
		WARNING,
		(errmsg(
			 "backfill has published more than stream \"%s\" may hold, and has no consumer to wait for",
			 stream->name),
		 errhint(
			 "Create the consumer first, and call backfill with restart => true.")));
}

/* What the next chunk may have, as things stand. */
Allowance
pace_allow(Pacing *pace, Stream *stream)
{
	const StreamSettings *settings = &stream->settings;
	Allowance allowance = {MAX_CHUNK_EVENTS,
						   Min(MAX_CHUNK_BYTES, settings->max_bytes / 8),
						   .backlog = slowest_backlog(stream)};
	TimestampTz now = GetCurrentTimestamp();
	Lag lag = allowance.backlog.lag;
	double most;

	if (pace->next_events > 0)
		allowance.events = Min(allowance.events, pace->next_events);
	if (allowance.backlog.blame == NULL)
	{
		warn_if_overflowing(pace, stream);
		return allowance;
	}

	most = most_events(pace, settings, &lag, now);
	allowance.events = (int64) Min((double) allowance.events, Max(most / 4, 1));
	if (lag.events > 0 &&
		((double) (lag.events + allowance.events) > most ||
		 lag.bytes + allowance.bytes > settings->max_bytes / 2 ||
		 (double) (now - lag.first_time) / USECS_PER_SEC >
			 settings->retention_seconds / 2))
		allowance.held_up_by = allowance.backlog.blame;
	return allowance;
}

/* Is a quarter of each bound left after this?  An empty backlog takes any. */
static bool
leaves_room(const StreamSettings *settings, Lag lag, int64 events, int64 bytes)
{
	return lag.events == 0 ||
		   (lag.bytes + bytes <=
				settings->max_bytes - settings->max_bytes / 4 &&
			(settings->max_events == 0 ||
			 lag.events + events <=
				 settings->max_events - settings->max_events / 4));
}

/*
 * Backfills of other tables may have used the room that a chunk was allowed,
 * and its last row may be of any size.  So this is asked with the gate closed,
 * and returns what the chunk must wait for, or NULL.  Writers are waiting, so
 * the consumers are not looked at again.
 */
const char *
pace_confirm(const Allowance *allowance, Stream *stream, int64 events,
			 int64 bytes)
{
	PacedBacklog backlog = allowance->backlog;
	StateCopy copy;

	if (backlog.blame == NULL)
		return NULL;
	copy_take(&copy, stream, NULL);
	backlog.lag.events += copy.state.hot.head.ordinal - backlog.head.ordinal;
	backlog.lag.bytes += (int64) (copy.state.hot.head.pos - backlog.head.pos);
	return leaves_room(&stream->settings, backlog.lag, events, bytes)
			   ? NULL
			   : backlog.blame;
}
