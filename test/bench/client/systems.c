/*
 * systems.c
 *	  Every command that the benchmark sends, system by system.
 *
 * Each peer is given its fastest form.  The routines of schema "bench" are in
 * setup.sql.  Streams are named s0, s1, ... and consumers c0, c1, ...
 */
#include "systems.h"

const Server postgres = {&postgres_driver, "BENCH_POSTGRES"};
const Server postgres_with_pgq = {&postgres_driver, "BENCH_PGQ"};
const Server redis = {&redis_driver, "BENCH_REDIS"};
const Server redis_fsync = {&redis_driver, "BENCH_REDIS_FSYNC"};
const Server valkey = {&redis_driver, "BENCH_VALKEY"};
const Server valkey_fsync = {&redis_driver, "BENCH_VALKEY_FSYNC"};
const Server nats = {&nats_driver, "BENCH_NATS"};

/* The calls that stream_ring and its ceiling share, given the schema. */
#define PUBLISH(schema) "SELECT " schema ".publish(@stream, @payload)"
#define IN_TWO_PHASES(sql) \
	"BEGIN;" sql ";PREPARE TRANSACTION @gid;COMMIT PREPARED @gid"
#define PUBLISH_TEXT(schema) \
	"SELECT " schema ".publish_batch(@stream, @text_array::text[])"
#define PUBLISH_JSON(schema) \
	"SELECT " schema ".publish_batch(@stream, @json_array)"
#define PUBLISH_DEDUPED(schema) \
	"SELECT " schema \
	".publish_batch(@stream, @json_array, dedupe_ids => @labels)"

/* `bytes` is max_bytes for a stream, and the size of an event for the ceiling.
 */
#define READ(schema, bytes) \
	"SELECT seq, payload FROM " schema ".read(@stream, @seq, {batch}, " bytes \
	")"
#define READ_BATCH(schema, bytes) \
	"SELECT last_seq, events, payloads FROM " schema \
	".read_batch(@stream, @seq, {batch}, " bytes ")"
#define CONSUME(schema, bytes) \
	.ack = "SELECT " schema ".ack('s0', @consumer, @seq)", \
	.request = "SELECT seq, payload FROM " schema \
			   ".consume('s0', @consumer, {batch}, " bytes ")"

/* stream_ring */

#define CREATE_STREAMS \
	"CALL bench.create_streams({streams}, {max_bytes}, {text} = 1, {memory_only} = 0, {dedupe_ids}, {codec});"
#define RING_PUBLISHED \
	"SELECT sum(stream_ring.last_seq('s' || i)) FROM generate_series(0, {streams} - 1) i"
#define RING_RETAINED "SELECT events FROM stream_ring.depth WHERE stream = 's0'"
#define RING_DRAINED \
	"SELECT -sum(lag_events) FROM stream_ring.delivery_age WHERE consumer IS NOT NULL"
#define WORK_ONE(consumer) \
	"SELECT stream_ring.wait_for('s0', '" consumer "', 1);" \
	"SELECT seq, payload, stream_ring.ack_lease('s0', '" consumer "', lease) " \
	"FROM stream_ring.claim('s0', '" consumer "', 1)"

const Call ring_publish = {CALL_WRITES, .request = PUBLISH("stream_ring")};
const Call ring_publish_prepared = {
	CALL_WRITES,
	.before = "SELECT stream_ring.alter_stream('s0', two_phase => true)",
	.request = IN_TWO_PHASES(PUBLISH("stream_ring")),
};
const Call ring_publish_text = {
	CALL_WRITES,
	.request = PUBLISH_TEXT("stream_ring"),
};
const Call ring_publish_json = {
	CALL_WRITES,
	.request = PUBLISH_JSON("stream_ring"),
};
const Call ring_publish_deduped = {
	CALL_WRITES,
	.request = PUBLISH_DEDUPED("stream_ring"),
};
const Call ring_publish_literal = {
	CALL_WRITES,
	.request = "SELECT stream_ring.publish_batch(@stream, @array_literal)",
};
const Call ring_publish_jsonb = {
	CALL_WRITES,
	.request = "SELECT stream_ring.publish_batch(@stream, @json_array::jsonb)",
};
const Call ring_publish_keyed = {
	CALL_WRITES,
	.request =
		"SELECT stream_ring.publish_batch(@stream, @json_array, keys => @labels)",
};
const Call ring_publish_each = {
	CALL_WRITES,
	.request =
		"SELECT count(stream_ring.publish(@stream, p)) FROM unnest(@text_array::text[]) p",
};
const Call ring_publish_bytea = {
	CALL_WRITES,
	.request = "SELECT stream_ring.publish_bytea(@stream, @binary_payload)",
};
static const Call ring_fill_bytea = {
	CALL_WRITES,
	.request =
		"SELECT count(stream_ring.publish_bytea(@stream, convert_to(p, 'UTF8'))) FROM unnest(@text_array::text[]) p",
};
const Call ring_insert = {
	CALL_WRITES,
	.request =
		"INSERT INTO streams.s0 (payload) SELECT unnest(@text_array::text[])::json",
};
const Call ring_copy = {
	CALL_WRITES,
	.request = "COPY streams.s0 (payload) FROM STDIN BINARY",
};
const Call ring_read = {CALL_READS, .request = READ("stream_ring", "67108864")};
const Call ring_read_batch = {CALL_READS,
							  .request = READ_BATCH("stream_ring", "67108864")};
const Call ring_read_text = {
	CALL_READS,
	.request =
		"SELECT seq, payload FROM stream_ring.read_text(@stream, @seq, {batch}, 67108864)",
};
const Call ring_read_bytea = {
	CALL_READS,
	.request =
		"SELECT seq, payload FROM stream_ring.read_bytea(@stream, @seq, {batch}, 67108864)",
};
const Call ring_read_nested = {
	CALL_READS,
	.request = "SELECT * FROM (" READ("stream_ring", "67108864") " OFFSET 0) r",
};
const Call ring_copy_out = {
	CALL_ASKS,
	.request = "COPY (SELECT * FROM streams.s0 LIMIT {batch}) TO '/dev/null'",
};
const Call ring_select = {
	CALL_READS,
	.request =
		"SELECT seq, payload FROM streams.s0 WHERE seq > @seq ORDER BY seq LIMIT {batch}",
};
const Call ring_follow = {
	CALL_FOLLOWS,
	.request =
		"SELECT seq, payload FROM stream_ring.read('s0', @seq, on_gap => 'skip', wait_seconds => 1)",
};
const Call ring_wait_then_read = {
	CALL_FOLLOWS,
	.request =
		"SELECT stream_ring.wait('s0', @seq, 1);"
		"SELECT seq, payload FROM stream_ring.read('s0', @seq, on_gap => 'skip')",
};
const Call ring_work = {
	CALL_WORKS,
	.before =
		"SELECT stream_ring.drop_consumer('s0', 'pool', true), stream_ring.create_consumer('s0', 'pool', 'latest', partitions => {partitions})",
	.request = WORK_ONE("pool"),
};
const Call ring_wait_elsewhere = {
	CALL_ASKS,
	.before =
		"SELECT stream_ring.create_stream('idle', max_bytes => 65536, if_not_exists => true)",
	.request = "SELECT stream_ring.wait('idle', 0, 1)",
};
const Call ring_consume = {
	CALL_DRAINS,
	.before = "CALL bench.rewind_consumers({clients})",
	CONSUME("stream_ring", "67108864"),
	.drained = RING_DRAINED,
	.own_backlog = true,
};
const Call ring_claim = {
	CALL_DRAINS,
	.ack = "SELECT stream_ring.ack_lease('s0', 'c0', @lease, @seq)",
	.request =
		"SELECT lease, seq, payload FROM stream_ring.claim('s0', 'c0', {batch}, 60)",
	.drained = RING_DRAINED,
};

const Fixture ring = {
	CREATE_STREAMS,
	&ring_publish_text,
	"CALL bench.create_consumers({streams}, {consumers})",
	RING_PUBLISHED,
	RING_RETAINED,
};
const Fixture ring_bytea = {
	"SELECT stream_ring.create_stream('s0', max_bytes => {max_bytes}, durable => {memory_only} = 0, payload_type => 'bytea')",
	&ring_fill_bytea,
	NULL,
	RING_PUBLISHED,
	RING_RETAINED,
};
const Fixture ring_attended = {
	CREATE_STREAMS,
	&ring_publish_text,
	"CALL bench.create_consumers({streams}, {consumers});"
	"SELECT stream_ring.create_consumer('s0', 'shared', partitions => {partitions}, max_attempts => 1000000)",
	RING_PUBLISHED,
	RING_RETAINED,
};
const Fixture ring_empty = {CREATE_STREAMS, .published = RING_PUBLISHED};
const Fixture ring_deduping = {
	CREATE_STREAMS, &ring_publish_deduped, NULL, RING_PUBLISHED, RING_RETAINED,
};
const Fixture ring_shared = {
	CREATE_STREAMS,
	&ring_publish_text,
	"SELECT stream_ring.create_consumer('s0', 'c0', partitions => {partitions})",
	RING_PUBLISHED,
	RING_RETAINED,
};

/* Filters.  A waiter's key is its consumer's name: c0, c1, ... */

#define PUBLISH_WITH_KEYS(keys) \
	"SELECT stream_ring.publish_batch(@stream, @text_array::text[], " keys ")"
#define PUBLISH_TO_KEY_BELOW(limit) \
	"SELECT stream_ring.publish('s0', @payload, 'c' || floor(random() * " limit \
	"))"

static const Call ring_fill_one_key = {
	CALL_WRITES,
	.request = PUBLISH_WITH_KEYS("array_fill('hot'::text, ARRAY[{batch}])"),
};
static const Call ring_fill_many_keys = {
	CALL_WRITES,
	.request = PUBLISH_WITH_KEYS(
		"ARRAY(SELECT floor(random() * {keys})::integer FROM generate_series(1, {batch}))"),
};
const Call ring_read_filtered = {
	CALL_READS,
	.request = READ("stream_ring", "67108864, keys => ARRAY['hot']"),
};
const Call ring_publish_to_each = {CALL_WRITES,
								   .request = PUBLISH_TO_KEY_BELOW("500")};
const Call ring_publish_to_few = {CALL_WRITES,
								  .request = PUBLISH_TO_KEY_BELOW("50000")};
const Call ring_follow_key = {
	CALL_FOLLOWS,
	.request =
		"SELECT seq, payload FROM stream_ring.read('s0', greatest(stream_ring.read_position('s0'), @seq), "
		"on_gap => 'skip', wait_seconds => 10, keys => ARRAY[@consumer::text])",
};

const Fixture ring_one_key = {
	CREATE_STREAMS, &ring_fill_one_key, NULL, RING_PUBLISHED, RING_RETAINED,
};
const Fixture ring_tenants_singly = {CREATE_STREAMS, &ring_publish_text,
									 "CALL bench.fill_tenants(1)"};
const Fixture ring_tenants_in_batches = {CREATE_STREAMS, &ring_publish_text,
										 "CALL bench.fill_tenants(100)"};

/* Workers in trouble, and handlers */

#define ROLLED_UP "SELECT coalesce(sum(events), 0) FROM work.rollup"

const Call ring_work_or_fail = {
	CALL_DRAINS,
	.request = "SELECT seq, payload FROM bench.work({batch}, {failing_keys})",
	.drained = RING_DRAINED,
};
const Call ring_claim_nothing = {
	CALL_ASKS,
	.beside =
		"BEGIN; SELECT bench.expect(count(*), 100) FROM stream_ring.claim('s0', 'c0', 100)",
	.request =
		"SELECT bench.expect(count(*), 0) FROM stream_ring.claim('s0', 'c0')",
};
const Call rollup_by_handler = {CALL_WRITES,
								.request = "CALL bench.roll_up_by_handler()"};
const Call rollup_by_loop = {CALL_WRITES,
							 .request = "CALL bench.roll_up_by_loop()"};

const Fixture ring_many_keys = {
	CREATE_STREAMS,
	&ring_fill_many_keys,
	"SELECT stream_ring.create_consumer('s0', 'c0', partitions => {partitions})",
	RING_PUBLISHED,
	RING_RETAINED,
};
const Fixture ring_hot_key = {
	CREATE_STREAMS, &ring_fill_one_key,
	"CALL bench.create_hot_consumer({partitions}, false)"};
const Fixture ring_hot_key_after_gap = {
	CREATE_STREAMS, &ring_fill_one_key,
	"CALL bench.create_hot_consumer({partitions}, true)"};

const Fixture ring_to_roll_up = {
	CREATE_STREAMS,
	&ring_fill_many_keys,
	"CALL bench.create_rollup()",
	ROLLED_UP,
};
const Fixture ring_timed_by_handler = {
	CREATE_STREAMS "CALL bench.create_timing_handler();"
				   "CALL bench.create_idle_handlers({consumers})",
	.published = RING_PUBLISHED,
};

/* Keys that must not wait for each other */

#define CREATE_JOBS \
	CREATE_STREAMS "CALL bench.create_jobs({fill}, {keys}, {partitions})"
#define PASS_BACKLOG "CALL bench.pass_backlog()"

const Call webhook_publish = {
	CALL_WRITES,
	.request =
		"SELECT stream_ring.publish('s0', @payload, bench.pick_tenant())",
};
const Call webhook_send = {CALL_ASKS, .request = "CALL bench.send_webhooks()"};
const Call ring_swap_in_hand = {
	CALL_DRAINS,
	.before = "CALL bench.take_in_hand({in_hand}, {batch})",
	.request =
		"SELECT seq, payload FROM bench.swap_in_hand({in_hand}, {batch})",
	.drained = RING_DRAINED,
};
const Call ring_pass_backlog = {CALL_ASKS, .request = PASS_BACKLOG};
const Call ring_publish_behind_backlog = {
	CALL_WRITES,
	.before = PASS_BACKLOG,
	.request = PUBLISH_TO_KEY_BELOW("{keys}"),
};
const Call ring_work_behind_backlog = {CALL_WORKS, .request = WORK_ONE("c0")};
const Call ring_work_slowly = {CALL_WRITES,
							   .request = "CALL bench.work_slowly(0.01)"};
const Call ring_drain_hold = {
	CALL_WRITES,
	.before =
		"SELECT bench.expect(stream_ring.retry_now('s0', 'c0'), least({keys}, {fill}))",
	.request = "CALL bench.drain()",
};

const Fixture ring_webhooks = {
	CREATE_STREAMS "CALL bench.create_webhooks({partitions})",
	.published = RING_PUBLISHED,
};
const Fixture ring_behind_backlog = {
	CREATE_STREAMS,
	&ring_fill_one_key,
	"SELECT stream_ring.create_consumer('s0', 'c0', partitions => {partitions}), stream_ring.publish('s0', '0', 'other')",
	RING_PUBLISHED,
	RING_RETAINED,
};
const Fixture ring_slow_jobs = {CREATE_JOBS,
								.published = "SELECT bench.jobs_done()"};
const Fixture ring_held = {CREATE_JOBS, .ready = "CALL bench.hold_all()",
						   .published = RING_DRAINED};

/* The ceiling: noop/noop.c */

const Fixture nothing = {0};

const Call noop_publish = {CALL_WRITES, .request = PUBLISH("noop")};
const Call noop_publish_text = {CALL_WRITES, .request = PUBLISH_TEXT("noop")};
const Call noop_publish_json = {CALL_WRITES, .request = PUBLISH_JSON("noop")};
const Call noop_publish_deduped = {
	CALL_WRITES,
	.request = PUBLISH_DEDUPED("noop"),
};
const Call noop_log = {CALL_WRITES,
					   .request = "SELECT noop.log(@stream, @payload)"};
const Call noop_log_json = {
	CALL_WRITES,
	.request = "SELECT noop.log(@stream, @json_array)",
};
const Call noop_read = {CALL_READS, .request = READ("noop", "{event_bytes}")};
const Call noop_read_batch = {CALL_READS,
							  .request = READ_BATCH("noop", "{event_bytes}")};
const Call noop_consume = {CALL_READS, CONSUME("noop", "{event_bytes}")};
const Call noop_ask = {CALL_ASKS, .request = "SELECT noop.publish('s0', '')"};

/*
 * Tables, PgQ and NOTIFY.  They are spared two costs that a stream pays: their
 * payloads are text, which is not validated, and nothing trims them.
 */

#define CREATE_TABLE "CALL bench.create_table({memory_only} = 0)"
#define TABLE_ROWS "SELECT count(*) FROM work.events"
#define TABLE_INSERT_ONE "INSERT INTO work.events (payload) VALUES (@payload)"
#define PGQ_ROWS "SELECT count(*) FROM pgq.event_1"

const Call table_insert_one = {CALL_WRITES, .request = TABLE_INSERT_ONE};
const Call table_insert_prepared = {CALL_WRITES,
									.request = IN_TWO_PHASES(TABLE_INSERT_ONE)};
const Call table_insert = {
	CALL_WRITES,
	.request =
		"INSERT INTO work.events (payload) SELECT unnest(@text_array::text[])",
};
const Call table_insert_json = {
	CALL_WRITES,
	.request =
		"INSERT INTO work.events (payload) SELECT unnest(@text_array::text[])::json",
};
const Call table_copy = {
	CALL_WRITES,
	.request = "COPY work.events (payload) FROM STDIN BINARY",
};

/* The row lock is the lease and COMMIT the ack, so a batch costs one flush. */
const Call table_claim = {
	CALL_DRAINS,
	.ack = "COMMIT",
	.request =
		"BEGIN;"
		"DELETE FROM work.events WHERE ctid = ANY (ARRAY("
		"SELECT ctid FROM work.events ORDER BY seq LIMIT {batch} FOR UPDATE SKIP LOCKED)) "
		"RETURNING seq, payload",
	.drained = "SELECT -count(*) FROM work.events",
};

/* PgQ's documented bulk path: straight into the queue's current table. */
const Call pgq_insert = {
	CALL_WRITES,
	.request =
		"INSERT INTO pgq.event_1_0 (ev_data) SELECT unnest(@text_array::text[])",
};
const Call pgq_copy = {
	CALL_WRITES,
	.request = "COPY pgq.event_1_0 (ev_data) FROM STDIN BINARY",
};

const Call notify = {
	CALL_WRITES,
	.request = "SELECT pg_notify('events', @payload)",
};
const Call notify_follow = {CALL_FOLLOWS, .channel = "events"};
const Call table_notify = {
	CALL_WRITES,
	.request = TABLE_INSERT_ONE "; NOTIFY events",
};
const Call table_follow = {
	CALL_FOLLOWS,
	.channel = "events",
	.request =
		"SELECT seq, payload FROM work.events WHERE seq > @seq ORDER BY seq LIMIT 1000",
};

const Fixture table = {CREATE_TABLE, .published = TABLE_ROWS};
const Fixture table_of_json = {
	"CALL bench.create_table({memory_only} = 0, 'json')",
	.published = TABLE_ROWS,
};
const Fixture table_queue = {
	CREATE_TABLE, &table_insert, "VACUUM ANALYZE work.events",
	TABLE_ROWS,	  TABLE_ROWS,
};
const Fixture pgq = {"CALL bench.create_pgq()", .published = PGQ_ROWS};

/*
 * Timers, and a table of them.  Both take their ids from one sequence.  A row
 * is deleted as it is taken, which spares the table a lease.
 */

#define CREATE_TIMERS "CALL bench.create_timers({delay_ms})"
#define NEW_ID "nextval('work.ids')"
#define LAST_ID "currval('work.ids')"
#define IDS_USED "(SELECT last_value FROM work.ids)"
#define SOON "clock_timestamp() + {delay_ms} * interval '1 ms'"
#define TOMORROW "clock_timestamp() + interval '1 day'"
#define AT_BURST "(SELECT due_at FROM work.burst)"
#define AWAIT_BURST "CALL bench.await_burst()"

#define RING_SCHEDULE(payload, due_at, id) \
	"SELECT stream_ring.schedule('s0', " payload ", " due_at ", id => " id ")"
#define TABLE_SCHEDULE(payload, due_at, id) \
	"INSERT INTO work.timers SELECT " id ", " due_at ", " payload
#define FILL_TIMERS(schedule, due_at) \
	&(const Call) \
	{ \
		CALL_WRITES, \
			.request = schedule("p", due_at, \
								NEW_ID) " FROM unnest(@text_array::text[]) p" \
	}
#define RING_CANCEL(new_id, id) \
	"BEGIN;" RING_SCHEDULE( \
		"@payload", TOMORROW, \
		new_id) "; COMMIT; SELECT stream_ring.unschedule('s0', " id ")"
#define TABLE_CANCEL(new_id, id) \
	"BEGIN;" TABLE_SCHEDULE( \
		"@payload", TOMORROW, \
		new_id) "; COMMIT; DELETE FROM work.timers WHERE id = " id
#define TAKE_DUE(limit) \
	"DELETE FROM work.timers WHERE ctid = ANY (ARRAY(" \
	"SELECT ctid FROM work.timers WHERE due_at <= statement_timestamp() " \
	"ORDER BY due_at LIMIT " limit \
	" FOR UPDATE SKIP LOCKED)) RETURNING id AS seq, payload"
#define TABLE_TIMERS_GONE "SELECT " IDS_USED " - count(*) FROM work.timers"
#define VACUUM_RING_TIMERS "VACUUM ANALYZE stream_ring._timer"
#define VACUUM_TABLE_TIMERS "VACUUM ANALYZE work.timers"

const Call ring_schedule = {
	CALL_WRITES,
	.request = RING_SCHEDULE("@payload", SOON, NEW_ID),
};
const Call table_schedule = {
	CALL_WRITES,
	.request = TABLE_SCHEDULE("@payload", SOON, NEW_ID),
};

/* It sleeps only when nothing is due, and for as short a time as there is. */
const Call table_poll = {
	CALL_FOLLOWS,
	.request =
		"SELECT pg_sleep(0.001) WHERE (SELECT min(due_at) FROM work.timers) > statement_timestamp();" TAKE_DUE(
			"1000"),
};

const Call ring_cancel = {
	CALL_WRITES,
	.request = RING_CANCEL(NEW_ID, LAST_ID),
};
const Call table_cancel = {
	CALL_WRITES,
	.request = TABLE_CANCEL(NEW_ID, "(SELECT " LAST_ID ")"),
};

/* The sequence still counts the calls. */
const Call ring_cancel_one_id = {
	CALL_WRITES,
	.request = RING_CANCEL("0 * " NEW_ID, "0"),
};
const Call table_cancel_one_id = {
	CALL_WRITES,
	.request = TABLE_CANCEL("0 * " NEW_ID, "0"),
};

/* A worker waits only after an empty claim. */
const Call ring_claim_burst = {
	CALL_DRAINS,
	.before =
		"SELECT stream_ring.create_consumer('s0', 'c0', partitions => {partitions})",
	.gate = AWAIT_BURST,
	.ack = "SELECT stream_ring.ack_lease('s0', 'c0', @lease, @seq)",
	.request =
		"SELECT stream_ring.wait_for('s0', 'c0', 0.01) WHERE @held = 0;"
		"SELECT lease, seq, payload FROM stream_ring.claim('s0', 'c0', {batch}, 60)",
	.drained = "SELECT stream_ring.last_seq('s0') - bench.lag()",
};
const Call table_take_burst = {
	CALL_DRAINS,
	.gate = AWAIT_BURST,
	.request = TAKE_DUE("{batch}"),
	.drained = TABLE_TIMERS_GONE,
};

const Fixture ring_timers = {
	CREATE_STREAMS CREATE_TIMERS,
	FILL_TIMERS(RING_SCHEDULE, TOMORROW),
	VACUUM_RING_TIMERS,
	RING_PUBLISHED,
};
const Fixture ring_timers_to_cancel = {
	CREATE_STREAMS CREATE_TIMERS,
	FILL_TIMERS(RING_SCHEDULE, TOMORROW),
	VACUUM_RING_TIMERS,
	"SELECT " IDS_USED " - count(*) FROM stream_ring.scheduled('s0')",
};
const Fixture table_timers = {
	CREATE_TIMERS,
	FILL_TIMERS(TABLE_SCHEDULE, TOMORROW),
	VACUUM_TABLE_TIMERS,
	TABLE_TIMERS_GONE,
};
const Fixture ring_burst = {
	CREATE_STREAMS CREATE_TIMERS,
	FILL_TIMERS(RING_SCHEDULE, AT_BURST),
	VACUUM_RING_TIMERS,
};
const Fixture table_burst = {
	CREATE_TIMERS,
	FILL_TIMERS(TABLE_SCHEDULE, AT_BURST),
	VACUUM_TABLE_TIMERS,
};

/* Redis and Valkey */

/* A script that turns a reply of names and values into a Lua table, t. */
#define REDIS_FIELDS(reply, result) \
	"EVAL 'local r = " reply " local t = cjson.decode(\"[]\") " \
	"for i = 1, #r, 2 do t[r[i]] = r[i + 1] end return " result "' 1 s0"
#define REDIS_PUBLISHED \
	REDIS_FIELDS("redis.call(\"XINFO\", \"STREAM\", KEYS[1])", \
				 "t[\"entries-added\"]")
#define REDIS_DRAINED \
	REDIS_FIELDS("redis.call(\"XINFO\", \"GROUPS\", KEYS[1])[1]", \
				 "(t[\"entries-read\"] or 0) - t.pending")
#define REDIS_CREATE "XGROUP CREATE s0 workers 0 MKSTREAM"

const Call redis_add_one = {
	CALL_WRITES,
	.request = "XADD s0 MAXLEN ~ {bound_events} 0-* p @payload",
};

/* One trim for the batch costs Redis less than MAXLEN on each event. */
#define REDIS_ADD "XADD s0 0-* p @payload; XTRIM s0 MAXLEN ~ {bound_events}"
const Call redis_add = {CALL_WRITES, .request = REDIS_ADD};

/*
 * Redis flushes after each 16 kB of a bare pipeline, but only once for a
 * transaction.
 */
const Call redis_add_atomic = {
	CALL_WRITES,
	.request = "MULTI;" REDIS_ADD "; EXEC",
};
const Call redis_range = {
	CALL_READS,
	.request = "XRANGE s0 (0-@seq + COUNT {batch}",
};
const Call redis_follow = {
	CALL_FOLLOWS,
	.request = "XREAD COUNT 1000 BLOCK 1000 STREAMS s0 0-@seq",
};
const Call redis_claim = {
	CALL_DRAINS,
	.ack = "XACK s0 workers @ids",
	.request = "XREADGROUP GROUP workers w COUNT {batch} STREAMS s0 >",
	.drained = REDIS_DRAINED,
};

const Fixture redis_stream = {
	NULL, &redis_add_atomic, NULL, REDIS_PUBLISHED, "XLEN s0", 512 * KB,
};
const Fixture redis_empty = {
	REDIS_CREATE "; XGROUP DESTROY s0 workers",
	.published = REDIS_PUBLISHED,
};
const Fixture redis_group = {
	REDIS_CREATE, &redis_add_atomic, NULL, REDIS_PUBLISHED, "XLEN s0", 512 * KB,
};

/* NATS JetStream */

const Call nats_publish = {CALL_WRITES, .request = "s0"};
const Fixture nats_stream = {
	"create {bound_events}", &nats_publish, NULL, "published", "retained",
};

/*
 * Row capture: one statement inserts a batch of rows, and a trigger records
 * each.
 */

#define CREATE_CAPTURED \
	"CALL bench.create_captured({columns}, {batch}, {rich_types} = 1);"
#define CREATE_OUTBOX "CALL bench.create_outbox();"
#define OUTBOX_ROWS "SELECT count(*) FROM work.outbox"
#define CAPTURED_ROWS "SELECT count(*) FROM work.captured"
#define ON_ROW(function) \
	"CREATE TRIGGER capture AFTER INSERT ON work.captured FOR EACH ROW EXECUTE FUNCTION " function
#define ON_STATEMENT(function) \
	"CREATE TRIGGER capture AFTER INSERT ON work.captured REFERENCING NEW TABLE AS new_rows " \
	"FOR EACH STATEMENT EXECUTE FUNCTION " function
#define BY_RING(trigger) \
	CREATE_STREAMS trigger("stream_ring.capture('s0')"), &ring_publish_text, \
		NULL, RING_PUBLISHED, RING_RETAINED

const Call captured_insert = {
	CALL_WRITES,
	.request = "INSERT INTO work.captured TABLE work.source",
};

const Fixture uncaptured = {CREATE_CAPTURED, .published = CAPTURED_ROWS};
const Fixture captured_by_ring = {CREATE_CAPTURED BY_RING(ON_ROW)};
const Fixture captured_by_ring_statement = {
	CREATE_CAPTURED BY_RING(ON_STATEMENT),
};
const Fixture captured_by_outbox = {
	CREATE_CAPTURED CREATE_OUTBOX ON_ROW("bench.outbox_row()"),
	.published = OUTBOX_ROWS,
};
const Fixture captured_by_outbox_statement = {
	CREATE_CAPTURED CREATE_OUTBOX ON_STATEMENT("bench.outbox_statement()"),
	.published = OUTBOX_ROWS,
};
const Fixture captured_by_pgq = {
	CREATE_CAPTURED "CALL bench.create_pgq();" ON_ROW("pgq.jsontriga('q')"),
	.published = PGQ_ROWS,
};
const Fixture captured_by_noop = {
	CREATE_CAPTURED ON_ROW("noop.capture('s0')"),
	.published = CAPTURED_ROWS,
};

/* Wide rows: one statement sets a counter in each. */

#define CREATE_WIDE "CALL bench.create_wide({batch});"
#define WIDE_BY_RING(options) \
	{ \
		CREATE_WIDE CREATE_STREAMS \
			"SELECT stream_ring.capture_table('work.captured', 's0'" options \
			")", \
			.published = RING_PUBLISHED \
	}

const Call wide_update = {
	CALL_WRITES,
	.request = "UPDATE work.captured SET hits = hits + 1",
};

const Fixture wide_uncaptured = {
	CREATE_WIDE, .published = "SELECT sum(hits) FROM work.captured"};
const Fixture wide_whole = WIDE_BY_RING("");
const Fixture wide_old_key = WIDE_BY_RING(", old_columns => ARRAY[]::text[]");
const Fixture wide_only_changed = WIDE_BY_RING(", only_changed => true");

/* One event in each transaction, by a loop inside the server. */

#define CREATE_ACCOUNTS "CALL bench.create_accounts({batch});"
#define ACCOUNT_HITS "SELECT sum(hits) FROM work.captured"
#define ON_UPDATE(function) \
	"CREATE TRIGGER capture AFTER UPDATE ON work.captured FOR EACH ROW EXECUTE FUNCTION " function

const Call commit_each = {
	CALL_WRITES, .request = "CALL bench.commit_each(@text_array::text[])"};
const Call ring_commit_each = {
	CALL_WRITES, .request = "CALL bench.publish_each(@text_array::text[])"};
const Call table_commit_each = {
	CALL_WRITES, .request = "CALL bench.insert_each(@text_array::text[])"};
const Call noop_commit_each = {
	CALL_WRITES, .request = "CALL bench.log_each(@text_array::text[])"};
const Call ring_commit_in_turn = {
	CALL_WRITES,
	.request = "CALL bench.publish_in_turn(@text_array::text[], {streams})",
};
const Call account_update_each = {CALL_WRITES,
								  .request = "CALL bench.update_each({batch})"};

const Fixture accounts_uncaptured = {CREATE_ACCOUNTS,
									 .published = ACCOUNT_HITS};
const Fixture accounts_by_ring = {
	CREATE_ACCOUNTS CREATE_STREAMS
	"SELECT stream_ring.capture_table('work.captured', 's0')",
	&ring_publish_text,
	NULL,
	RING_PUBLISHED,
	RING_RETAINED,
};
const Fixture accounts_by_outbox = {
	CREATE_ACCOUNTS CREATE_OUTBOX ON_UPDATE("bench.outbox_row()"),
	.published = OUTBOX_ROWS,
};
const Fixture accounts_by_noop = {
	CREATE_ACCOUNTS ON_UPDATE("noop.capture('s0')"),
	.published = ACCOUNT_HITS,
};

/* Backfill: one call copies a table that holds a batch of rows. */

#define CREATE_FILLED \
	CREATE_CAPTURED "INSERT INTO work.captured TABLE work.source;"
#define VACUUM_FILLED "VACUUM ANALYZE work.captured"

const Call backfill_ring = {
	CALL_WRITES,
	.request =
		"CALL stream_ring.backfill('work.captured', 's0', restart => true)"};
const Call backfill_outbox = {CALL_WRITES,
							  .request = "CALL bench.copy_to_outbox()"};
const Call backfill_copy = {
	CALL_WRITES,
	.request = "COPY (SELECT to_json(t) FROM work.captured t) TO STDOUT",
};

/* The count leaves out the marks, of which each backfill has two. */
const Fixture filled_for_ring = {
	CREATE_FILLED CREATE_STREAMS
	"SELECT stream_ring.capture_table('work.captured', 's0')",
	.ready = VACUUM_FILLED,
	.published = "SELECT stream_ring.last_seq('s0') / ({batch} + 2) * {batch}",
};
const Fixture filled_for_outbox = {
	CREATE_FILLED CREATE_OUTBOX,
	.ready = VACUUM_FILLED,
	.published = OUTBOX_ROWS,
};
const Fixture filled_for_copy = {CREATE_FILLED, .ready = VACUUM_FILLED};

/*
 * pgbench's standard workload, in which each transaction updates one account.
 */

#define HISTORY_ROWS "SELECT count(*) FROM pgbench_history"
#define ON_ACCOUNT(function) \
	"CREATE TRIGGER capture AFTER INSERT OR UPDATE OR DELETE ON pgbench_accounts " \
	"FOR EACH ROW EXECUTE FUNCTION " function

const Call pgbench = {.kind = CALL_PGBENCH};

const Fixture pgbench_uncaptured = {.published = HISTORY_ROWS};
const Fixture pgbench_by_ring = {BY_RING(ON_ACCOUNT)};
const Fixture pgbench_by_outbox = {
	CREATE_OUTBOX ON_ACCOUNT("bench.outbox_row()"),
	.published = OUTBOX_ROWS,
};
const Fixture pgbench_by_noop = {
	ON_ACCOUNT("noop.capture('s0')"),
	.published = HISTORY_ROWS,
};
