/*
 * meta.c
 *	  Writing and reading the meta page.
 *
 * After the page's header come a CRC-32C, the page's end, and then 64-bit
 * words.  One list of fields serves both directions, so the two cannot
 * disagree.  Spare words are written as zeroes and ignored when read.  A list
 * is its length and that many entries, so a quiet stream's page is short.
 */
#include "c.h"

#include "format/meta.h"

#define CRC_OFFSET PAGE_HEADER_BYTES
#define END_OFFSET (PAGE_HEADER_BYTES + 4)
#define WORDS_OFFSET (PAGE_HEADER_BYTES + 8)

#define REWRITES_OFFSET (META_HOT_END + 9 * 8)
#define SPARE_COLD_WORDS 3

StaticAssertDecl(META_HOT_END + sizeof(StateCold) + SPARE_COLD_WORDS * 8 <=
					 BLCKSZ,
				 "the state must fit the meta page");

/* A pass over the page, in either direction. */
typedef struct MetaPass
{
	char *page;
	int offset;
	bool writing;
	bool format_1; /* which kept every list at its full size */
	bool valid;
} MetaPass;

/* field is an int64 or a uint64. */
static inline void
word(MetaPass *pass, void *field)
{
	if (pass->writing)
		memcpy(pass->page + pass->offset, field, sizeof(int64));
	else
		memcpy(field, pass->page + pass->offset, sizeof(int64));
	pass->offset += sizeof(int64);
}

static inline void
spare_until(MetaPass *pass, int offset)
{
	if (pass->writing)
		memset(pass->page + pass->offset, 0, offset - pass->offset);
	pass->offset = offset;
}

/* A list's length.  Returns how many entries follow it. */
static inline int
list_entries(MetaPass *pass, int64 *length, int max)
{
	word(pass, length);
	pass->valid &= *length >= 0 && *length <= max;
	if (!pass->valid)
		return 0;
	return pass->format_1 ? max : (int) *length;
}

static inline void
mark_fields(MetaPass *pass, Mark *mark)
{
	word(pass, &mark->pos);
	word(pass, &mark->seq);
	word(pass, &mark->ordinal);
}

static inline void
range_fields(MetaPass *pass, Range *range)
{
	word(pass, &range->first);
	word(pass, &range->last);
	word(pass, &range->count);
}

static inline void
loss_fields(MetaPass *pass, Loss *loss)
{
	range_fields(pass, &loss->range);
	word(pass, &loss->reason);
	word(pass, &loss->first_time);
	word(pass, &loss->last_time);
	word(pass, &loss->detected_at);
}

static void
range_set_fields(MetaPass *pass, RangeSet *set)
{
	for (int i = 0, entries = list_entries(pass, &set->length, MAX_RANGES);
		 i < entries; i++)
		range_fields(pass, &set->ranges[i]);
}

static void
loss_list_fields(MetaPass *pass, LossList *list)
{
	for (int i = 0, entries = list_entries(pass, &list->length, MAX_LOSSES);
		 i < entries; i++)
		loss_fields(pass, &list->losses[i]);
}

/* The part of StateHot that both formats have. */
static inline void
hot_fields(MetaPass *pass, StateHot *hot)
{
	mark_fields(pass, &hot->head);
	word(pass, &hot->head_time);
	word(pass, &hot->settled_pos);
	word(pass, &hot->settled_seq);
	for (int i = 0; i < COUNTERS; i++)
		word(pass, &hot->counters[i]);
	mark_fields(pass, &hot->tail);
	word(pass, &hot->tail_time);
	loss_fields(pass, &hot->evicting);
	word(pass, &hot->ids.oldest);
	word(pass, &hot->ids.settled);
	word(pass, &hot->ids.next);
	word(pass, &hot->ids.live);
}

/* The part of StateCold that both formats have. */
static inline void
cold_fields(MetaPass *pass, StateCold *cold)
{
	word(pass, &cold->layout.dedupe_ids);
	word(pass, &cold->system_id);
	word(pass, &cold->timeline);
	word(pass, &cold->backup_id);
	word(pass, &cold->reserved_seq);
	word(pass, &cold->restored_seq);
	word(pass, &cold->restoring);
	range_set_fields(pass, &cold->voids);
	range_set_fields(pass, &cold->holes);
	range_set_fields(pass, &cold->forks);
	loss_list_fields(pass, &cold->evictions);
	loss_list_fields(pass, &cold->drops);
}

static inline void
format_2_fields(MetaPass *pass, StateHot *hot, StateCold *cold)
{
	Layout *layout = &cold->layout;
	int doubts;

	word(pass, &hot->stored_bytes);
	hot_fields(pass, hot);
	word(pass, &hot->addressed_seq);
	word(pass, &hot->open_ended);
	spare_until(pass, META_HOT_END);

	word(pass, &cold->database);
	word(pass, &cold->is_copy);
	word(pass, &cold->is_follower);
	word(pass, &layout->id_block);
	word(pass, &cold->scrubbed_pos);
	word(pass, &cold->renumberings);
	word(pass, &cold->joined_xid);
	word(pass, &cold->joined_seq);
	doubts = list_entries(pass, &cold->doubt_count, MAX_DOUBTS);
	Assert(pass->offset == REWRITES_OFFSET);
	word(pass, &cold->rewrites);
	spare_until(pass, pass->offset + SPARE_COLD_WORDS * (int) sizeof(int64));
	cold_fields(pass, cold);
	for (int i = 0,
			 entries = list_entries(pass, &cold->clock_steps, MAX_CLOCK_STEPS);
		 i < entries; i++)
	{
		word(pass, &cold->clock[i].pos);
		word(pass, &cold->clock[i].before);
		word(pass, &cold->clock[i].after);
		word(pass, &cold->clock[i].returned);
	}
	for (int i = 0, entries = list_entries(pass, &layout->length, MAX_EXTENTS);
		 i < entries; i++)
	{
		word(pass, &layout->extents[i].first_page);
		word(pass, &layout->extents[i].first_block);
	}
	for (int i = 0; i < doubts; i++)
	{
		word(pass, &cold->doubts[i].xid);
		word(pass, &cold->doubts[i].first);
		word(pass, &cold->doubts[i].last);
		word(pass, &cold->doubts[i].was_stored);
	}
}

/* Write all of the page but its header.  Returns where it ends. */
int
meta_encode(const StateHot *hot, const StateCold *cold, char *page)
{
	MetaPass pass = {page, WORDS_OFFSET, .writing = true, .valid = true};
	uint32 end;
	uint32 crc;

	format_2_fields(&pass, unconstify(StateHot *, hot),
					unconstify(StateCold *, cold));
	end = pass.offset;
	FIELD_PUT(page, END_OFFSET, end);
	crc = crc_of(page + END_OFFSET, end - END_OFFSET);
	FIELD_PUT(page, CRC_OFFSET, crc);
	return pass.offset;
}

/*
 * Format 1 had the ids first, and then a fixed circle of data pages, of which
 * page base_page was the first.  That is one or two extents.
 */
static void
layout_of_circle(StreamState *state, int64 base_page, int64 data_pages)
{
	Layout *layout = &state->cold.layout;
	LivePages live = StateLivePages(state);
	int64 first_block = META_BLOCK + 1 + layout_id_blocks(layout->dedupe_ids);
	int64 page = Max(live.first, base_page);
	int64 slot = (page - base_page) % data_pages;

	layout->id_block = layout->dedupe_ids > 0 ? META_BLOCK + 1 : 0;
	if (page < live.end)
		layout->extents[layout->length++] = (Extent){page, first_block + slot};
	if (page + data_pages - slot < live.end)
		layout->extents[layout->length++] =
			(Extent){page + data_pages - slot, first_block};
}

/* Format 1 has one checksum of the cold fields, and one of the hot. */
static bool
decode_format_1(MetaPass *pass, StreamState *state)
{
	uint32 cold_crc;
	uint32 hot_crc;
	int cold_offset;
	int64 base_page = 0;
	int64 data_pages = 0;

	FIELD_GET(pass->page, CRC_OFFSET, cold_crc);
	FIELD_GET(pass->page, END_OFFSET, hot_crc);
	hot_fields(pass, &state->hot);
	cold_offset = pass->offset;
	word(pass, &base_page);
	word(pass, &data_pages);
	cold_fields(pass, &state->cold);
	if (hot_crc !=
			crc_of(pass->page + WORDS_OFFSET, cold_offset - WORDS_OFFSET) ||
		cold_crc !=
			crc_of(pass->page + cold_offset, pass->offset - cold_offset) ||
		!state_valid(state) || base_page < 0 || base_page > MAX_SEQ ||
		data_pages < 0 || data_pages > PG_UINT32_MAX)
		return false;

	state->hot.stored_bytes = state->hot.counters[COUNT_PUBLISHED_BYTES];
	if (data_pages > 0)
		layout_of_circle(state, base_page, data_pages);
	return true;
}

static bool
decode_format_2(MetaPass *pass, StreamState *state)
{
	uint32 crc;
	uint32 end;

	FIELD_GET(pass->page, CRC_OFFSET, crc);
	FIELD_GET(pass->page, END_OFFSET, end);
	format_2_fields(pass, &state->hot, &state->cold);
	return end >= (uint32) pass->offset && end <= BLCKSZ &&
		   crc == crc_of(pass->page + END_OFFSET, end - END_OFFSET);
}

/* Read a meta page of any format.  False if it is damaged. */
bool
meta_decode(const char *page, StreamState *state)
{
	StreamPageHeader header;
	MetaPass pass = {unconstify(char *, page), WORDS_OFFSET, .valid = true};

	if (!page_header_decode(page, &header) || header.number != META_PAGE_NUMBER)
		return false;
	state_init(state);
	pass.format_1 = header.version == 1;
	return (pass.format_1 ? decode_format_1(&pass, state)
						  : decode_format_2(&pass, state)) &&
		   pass.valid && state_valid(state);
}

/* That one field, of a page that meta_decode has accepted before. */
int64
meta_rewrites(const char *page)
{
	int64 rewrites = 0;

	if (page_version(page) > 1)
		FIELD_GET(page, REWRITES_OFFSET, rewrites);
	return rewrites;
}
