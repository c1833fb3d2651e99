/*
 * page.c
 *	  Feeds arbitrary bytes to everything that parses a page.
 *
 * The input is taken for a page header, for a run of batches, and for a meta
 * page's state; batches are decompressed as their headers say.  Checksums are
 * repaired, so that the fuzzer gets past them to the checks that must hold by
 * themselves.
 */
#include "postgres_fe.h"

#include "format/erasure.h"
#include "format/meta.h"

extern int LLVMFuzzerTestOneInput(const uint8 *data, size_t size);

static void
require(bool condition)
{
	if (!condition)
		abort();
}

/* Erased in place, an event keeps its length, head and perhaps key. */
static void
check_erasing(const Event *event, char *encoded, int bytes)
{
	Erasure erasure = {&(int64){1}, 1, .keep_key = bytes % 2 == 0};
	bool has_key = erasure.keep_key && event->key != NULL;
	BatchHeader header = {.events = 1, .first_seq = 1, .raw_bytes = bytes};
	Event erased;

	if (!erase_would_change(event, erasure.keep_key))
		return;
	require(erase_events(&erasure, &header, encoded) == 1);
	require(event_decode(encoded, encoded + bytes, &erased) == encoded + bytes);
	require(
		erased.erased && erased.headers == NULL &&
		event_origin(&erased) == event_origin(event) &&
		(erased.key != NULL) == has_key &&
		(!has_key || memcmp(erased.key, event->key, event->key_bytes) == 0) &&
		memcmp(erased.payload, event->payload, erased.head_bytes) == 0);
	for (const char *p = erased.payload + erased.head_bytes;
		 p < encoded + bytes; p++)
		require(*p == 0);
}

/* Whatever parses must lie inside the batch, and survive a round trip. */
static void
parse_events(const BatchHeader *header, const char *p)
{
	const char *end = p + header->raw_bytes;
	int count = header->events;
	Event event;

	while (count-- > 0 &&
		   (p = batch_decode_event(header, p, end, &event)) != NULL)
	{
		char *copy = malloc(event_bytes(&event));
		int bytes = event_encode(&event, copy);
		Event again;
		uint32 table_bytes;
		const char *table = origin_table(&event, &table_bytes);

		require(table + table_bytes <= event.payload + event.payload_bytes);
		require(p <= end &&
				(event.erased || event.payload + event.payload_bytes == p));
		require(event_decode(copy, copy + bytes, &again) == copy + bytes);
		require(again.payload_bytes == event.payload_bytes &&
				again.key_bytes == event.key_bytes &&
				event_origin(&again) == event_origin(&event) &&
				memcmp(again.payload, event.payload, event.payload_bytes) == 0);
		check_erasing(&event, copy, bytes);
		free(copy);
	}
}

/* A header must bound the memory that its batch takes, whatever the codec
 * finds. */
static void
parse_batch(const BatchHeader *header, const char *stored)
{
	char *raw;

	if (header->codec == CODEC_NONE)
	{
		parse_events(header, stored);
		return;
	}
	require(header->raw_bytes <= MAX_COMPRESSED_RAW_BYTES);
	raw = malloc(header->raw_bytes);
	if (codec_decompress(header->codec, stored, header->stored_bytes, raw,
						 header->raw_bytes))
		parse_events(header, raw);
	free(raw);
}

static void
parse_batches(const char *p, const char *end)
{
	BatchHeader header;

	for (; end - p >= LONG_HEADER_BYTES; p += BatchBytes(&header))
	{
		char bytes[LONG_HEADER_BYTES];
		uint16 check;

		memcpy(bytes, p, sizeof(bytes));
		check = (uint16) ((uint8) bytes[1] ^
						  crc_of(bytes + 4, batch_header_length(bytes) - 4));
		FIELD_PUT(bytes, 2, check);
		if (!batch_header_decode(bytes, &header) ||
			BatchBytes(&header) > (uint64) (end - p))
			return;
		if (header.summary_bytes > 0)
			summary_is_intact(p + BatchSummaryOffset(&header),
							  header.summary_bytes);
		parse_batch(&header, p + BatchEventsOffset(&header));
	}
}

/* Compressed input that the fuzzer has damaged must fail cleanly, and whole
 * input come back. */
static void
round_trip(Codec codec, const uint8 *data, size_t size)
{
	char *stored = malloc(size);
	char *raw = malloc(size);
	size_t bytes =
		codec_compress(codec, (const char *) data, size, stored, size, false);

	if (bytes > 0)
	{
		require(codec_decompress(codec, stored, bytes, raw, size) &&
				memcmp(raw, data, size) == 0);
		require(!codec_decompress(codec, stored, bytes, raw, size - 1));
		stored[(data[0] | data[size - 1] << 8) % bytes] ^=
			(char) (data[size / 2] | 1);
		codec_decompress(codec, stored, bytes, raw, size);
	}
	free(stored);
	free(raw);
}

/* A state that passes for valid must stay so, and every loop must end. */
static void
use_state(StreamState *state)
{
	int64 last = state->hot.head.seq - 1;
	LossList losses = {0};
	PGAlignedBlock page;

	require(state_position(state, last) <= last &&
			state_next_used(state, 1) >= 1);
	require(state_used(state, 1, last) >= 0);
	state_losses(state, 1, last, state_used(state, 1, last), &losses);
	require(losses.length <= MAX_LOSSES);
	range_add(&state->cold.holes, state->hot.tail.seq, last,
			  state->hot.tail.seq);
	require(state_valid(state));
	require(meta_encode(&state->hot, &state->cold, page.data) <= BLCKSZ);
}

/* Whatever follows an open-ended head, the head stays on its page. */
static void
roll_forward(const uint8 *data, size_t size)
{
	PGAlignedBlock page = {0};
	StreamState state;

	state_init(&state);
	page_init(page.data, 0, NULL);
	memcpy(page.data + PAGE_HEADER_BYTES, data, Min(size, PAGE_DATA_BYTES));
	page_set_end(page.data, (int) (PAGE_HEADER_BYTES + size));
	state_roll_forward(&state.hot, page.data);
	require(state.hot.head.pos <= PAGE_DATA_BYTES && state_valid(&state));
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	PGAlignedBlock page = {0};
	StreamState state;

	memcpy(page.data, data, Min(size, BLCKSZ));
	page_init(page.data, META_PAGE_NUMBER, NULL);
	if (meta_decode(page.data, &state))
		use_state(&state);
	for (int codec = CODEC_LZ4; size > 1 && codec < CODECS; codec++)
		round_trip((Codec) codec, data, size);
	parse_batches((const char *) data, (const char *) data + size);
	roll_forward(data, size);

	/* The input changes a valid state, so that short inputs reach far. */
	state_init(&state);
	for (size_t i = 0; i + 3 <= size; i += 3)
		((uint8 *) &state)[(data[i] | data[i + 1] << 8) % sizeof(state)] =
			data[i + 2];
	if (state_valid(&state))
		use_state(&state);
	return 0;
}
