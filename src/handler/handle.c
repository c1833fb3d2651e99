/*
 * handle.c
 *	  Handling some events: claim, call, acknowledge.
 *
 * The three are one transaction, so what the function writes commits exactly
 * when its events are acknowledged.  An error rolls all of it back, the claim
 * included, so the search for the event at fault (portion.c) uses no attempts.
 * Only an event that has failed alone is claimed again and failed in earnest.
 * From there, retries and dead letters are those of any shared consumer.
 *
 * A serialization failure or a deadlock is no event's fault, so the call is
 * merely made again.  For a call that crashes the server, see crashes.c.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/restoring.h"
#include "consumer/claim.h"
#include "consumer/manage.h"
#include "handler/call.h"
#include "handler/crashes.h"
#include "handler/handle.h"
#include "handler/role.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "util/background.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/*
 * Of events in one call.  They are copied several times on their way through
 * unnest, which is quick while they fit the default work_mem.
 */
#define CALL_BYTES (2560 * 1024L)

/* While the function runs, no other transaction can end its lease. */
#define LEASE_USECS USECS_PER_SEC

/* A worker does not wait behind a change to the stream or the consumer. */
#define CLAIM_LOCK_TIMEOUT "10ms"
#define LOCKED_REST_MS 100

/* How often a worker looks whether a restore has ended. */
#define RESTORE_REST_MS 500

/* After any other failure to claim, such as at a gap. */
#define TROUBLE_REST_MS 1000

/* Work that a claim missed and that is not news is looked for no faster. */
#define MIN_AGAIN_MS 10

typedef struct Handling
{
	Job *job;
	Outcome *outcome;
	char stream_name[NAMEDATALEN];
	Oid function;
	int64 timeout_ms;

	Grant grant;
	int64 first_seq;
	int claimed; /* events; while there are any, an error is blamed on them */
	EventArray events;
} Handling;

/* Static, so that it is intact after an error and at the process's exit. */
static Handling handling;
static MemoryContext handling_context;

/* Open the stream and the consumer, with the rights that a claim takes. */
static void
open_consumer(Stream *stream, Consumer *consumer, ConsumerUse use)
{
	stream_open(stream, handling.stream_name, STREAM_READ);
	consumer_open(consumer, stream, handling.job->name, use, false);
}

static void
close_consumer(Consumer *consumer)
{
	consumer_close(consumer);
	stream_close(consumer->stream);
}

/* Holds until AtEOXact_GUC is called with the result. */
static int
limit_lock_waits(void)
{
	int level = NewGUCNestLevel();

	set_config_option("lock_timeout", CLAIM_LOCK_TIMEOUT, PGC_SUSET,
					  PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	return level;
}

/* False if the job turns out to have gone, or to be another role's now. */
static bool
check_definition(const Definition *definition)
{
	Job *job = handling.job;

	if (definition == NULL || definition->id != job->consumer ||
		!OidIsValid(definition->handler))
	{
		handling.outcome->gone = true;
		crashes_forget(MyDatabaseId, job->consumer);
	}
	else if (definition->owner != job->owner)
	{
		job->owner = definition->owner;
		handling.outcome->again_ms = 0;
	}
	else
	{
		handling.function = definition->handler;
		handling.timeout_ms =
			(int64) ceil(definition->handler_timeout_seconds * 1000);
		if (StatementTimeout > 0)
			handling.timeout_ms = Min(handling.timeout_ms, StatementTimeout);
		return true;
	}
	return false;
}

/* Check the job against the catalog.  This needs no rights. */
static bool
find_definition(void)
{
	Definition definition;

	if (!background_hold_extension())
	{
		*handling.outcome = (Outcome){.rest_ms = LOCKED_REST_MS};
		return false;
	}
	LockRelationOid(handling.job->stream, AccessShareLock);
	if (!relid_is_stream(handling.job->stream) ||
		!definition_find(handling.job->stream, handling.job->name, &definition))
		return check_definition(NULL);
	strlcpy(handling.stream_name, get_rel_name(handling.job->stream),
			NAMEDATALEN);
	return check_definition(&definition);
}

/* A restore loads a consumer before some of what its handler uses. */
static bool
waits_for_restore(void)
{
	Job *job = handling.job;
	RestoreState state =
		job->past_restore ? RESTORE_OVER : restoring_state(job->stream);

	job->past_restore = state == RESTORE_OVER;
	if (state != RESTORE_RUNNING)
		return false;
	handling.claimed = 0;
	*handling.outcome = (Outcome){.rest_ms = RESTORE_REST_MS};
	return true;
}

/* Is the claim of the event that has failed alone? */
static bool
claimed_failed_event(void)
{
	return handling.first_seq == handling.job->portion.failed_seq;
}

/* The claim's sink.  Merely making the row of a huge event can fail. */
static void
take_event(void *sink, const StoredEvent *stored, int64 missed)
{
	if (handling.claimed++ == 0)
		handling.first_seq = stored->seq;
	if (!claimed_failed_event())
		call_add_event(&handling.events, stored, missed);
}

static void
claim_portion(Consumer *consumer)
{
	const Portion *portion = &handling.job->portion;
	Delivery delivery = {.max_events = portion->limit,
						 .max_bytes = CALL_BYTES,
						 .emit = take_event};

	call_begin_events(&handling.events, consumer->stream, handling_context);
	claim_events(consumer, &(ClaimRequest){LEASE_USECS, .worker = "handler"},
				 &handling.grant, &delivery);
}

/* There is nothing to claim.  Find out when time alone may change that. */
static void
note_next_retry(void)
{
	Stream stream;
	Consumer consumer;
	TimestampTz retry_at = DT_NOEND;

	open_consumer(&stream, &consumer, USE_WATCH);
	if (claim_is_possible(&consumer, 0, &retry_at))
		handling.outcome->again_ms = MIN_AGAIN_MS;
	else if (retry_at != DT_NOEND)
		handling.outcome->again_ms =
			Max(0, retry_at - GetCurrentTimestamp()) / 1000 + 1;
	close_consumer(&consumer);
}

/* Use up an attempt of the event that failed alone, and commit. */
static void
record_failure(Consumer *consumer)
{
	Portion *portion = &handling.job->portion;

	/* An error from here on is not the handler's. */
	handling.claimed = 0;
	lease_fail(consumer, handling.grant.lease, &handling.first_seq,
			   LEASE_BACK_OFF, portion->error);
	close_consumer(consumer);
	role_commit_transaction();
	ereport(
		LOG,
		(errmsg(
			 "stream_ring: handler of consumer \"%s\" of stream \"%s\" failed on event %lld, attempt %d: %s",
			 handling.job->name, handling.stream_name,
			 (long long) handling.first_seq, handling.grant.attempt,
			 portion->error),
		 errhidestmt(true)));
	portion_recorded(portion);
}

/* Pause the consumer of a handler that has had its crashes, and commit. */
static void
stop_handler(void)
{
	Stream stream;
	Consumer consumer;

	role_begin_transaction();
	limit_lock_waits();
	open_consumer(&stream, &consumer, USE_ALTER);
	manage_alter(&consumer,
				 &(ConsumerOptions){.settings = "paused=1 crashed=1"});
	close_consumer(&consumer);
	role_commit_transaction();
	crashes_forget(MyDatabaseId, handling.job->consumer);
	ereport(
		WARNING,
		(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		 errmsg("handler of consumer \"%s\" of stream \"%s\" is stopped",
				handling.job->name, handling.stream_name),
		 errdetail("It was running in two crashes of the server."),
		 errhint(
			 "Mend it, and then call stream_ring.alter_consumer with paused => false.")));
}

/* For pg_stat_activity and the log. */
static void
describe_activity(void)
{
	debug_query_string = MemoryContextStrdup(
		handling_context,
		psprintf(
			"handler %s of consumer %s of stream %s: %d events from seq %lld",
			get_func_name(handling.function),
			quote_literal_cstr(handling.job->name),
			quote_literal_cstr(handling.stream_name), handling.claimed,
			(long long) handling.first_seq));
	pgstat_report_activity(STATE_RUNNING, debug_query_string);
}

static void
call_and_commit(void)
{
	int64 began = background_clock_ms();
	int64 took_ms;
	Stream stream;
	Consumer consumer;

	describe_activity();
	call_start_timer(handling.timeout_ms);
	call_function(handling.function, &handling.events);
	took_ms = background_clock_ms() - began;

	open_consumer(&stream, &consumer, USE_LEASE);
	lease_ack(&consumer, handling.grant.lease, NULL);
	close_consumer(&consumer);
	role_commit_transaction();
	call_stop_timer();
	handling.job->conflict_rest_ms = 0;
	portion_succeeded(&handling.job->portion, handling.claimed, took_ms,
					  handling.timeout_ms);
}

/* Become the job's owner, if that has yet to be done and the job is real. */
static bool
assume_owner(void)
{
	static bool assumed;
	static bool loaded;

	if (!assumed)
	{
		bool found;

		role_begin_transaction();
		limit_lock_waits();
		found = find_definition();
		role_abort_transaction();
		if (!found)
			return false;
		role_assume(handling.job->owner);
		assumed = true;
	}

	/* A role that could not log in for lack of a library runs no handler. */
	if (!loaded)
	{
		role_begin_transaction();
		process_session_preload_libraries();
		role_commit_transaction();
		loaded = true;
	}
	return true;
}

static bool
claim_and_call(void)
{
	Stream stream;
	Consumer consumer;
	int guc_level;

	if (!assume_owner())
		return false;
	role_begin_transaction();
	guc_level = limit_lock_waits();
	if (!find_definition() || waits_for_restore())
	{
		role_abort_transaction();
		return false;
	}

	/* Taking the consumer's lock may have brought news of a change. */
	open_consumer(&stream, &consumer, USE_LEASE);
	if (!check_definition(&consumer.def))
	{
		role_abort_transaction();
		return false;
	}
	claim_portion(&consumer);

	/* The claim may have found the first events of a restore of data alone. */
	if (waits_for_restore())
	{
		role_abort_transaction();
		return false;
	}
	if (handling.claimed > 0 && claimed_failed_event())
	{
		record_failure(&consumer);
		return true;
	}
	AtEOXact_GUC(true, guc_level);
	close_consumer(&consumer);
	if (handling.claimed == 0)
	{
		note_next_retry();
		role_commit_transaction();
		portion_recorded(&handling.job->portion);
		return false;
	}
	if (!crashes_begin_call(handling.job->consumer))
	{
		handling.claimed = 0;
		role_abort_transaction();
		stop_handler();
		return false;
	}
	call_and_commit();
	return true;
}

/* Returns the error, after rolling back; or NULL, and whether to go on. */
static ErrorData *
try_claim_and_call(bool *more, bool *timed_out)
{
	ErrorData *volatile error = NULL;

	PG_TRY();
	{
		*more = claim_and_call();
	}
	PG_CATCH();
	{
		HOLD_INTERRUPTS();
		*timed_out = call_stop_timer();
		MemoryContextSwitchTo(handling_context);
		error = CopyErrorData();
		FlushErrorState();
		role_abort_transaction();
		RESUME_INTERRUPTS();
	}
	PG_END_TRY();
	crashes_end_call();
	MemoryContextSwitchTo(handling_context);
	return error;
}

/*
 * An error that no event caused.  The log has it once while it lasts, unless it
 * is to be expected: a lock, a lease that a change to the consumer has ended,
 * or a stream whose consumers run on another server.
 */
static void
note_trouble(const ErrorData *error)
{
	bool locked = error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
				  error->sqlerrcode == ERRCODE_LEASE_LOST;

	handling.outcome->again_ms = 0;
	handling.outcome->rest_ms = locked ? LOCKED_REST_MS : TROUBLE_REST_MS;
	if (locked ||
		error->sqlerrcode == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE ||
		error->sqlerrcode == handling.job->trouble)
		return;
	handling.job->trouble = error->sqlerrcode;
	ereport(
		WARNING,
		(errcode(error->sqlerrcode),
		 errmsg("handler of consumer \"%s\" of stream \"%s\" cannot run: %s",
				handling.job->name, handling.stream_name, error->message),
		 error->detail ? errdetail("%s", error->detail) : 0,
		 error->hint ? errhint("%s", error->hint) : 0));
}

static bool
is_conflict(const ErrorData *error)
{
	return error->sqlerrcode == ERRCODE_T_R_SERIALIZATION_FAILURE ||
		   error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED;
}

/* Try again, later each time.  Conflicts that go on are logged as trouble. */
static void
note_conflict(const ErrorData *error)
{
	Job *job = handling.job;

	if (handling.claimed > 0)
		portion_conflicted(&job->portion, handling.claimed);
	*handling.outcome = (Outcome){.rest_ms = job->conflict_rest_ms};
	if (job->conflict_rest_ms >= TROUBLE_REST_MS)
		note_trouble(error);
	else
		job->conflict_rest_ms = 2 * job->conflict_rest_ms + 1;
}

/* Blame the events that were claimed. */
static void
note_failure(const char *message, bool timed_out)
{
	if (timed_out)
		message = psprintf("the handler timed out after %g s",
						   (double) handling.timeout_ms / 1000);
	portion_failed(&handling.job->portion, handling.claimed, handling.first_seq,
				   message, timed_out);
	handling.claimed = 0;
}

/*
 * Handle the next events, outside any transaction.  Returns whether another may
 * follow at once; if not, *outcome says when.
 */
bool
handle_next(Job *job, Outcome *outcome)
{
	bool more = false;
	bool timed_out = false;
	ErrorData *error;

	if (handling_context == NULL)
		handling_context = AllocSetContextCreate(
			TopMemoryContext, "stream_ring handler", ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(handling_context);
	handling = (Handling){.job = job, .outcome = outcome};

	error = try_claim_and_call(&more, &timed_out);
	if (error != NULL && is_conflict(error) && !timed_out)
		note_conflict(error);
	else if (error != NULL && handling.claimed > 0)
	{
		note_failure(error->message, timed_out);
		more = true;
	}
	else if (error != NULL)
		note_trouble(error);
	else
		job->trouble = 0;

	handling.claimed = 0;
	debug_query_string = NULL;
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextReset(handling_context);
	return more;
}

/* The process is exiting in a turn.  With "blame", that fails the call. */
void
handle_interrupted(bool blame)
{
	bool timed_out = call_stop_timer();

	crashes_end_call();
	if (blame && handling.claimed > 0)
		note_failure("the handler's worker was terminated", timed_out);
}
