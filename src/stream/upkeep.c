/*
 * upkeep.c
 *	  Keeping a stream within its bounds while nobody publishes.
 *
 * Readers never depend on this: they apply the bounds to their own view.  It
 * gives memory back, and makes evictions permanent.
 */
#include "postgres.h"

#include "access/xact.h"
#include "stream/budget.h"
#include "stream/dedupe.h"
#include "stream/evict.h"
#include "stream/floor.h"
#include "stream/lifecycle.h"
#include "stream/recovery.h"
#include "stream/settle.h"
#include "stream/upkeep.h"
#include "utils/timestamp.h"

#include "fault.h"

/* The view that users get.  Under reject, age takes only what is acknowledged.
 */
void
upkeep_view(View *view, Stream *stream)
{
	view_take(view, stream, NULL);
	if (stream->settings.on_full == ON_FULL_REJECT &&
		evict_is_due(&stream->settings, &view->window, view->now))
	{
		Floor floor;

		/* Parallel mode allows no new snapshot, and a low floor is safe. */
		if (IsInParallelMode())
			floor_cached(stream, &floor, view->now);
		else
			floor = floor_get(stream);

		view_take(view, stream, &floor);
	}
}

/* Without wait, leave the work to a publisher that has the stream now. */
void
upkeep_stream(Stream *stream, bool wait)
{
	StreamShared *shared = stream->shared;
	Stream widest = lifecycle_widest(stream);
	const StreamSettings *settings = &widest.settings;
	bool committed = !lifecycle_is_altered(stream->relid);
	bool resize_ids = committed && !settings->durable &&
					  settings->dedupe_ids != shared->window.cold.dedupe_ids;
	TimestampTz now = GetCurrentTimestamp();
	Floor floor;

	if (stream->standby)
		return;
	if (settings->on_full == ON_FULL_REJECT &&
		evict_is_due(settings, &shared->window, now))
		floor_get(stream);
	resize_ids = resize_ids && budget_claim(stream);

	if (wait)
		LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	else if (!LWLockConditionalAcquire(&shared->append_lock, LW_EXCLUSIVE))
		return;
	settle_batches(stream, NULL);
	floor_cached(stream, &floor, now);
	evict_expired(&widest, &shared->window, &floor, now);
	evict_for_space(&widest, &shared->window, (Space){0, 0}, now);
	if (resize_ids)
		dedupe_prepare(stream, true);
	recovery_save(stream);
	LWLockRelease(&shared->append_lock);
	if (committed)
		budget_release(shared, settings);
}

/*
 * Log the fate of every finished transaction.  Returns the oldest id that the
 * stream may still ask the commit log about, at most horizon.
 */
TransactionId
upkeep_freeze(Stream *stream, TransactionId horizon)
{
	LWLockAcquire(&stream->shared->append_lock, LW_EXCLUSIVE);
	recovery_save(stream);
	horizon = settle_oldest_xid(stream, horizon);
	if (!stream->skip_ids)
		horizon = dedupe_oldest_xid(stream, horizon);
	LWLockRelease(&stream->shared->append_lock);
	return horizon;
}

/*
 * Fill a new file, sized for the stream's settings, with the newest events
 * that fit.  The old file stays whole in case of a rollback.  The caller has
 * the stream to itself, so no batch is in flight.
 */
void
upkeep_rewrite(Stream *stream, Relation to)
{
	const StreamSettings *settings = &stream->settings;
	const Window *old = &stream->shared->window;
	Journal journal;
	View view;
	Window *window = &view.window;
	IdEntry *ids;

	stream->skip_ids = settings->durable && settings->dedupe_ids == 0;
	upkeep_freeze(stream, InvalidTransactionId);
	if (!settings->durable)
	{
		journal_open(&journal, to, old);
		return;
	}

	upkeep_view(&view, stream);
	ids = dedupe_collect(stream, settings->dedupe_ids, &window->hot.ids);
	journal_plan(&window->cold, settings->max_bytes, settings->dedupe_ids);
	window->cold.base_page =
		PosPage(window->hot.tail.pos +
				(WindowIsEmpty(window) ? PAGE_DATA_BYTES - 1 : 0));
	journal_open(&journal, to, window);
	journal_write_ids(&journal, to, &window->cold, 0, ids,
					  window->hot.ids.next);
	FAULT_POINT("rewrite");
	journal_copy_pages(&journal, to, window, stream->rel, &old->cold);
	pfree(ids);
}
