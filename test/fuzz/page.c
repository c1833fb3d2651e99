/*
 * page.c
 *	  Feeds arbitrary bytes to everything that parses a page.
 *
 * The input is taken for a page header, for a run of batches, and for a meta
 * page's window.  Checksums are repaired, so that the fuzzer gets past them
 * to the checks that must hold by themselves.
 */
#include "postgres_fe.h"

#include "format/state.h"

extern int LLVMFuzzerTestOneInput(const uint8 *data, size_t size);

static void
require(bool condition)
{
	if (!condition)
		abort();
}

/* Whatever parses must lie inside the batch, and survive a round trip. */
static void
parse_events(const char *p, const char *end, int count)
{
	Event event;

	while (count-- > 0 && (p = event_decode(p, end, &event)) != NULL)
	{
		char *copy = malloc(event_bytes(&event));
		int bytes = event_encode(&event, copy);
		Event again;

		require(p <= end && event.payload + event.payload_bytes == p);
		require(event_decode(copy, copy + bytes, &again) == copy + bytes);
		require(again.payload_bytes == event.payload_bytes &&
				again.key_bytes == event.key_bytes &&
				memcmp(again.payload, event.payload, event.payload_bytes) == 0);
		free(copy);
	}
}

static void
parse_batches(const char *p, const char *end)
{
	BatchHeader header;

	for (; end - p >= BATCH_HEADER_BYTES; p += BatchBytes(&header))
	{
		memcpy(&header, p, sizeof(header));
		batch_seal(&header);
		if (!batch_header_valid(&header) ||
			BatchBytes(&header) > (uint64) (end - p))
			return;
		parse_events(p + BATCH_HEADER_BYTES, p + BatchBytes(&header),
					 header.events);
	}
}

/* A window that passes for valid must stay so, and every loop must end. */
static void
use_window(StreamState *state)
{
	int64 last = state->hot.head.seq - 1;
	LossList losses = {0};

	require(state_position(state, last) <= last &&
			state_next_used(state, 1) >= 1);
	require(state_used(state, 1, last) >= 0);
	state_losses(state, 1, last, state_used(state, 1, last), &losses);
	require(losses.length <= MAX_LOSSES);
	range_add(&state->cold.holes, state->hot.tail.seq, last);
	require(state_valid(state));
}

int
LLVMFuzzerTestOneInput(const uint8 *data, size_t size)
{
	StreamPageHeader page = {0};
	StreamState state;

	memcpy(&page, data, Min(size, sizeof(page)));
	require(!page_header_valid(&page) || page.version == FORMAT_VERSION);
	parse_batches((const char *) data, (const char *) data + size);

	/* The input changes a valid window, so that short inputs reach far. */
	state_init(&state);
	for (size_t i = 0; i + 3 <= size; i += 3)
		((uint8 *) &state)[(data[i] | data[i + 1] << 8) % sizeof(state)] =
			data[i + 2];
	if (state_valid(&state))
		use_window(&state);
	return 0;
}
