/*
 * clock.c
 *	  Keeping a stream's times in order when the clock steps back.
 *
 * Seeking by time, and so the age bound, needs times that never fall.  A small
 * step back is absorbed by stamping batches with the head's time.  After a
 * large one that would stop the age bound until the clock had caught up, which
 * may take a year.  So new batches get the clock's time, the step is recorded,
 * and stamps are corrected as they are read.
 *
 * Nothing says which clock was wrong.  While the clock stays behind, the old
 * one is taken to have been ahead, and earlier batches count as published at
 * the step.  Once it is back, they have their stamps again, and the batches in
 * between count as published no earlier.  Either way no event is taken for
 * older than it is by the clock of the moment.  Needs no server.
 */
#include "c.h"

#include "datatype/timestamp.h"
#include "format/clock.h"

#define ABSORBED_USECS USECS_PER_SEC

/* When the batch at pos, which has that stamp, counts as published. */
int64
clock_batch_time(const StreamState *state, uint64 pos, int64 stamp)
{
	const ClockStep *steps = state->cold.clock;

	for (int i = 0; i < state->cold.clock_steps; i++)
		if (steps[i].returned && pos >= steps[i].pos)
			stamp = Max(stamp, steps[i].before);
	for (int i = 0; i < state->cold.clock_steps; i++)
		if (!steps[i].returned && pos < steps[i].pos)
			stamp = Min(stamp, steps[i].after);
	return stamp;
}

/* Is a stored time so far ahead that the clock must have been set back? */
bool
clock_is_behind(int64 now, int64 time)
{
	return now < time - ABSORBED_USECS;
}

/* Has clock_follow anything to do? */
bool
clock_has_moved(const StreamState *state, int64 now)
{
	const ClockStep *steps = state->cold.clock;

	for (int i = 0; i < state->cold.clock_steps; i++)
		if (steps[i].returned ? clock_is_behind(now, steps[i].before)
							  : now >= steps[i].before)
			return true;
	return clock_is_behind(now, state->hot.head_time);
}

/* Record a step at the head.  A full list joins its two oldest. */
static void
add_step(StreamState *state, int64 now)
{
	StateCold *cold = &state->cold;
	ClockStep *steps = cold->clock;

	if (cold->clock_steps == MAX_CLOCK_STEPS)
	{
		if (steps[0].pos > state->hot.tail.pos)
			steps[1].after = Min(steps[0].after, steps[1].after);
		memmove(steps, steps + 1, --cold->clock_steps * sizeof(ClockStep));
	}
	steps[cold->clock_steps++] =
		(ClockStep){state->hot.head.pos, state->hot.head_time, now, false};
}

/* Bring the steps, and the times of head and tail, in line with the clock. */
void
clock_follow(StreamState *state, int64 now)
{
	StateHot *hot = &state->hot;

	for (int i = 0; i < state->cold.clock_steps; i++)
	{
		ClockStep *step = &state->cold.clock[i];

		if (!step->returned && now >= step->before)
		{
			step->returned = true;
			hot->head_time = Max(hot->head_time, step->before);
		}
		else if (clock_is_behind(now, step->before))
			step->returned = false;
	}
	if (clock_is_behind(now, hot->head_time))
	{
		add_step(state, now);
		hot->head_time = now;
		hot->tail_time = Min(hot->tail_time, now);
	}
}
