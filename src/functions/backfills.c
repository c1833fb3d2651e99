/*
 * backfills.c
 *	  The SQL routines that run a backfill, or ask the server for one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "backfill/backfill.h"
#include "capture/catalog.h"
#include "capture/shard.h"
#include "consumer/consumer.h"
#include "consumer/selection.h"
#include "executor/spi.h"
#include "migration/bookmark.h"
#include "migration/capture_table.h"
#include "migration/need.h"
#include "miscadmin.h"
#include "util/table_name.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "value/args.h"

PG_FUNCTION_INFO_V1(sr_backfill);
PG_FUNCTION_INFO_V1(sr_request_backfill);

/*
 * Whatever the session's default, each step must see what has been committed.
 */
static void
next_transaction(void)
{
	SPI_commit();
	XactIsoLevel = XACT_READ_COMMITTED;
}

static void
require_own_transactions(FunctionCallInfo fcinfo)
{
	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		((CallContext *) fcinfo->context)->atomic)
		ereport(
			ERROR,
			(errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
			 errmsg("backfill cannot run inside a transaction block"),
			 errdetail("It commits as it goes."),
			 errhint(
				 "Call it as a statement of its own, with autocommit on.")));
}

/*
 * Has each node backfill its shards.  No snapshot lasts longer than one.  The
 * nodes may not know of the table's lapses, and would resume from before them.
 */
static void
backfill_shards(const BackfillOrder *order)
{
	MemoryContext context = CurrentMemoryContext;
	int64 lapses = feed_count_lapses(order->feed);
	bool restart = order->restart || need_first(order->feed, &(Need){0});

	for (const char *done = "{}"; done != NULL;)
	{
		next_transaction();
		MemoryContextSwitchTo(context);
		done =
			extension_ask("backfill_shards",
						  (Texts){psprintf("%u", order->feed.table),
								  order->stream_name, order->condition,
								  restart ? "t" : "f", order->consumer, done},
						  false);
	}
	if (order->condition != NULL || order->consumer != NULL ||
		feed_count_lapses(order->feed) != lapses)
		return;

	/* That makes up for what this server knows the table to have missed. */
	bookmark_begin(order->feed, &(Bookmark){0}, 0);
	bookmark_end(order->feed);
}

/*
 * Rights are checked before the lock that keeps other backfills out.  An order
 * that still names a partition is refused at its first step.
 */
Datum
sr_backfill(PG_FUNCTION_ARGS)
{
	BackfillOrder order = {.stream_name = arg_text(fcinfo, 1, "stream"),
						   .condition = arg_text_or_null(fcinfo, 2),
						   .restart = arg_flag(fcinfo, 3),
						   .consumer = arg_text_or_null(fcinfo, 4),
						   .next_transaction = next_transaction};
	CaptureTrigger *trigger;
	bool distributed;
	Oid named;

	arg_require(fcinfo, 0, "table");
	named = PG_GETARG_OID(0);
	trigger = capture_table_find_trigger(named, order.stream_name);
	distributed = trigger && capture_trigger_is_distributed(&trigger->trigger);

	/* A partition is backfilled as part of the table that is captured. */
	order.feed.table = trigger && !distributed && order.condition == NULL
						   ? capture_trigger_top(trigger, NULL)->relid
						   : named;
	capture_table_check(order.feed.table);
	order.feed.stream = stream_lookup(order.stream_name, STREAM_PUBLISH, false);
	require_own_transactions(fcinfo);
	if (named != order.feed.table && !backfill_narrow_to(&order, named))
		order.feed.table = named;

	SPI_connect_ext(SPI_OPT_NONATOMIC);
	if (distributed)
		backfill_shards(&order);
	else if (backfill_run(&order) == BACKFILL_TAKEN)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_IN_USE),
			 errmsg(
				 "table \"%s\" is being backfilled into stream \"%s\" already",
				 get_rel_name(order.feed.table), order.stream_name),
			 errhint(
				 "The view stream_ring.captures shows its progress and its process.")));

	/* What follows the call runs under the session's own isolation level. */
	SPI_commit();
	SPI_finish();
	PG_RETURN_VOID();
}

/* The members by which a table's events name it, were it captured. */
static char *
name_in_events(Oid relid, const char *stream)
{
	CaptureTrigger *trigger = capture_table_find_trigger(relid, stream);
	CaptureOptions options =
		trigger ? capture_options_read(&trigger->trigger) : (CaptureOptions){0};
	char *schema = get_namespace_name(get_rel_namespace(relid));
	char *name = get_rel_name(relid);

	return schema && name ? shard_table_members(&options, schema, name) : "";
}

/* Do other nodes backfill such a table, or with InvalidOid any? */
static bool
is_backfilled_elsewhere(Oid relid, const char *stream)
{
	ListCell *cell;

	foreach(cell, capture_triggers_of(relid, NULL))
	{
		CaptureOptions options =
			capture_options_read(&((CaptureTrigger *) lfirst(cell))->trigger);

		if (options.distributed != NULL && options.backfill_role != NULL &&
			strcmp(options.stream, stream) == 0)
			return true;
	}
	return false;
}

/* Does the consumer's filter, which may be NULL, take a table's rows? */
static bool
wants_table(const Filter *filter, const char *name)
{
	return filter == NULL ||
		   ((filter->ops == 0 || (filter->ops & OpBit(OP_READ)) != 0) &&
			(filter->tables == NIL ||
			 table_name_find(filter->tables, name, strlen(name)) != NULL));
}

Datum
sr_request_backfill(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 1, "consumer");
	Oid table = PG_ARGISNULL(2) ? InvalidOid : PG_GETARG_OID(2);
	int tables = 0;
	Stream stream;
	Consumer consumer;
	Filter *filter;
	ListCell *cell;

	PreventCommandIfReadOnly("request_backfill()");
	arg_stream(fcinfo, &stream, STREAM_READ);
	consumer_open(&consumer, &stream, name, USE_WATCH, false);
	filter = selection_filter(&consumer);
	foreach(cell, feed_list(stream.relid))
	{
		Feed feed = *(Feed *) lfirst(cell);
		char *fed = name_in_events(feed.table, stream.name);

		if ((!OidIsValid(table) ||
			 strcmp(fed, name_in_events(table, stream.name)) == 0) &&
			feed_backfill_role(feed) != NULL && wants_table(filter, fed))
			tables += need_add(feed, (Need){.consumer = name});
	}
	if (tables == 0 && !is_backfilled_elsewhere(table, stream.name))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 OidIsValid(table)
				 ? errmsg(
					   "the server does not backfill that table for consumer \"%s\" of stream \"%s\"",
					   name, stream.name)
				 : errmsg(
					   "the server backfills no table for consumer \"%s\" of stream \"%s\"",
					   name, stream.name),
			 errdetail(
				 "That takes a table that is captured with auto_backfill, not a partition of one, and a consumer whose filter lets its READ events through."),
			 errhint(
				 "Add auto_backfill => true to your call of stream_ring.capture_table, keeping its other options, or run stream_ring.backfill with consumer => %s.",
				 quote_literal_cstr(name))));
	consumer_close(&consumer);
	stream_close(&stream);
	PG_RETURN_INT32(tables);
}
