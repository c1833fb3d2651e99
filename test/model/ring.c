/*
 * ring.c
 *	  Runs the page format and the window's arithmetic against a plain array
 *	  that has one entry per number.  SEED repeats a run.
 *
 * Each round is a stream of random size, whose pages get their blocks as a
 * journal's do.  Batches are appended, voided, dropped, evicted and trimmed at
 * random, the stream is grown, shrunk and compacted, and after every step the
 * pages must parse to the array's events.
 */
#include "postgres_fe.h"

#include "common/pg_prng.h"
#include "format/erasure.h"
#include "format/meta.h"

#define ROUNDS 60
#define STEPS 400
#define MAX_NUMBERS (STEPS * 64)
#define MAX_PAGES 40
#define MAX_BLOCKS (4 * MAX_PAGES)

typedef enum State
{
	STORED,
	STORED_VOID,
	LOST,
	UNUSED
} State;

typedef struct Model
{
	int64 max_bytes;
	int failures; /* voids and forks so far; past MAX_RANGES, ranges may merge
				   */
	StreamState state;
	State states[MAX_NUMBERS];
	uint32 payload_bytes[MAX_NUMBERS];
	PGAlignedBlock blocks[MAX_BLOCKS];
} Model;

typedef enum Check
{
	CHECK_EVENTS,
	CHECK_ERASED,
	CHECK_PAGES,
	CHECK_BOUND,
	CHECK_EXACT,
	CHECK_UPPER,
	CHECK_POSITION,
	CHECK_LOSSES,
	CHECK_VALID,
	CHECK_META,
	CHECK_FILE,
	CHECKS
} Check;

static const char *const check_names[CHECKS] = {
	"the pages parse to the stored events",
	"erasing leaves of a payload only a captured event's head",
	"each page names the batch that holds its first byte",
	"a stream stays within max_bytes",
	"counts are exact while the ranges have room",
	"merged ranges never hide a loss or an event",
	"a position handed out skips only unused numbers",
	"listed losses add up and lie in their range",
	"the state stays valid",
	"the meta page gives the state back",
	"a compacted file is within its limit",
};

static int64 passes[CHECKS];
static int64 fails[CHECKS];
static pg_prng_state prng;
static Model model;

static void
check(Check which, bool ok)
{
	(ok ? passes : fails)[which]++;
}

static int64
between(int64 low, int64 high)
{
	return (int64) pg_prng_uint64_range(&prng, low, high);
}

/*
 * The same every time for one number.  Every third event has a key, and most
 * even ones are captured.
 */
static Event
event_for(int64 seq)
{
	static char text[MAX_PAGES * BLCKSZ + 256];
	Event event = {.key = seq % 3 ? NULL : text + seq % 7,
				   .key_bytes = seq % 3 ? 0 : seq % 200,
				   .payload = text + seq % 251,
				   .payload_bytes = model.payload_bytes[seq],
				   .headers = seq % 5 ? NULL : text + seq % 11,
				   .headers_bytes = seq % 5 ? 0 : seq % 100};

	for (int i = 0; text[sizeof(text) - 1] == 0; i++)
		text[i] = (char) (1 + i * 31 % 251);
	if (seq % 2 == 0 && event.payload_bytes > 0)
	{
		event.op = (uint8) (OP_INSERT + seq / 2 % OP_BACKFILL_END);
		event.head_bytes =
			(uint16) Min(seq % (MAX_HEAD_BYTES + 1), event.payload_bytes - 1);
	}
	return event;
}

static char *
page_at(uint64 number)
{
	return model.blocks[layout_block(&model.state.cold.layout, (int64) number)]
		.data;
}

static void
read_bytes(uint64 pos, size_t bytes, void *out)
{
	for (size_t done = 0, part; done < bytes; done += part)
	{
		part = Min(bytes - done, (size_t) (BLCKSZ - PosOffset(pos + done)));
		memcpy((char *) out + done,
			   page_at(PosPage(pos + done)) + PosOffset(pos + done), part);
	}
}

static Batch
batch_at(uint64 pos)
{
	Batch batch = {.pos = pos};
	char bytes[LONG_HEADER_BYTES];

	read_bytes(pos, SHORT_HEADER_BYTES, bytes);
	read_bytes(pos, batch_header_length(bytes), bytes);
	if (!batch_header_decode(bytes, &batch.header))
	{
		printf("Bail out! a batch's header does not parse\n");
		exit(1);
	}
	return batch;
}

static int64
block_limit(void)
{
	return layout_limit(model.max_bytes, 0);
}

/* Evict the tail's batch, or with inside, only some of its events. */
static void
evict(LossReason reason, bool inside)
{
	StreamState *state = &model.state;
	Batch batch = batch_at(state->hot.tail.pos);
	const BatchHeader *header = &batch.header;
	int64 seq = inside ? between(Max(header->first_seq, state->hot.tail.seq),
								 BatchEndSeq(header) - 1)
					   : BatchEndSeq(header);
	Mark to = {inside ? batch.pos : BatchEndPos(&batch), seq,
			   state_ordinal(state, header->ordinal) + seq - header->first_seq};

	for (int64 n = header->first_seq; n < seq; n++)
		model.states[n] = model.states[n] == STORED		   ? LOST
						  : model.states[n] == STORED_VOID ? UNUSED
														   : model.states[n];
	state_evict(state, &to, reason, 0, 0, 0);
}

static void
make_room(uint64 bytes)
{
	const StateHot *hot = &model.state.hot;

	while (hot->head.pos + bytes - hot->tail.pos >
		   page_data_capacity(model.max_bytes))
		evict(LOSS_SIZE, false);
}

static void
write_pages(const BatchImage *image, int64 first_live_page)
{
	const Batch *batch = &image->batch;

	for (uint64 number = PosEndPage(batch->pos);
		 number < PosEndPage(BatchEndPos(batch)); number++)
		check(CHECK_FILE,
			  layout_add_page(&model.state.cold.layout,
							  (LivePages){first_live_page, (int64) number},
							  block_limit(), true));
	for (uint64 number = PosPage(batch->pos);
		 PageStartPos(number) < BatchEndPos(batch); number++)
		page_write_batch(page_at(number), number, image);
}

static void
append(bool commit)
{
	static char events[MAX_PAGES * BLCKSZ];
	StateHot *hot = &model.state.hot;
	int64 capacity = (int64) page_data_capacity(model.max_bytes);
	int count = (int) between(1, between(1, 20));
	int64 largest =
		between(0, 9) ? 300 : (capacity - LONG_HEADER_BYTES) / count - 325;
	BatchImage image = {
		.batch.header = {.state = BATCH_OPEN,
						 .is_long = between(0, 1),
						 .lacks_origins = hot->head.seq % 4 == 0,
						 .first_seq = hot->head.seq,
						 .txn = hot->head.seq,
						 .events = count},
		.stored = events};
	BatchHeader *header = &image.batch.header;
	int64 first_live_page;

	for (int64 seq = hot->head.seq; seq < hot->head.seq + count; seq++)
	{
		Event event;

		model.payload_bytes[seq] = (uint32) between(0, largest);
		model.states[seq] = commit ? STORED : STORED_VOID;
		event = event_for(seq);
		header->raw_bytes += event_encode(&event, events + header->raw_bytes);
	}
	header->stored_bytes = header->raw_bytes;
	header->crc = crc_of(events, header->stored_bytes);

	make_room(BatchBytes(header));
	first_live_page = StateLivePages(&model.state).first;
	state_place(hot, &image);
	write_pages(&image, first_live_page);
	state_settle(&model.state, &image.batch, commit);
	model.failures += !commit;
}

/* Move some pages below the limit.  False if none can be. */
static bool
compact(void)
{
	Layout *layout = &model.state.cold.layout;
	Layout moved = *layout;
	LivePages live = StateLivePages(&model.state);
	LivePages run;
	int64 block;

	if (!layout_plan_move(layout, live, block_limit(), between(1, 8), &run,
						  &block) ||
		!layout_move(&moved, live, run, block))
		return false;
	for (int64 page = run.first; page < run.end; page++)
		memcpy(model.blocks[block++].data, page_at(page), BLCKSZ);
	*layout = moved;
	return true;
}

/* Change max_bytes, and compact the file not at all, in part or wholly. */
static void
resize(void)
{
	model.max_bytes =
		between((int64) 4 * BLCKSZ, (int64) (MAX_PAGES - 2) * BLCKSZ);
	make_room(0);
	for (int64 steps = between(0, 1) ? between(0, 3) : MAX_BLOCKS; steps > 0;
		 steps--)
		if (!compact())
		{
			check(CHECK_FILE, layout_end_block(&model.state.cold.layout,
											   StateLivePages(&model.state)) <=
								  block_limit());
			break;
		}
}

static void
check_meta(void)
{
	static PGAlignedBlock page;
	static PGAlignedBlock again;
	StreamState read;
	int end;

	page_init(page.data, META_PAGE_NUMBER, NULL);
	end = meta_encode(&model.state.hot, &model.state.cold, page.data);
	check(CHECK_META,
		  meta_decode(page.data, &read) &&
			  memcmp(&read.hot, &model.state.hot, sizeof(StateHot)) == 0 &&
			  read.cold.layout.length == model.state.cold.layout.length &&
			  meta_encode(&read.hot, &read.cold, again.data) == end &&
			  memcmp(page.data + PAGE_HEADER_BYTES,
					 again.data + PAGE_HEADER_BYTES,
					 end - PAGE_HEADER_BYTES) == 0);
	page.data[between(PAGE_HEADER_BYTES, end - 1)] ^= 1;
	check(CHECK_META, !meta_decode(page.data, &read));
}

static void
skip_numbers(State kind)
{
	StreamState *state = &model.state;
	int64 count = between(1, 40);

	for (int64 seq = state->hot.head.seq; seq < state->hot.head.seq + count;
		 seq++)
		model.states[seq] = kind;
	if (kind == LOST)
		state_drop(state, count, LOSS_DROPPED, 0);
	else
	{
		state_fork(state, state->hot.head.seq - 1, count);
		model.failures++;
	}
}

static int64
count_states(int64 first, int64 last, State one, State other)
{
	int64 count = 0;

	for (int64 seq = first; seq <= last; seq++)
		count += model.states[seq] == one || model.states[seq] == other;
	return count;
}

/* Erase each of a batch's events in turn, and see what is left of them. */
static void
check_erasing(const BatchHeader *header, char *events)
{
	const char *end = events + header->raw_bytes;
	const char *p = events;

	for (int64 seq = header->first_seq; seq < BatchEndSeq(header); seq++)
	{
		Event wanted = event_for(seq);
		Erasure erasure = {&(int64){seq}, 1, .keep_key = seq % 5 < 3};
		Event kept = erase_event(&wanted, erasure.keep_key);
		Event found;

		erase_events(&erasure, header, events);
		p = event_decode(p, end, &found);
		check(
			CHECK_ERASED,
			p != NULL && found.op == wanted.op &&
				found.erased == erase_would_change(&wanted, erasure.keep_key) &&
				(found.key == NULL) == (kept.key == NULL) &&
				found.key_bytes == kept.key_bytes &&
				(kept.key == NULL ||
				 memcmp(found.key, kept.key, kept.key_bytes) == 0) &&
				found.payload_bytes ==
					(found.erased ? wanted.head_bytes : wanted.payload_bytes) &&
				memcmp(found.payload, wanted.payload, found.payload_bytes) ==
					0);
		if (p == NULL)
			return;
		for (const char *rest = found.payload + found.payload_bytes; rest < p;
			 rest++)
			if (*rest != 0)
				check(CHECK_ERASED, false);
	}
}

/* Returns how many events the batch has from the tail on. */
static int64
check_batch(const Batch *batch)
{
	static char events[MAX_PAGES * BLCKSZ];
	const BatchHeader *header = &batch->header;
	const char *p = events;
	int64 first = Max(header->first_seq, model.state.hot.tail.seq);

	read_bytes(batch->pos + BatchEventsOffset(header), header->raw_bytes,
			   events);
	for (int64 seq = header->first_seq; seq < BatchEndSeq(header) && p != NULL;
		 seq++)
	{
		Event wanted = event_for(seq);
		Event found;

		p = batch_decode_event(header, p, events + header->raw_bytes, &found);
		check(CHECK_EVENTS,
			  p != NULL && (seq < first || model.states[seq] <= STORED_VOID) &&
				  found.op == wanted.op &&
				  found.head_bytes == wanted.head_bytes &&
				  !found.key == !wanted.key &&
				  found.key_bytes == wanted.key_bytes &&
				  found.headers_bytes == wanted.headers_bytes &&
				  !found.headers == !wanted.headers &&
				  (!found.headers || memcmp(found.headers, wanted.headers,
											wanted.headers_bytes) == 0) &&
				  found.payload_bytes == wanted.payload_bytes &&
				  (!found.key ||
				   memcmp(found.key, wanted.key, wanted.key_bytes) == 0) &&
				  memcmp(found.payload, wanted.payload, wanted.payload_bytes) ==
					  0);
	}
	check(CHECK_EVENTS,
		  p == events + header->raw_bytes &&
			  crc_of(events, header->raw_bytes) == header->crc &&
			  header->lacks_origins == (header->first_seq % 4 == 0));
	if (p != NULL)
		check_erasing(header, events);

	for (uint64 number = PosPage(batch->pos + PAGE_DATA_BYTES - 1);
		 PageStartPos(number) < BatchEndPos(batch); number++)
	{
		StreamPageHeader page;

		check(CHECK_PAGES, page_header_decode(page_at(number), &page) &&
							   page.number == number &&
							   page.batch_pos == batch->pos &&
							   page.batch_seq == header->first_seq);
	}
	return BatchEndSeq(header) - first;
}

static void
check_pages(void)
{
	const StateHot *hot = &model.state.hot;
	int64 events = 0;
	Batch batch;

	for (uint64 pos = hot->tail.pos; pos < hot->head.pos;
		 pos = BatchEndPos(&batch))
	{
		batch = batch_at(pos);
		events += check_batch(&batch);
	}
	check(CHECK_EVENTS,
		  events == count_states(1, hot->head.seq - 1, STORED, STORED_VOID));
	check(CHECK_BOUND,
		  page_framed_bytes(hot->head.pos - hot->tail.pos) <= model.max_bytes);
}

static void
check_count(int64 found, int64 wanted)
{
	check(model.failures <= MAX_RANGES ? CHECK_EXACT : CHECK_UPPER,
		  model.failures <= MAX_RANGES ? found == wanted : found >= wanted);
}

static void
check_numbers(void)
{
	const StreamState *state = &model.state;
	int64 last = between(0, state->hot.head.seq - 1);
	int64 first = between(1, last + 1);
	int64 position = state_position(state, last);
	int64 lost = count_states(first, last, LOST, LOST);
	LossList losses = {0};

	check(CHECK_VALID, state_valid(state));
	check(CHECK_EXACT,
		  state_lost(state, state->hot.tail.seq - 1, &state->hot.tail,
					 &state->hot.head, state->hot.head.seq - 1) ==
			  count_states(state->hot.tail.seq, state->hot.head.seq - 1, LOST,
						   LOST));
	check_count(state_used(state, first, last),
				count_states(first, last, STORED, LOST));
	check_count(state_stored(state, &state->hot.tail, &state->hot.head),
				count_states(1, state->hot.head.seq - 1, STORED, STORED));
	check(CHECK_POSITION,
		  position <= last &&
			  count_states(position + 1, last, STORED, LOST) == 0 &&
			  (model.failures > MAX_RANGES || position == 0 ||
			   count_states(position, position, STORED, LOST) == 1));

	state_losses(state, first, last, lost, &losses);
	for (int i = 0; i < losses.length; i++)
	{
		check(CHECK_LOSSES, losses.losses[i].range.first >= first &&
								losses.losses[i].range.last <= last &&
								losses.losses[i].reason != LOSS_RESTORE);
		lost -= losses.losses[i].range.count;
	}
	check(CHECK_LOSSES, lost == 0);
}

static void
run_round(void)
{
	int failure_percent = (int) between(1, 30);

	memset(&model, 0, sizeof(model));
	model.max_bytes = between(8 * BLCKSZ, (MAX_PAGES - 2) * BLCKSZ);
	state_init(&model.state);

	/* Headers keep 32 bits of the ordinal, so start just short of a wrap. */
	model.state.hot.tail.ordinal = model.state.hot.head.ordinal =
		PG_UINT32_MAX - between(0, 2000);

	for (int step = 0; step < STEPS; step++)
	{
		int64 choice = between(0, 99);

		if (choice < 80)
			append(between(1, 100) > failure_percent);
		else if (choice < 86)
			skip_numbers(choice < 85 ? LOST : UNUSED);
		else
			for (int64 times = between(1, 9);
				 times > 0 && !StateIsEmpty(&model.state); times--)
				evict(choice < 93 ? LOSS_AGE : LOSS_TRIM, choice >= 96);
		if (between(0, 9) == 0)
			resize();
		check_meta();
		check_pages();
		check_numbers();
	}
}

int
main(void)
{
	const char *seed = getenv("SEED");
	int status = 0;

	printf("1..%d\n# seed %s\n", CHECKS, seed ? seed : "1");
	pg_prng_seed(&prng, seed ? strtoull(seed, NULL, 10) : 1);
	for (int round = 0; round < ROUNDS; round++)
		run_round();

	for (int i = 0; i < CHECKS; i++)
	{
		bool ok = fails[i] == 0 && passes[i] > 0;

		printf("%sok %d - %s (%lld passed, %lld failed)\n", ok ? "" : "not ",
			   i + 1, check_names[i], (long long) passes[i],
			   (long long) fails[i]);
		status |= !ok;
	}
	return status;
}
