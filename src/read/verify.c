/*
 * verify.c
 *	  Checking every retained page of a stream.
 *
 * Reading checks each header and checksum by itself.  This adds what only
 * shows between batches, and reads a durable stream from its journal, which
 * is what a restart would find.  Publishers carry on meanwhile.
 */
#include "postgres.h"

#include "read/reader.h"
#include "read/verify.h"
#include "storage/journal_ids.h"
#include "stream/upkeep.h"

/* Each page that starts within the batch must name it. */
static void
verify_pages(StateCopy *copy, const Batch *batch)
{
	for (uint64 number = PosPage(batch->pos + PAGE_DATA_BYTES - 1);
		 PageStartPos(number) < BatchEndPos(batch); number++)
	{
		StreamPageHeader page;

		if (store_read_page_header(copy->stream, &copy->state, number, &page) &&
			(page.batch_pos != batch->pos ||
			 page.batch_seq != batch->header.first_seq ||
			 page.batch_time != batch->header.published_at ||
			 page.batch_ordinal != batch->header.ordinal))
			store_report_corruption(copy->stream, PageStartPos(number),
									"the page's header names another batch");
	}
}

/* Reading them checks them, if they come from the journal. */
static void
verify_summaries(StateCopy *copy, const Batch *batch)
{
	const BatchHeader *header = &batch->header;
	char summary[MAX_SUMMARY_BYTES];

	store_read_summary(copy->stream, &copy->state,
					   batch->pos + BatchHeaderBytes(header),
					   header->span_bytes, summary);
	store_read_summary(copy->stream, &copy->state,
					   batch->pos + BatchSummaryOffset(header),
					   header->summary_bytes, summary);
}

static void
verify_ids(const StateCopy *copy)
{
	const IdWindow *ids = &copy->state.hot.ids;
	IdEntry entries[256];

	for (int64 first = ids->oldest; first < ids->next;
		 first += lengthof(entries))
		journal_read_ids(copy->stream->rel, &copy->state.cold.layout, first,
						 entries,
						 Min(ids->next - first, (int64) lengthof(entries)));
}

void
verify_stream(Stream *stream, Verified *verified)
{
	StateCopy copy;
	Reader reader;
	Batch previous = {0};
	int64 previous_rewrites = 0;
	uint64 end_pos;
	int64 end_seq;

	stream->skip_ring = stream->settings.durable;
	copy_take_for_reading(&copy, stream);
	end_pos = copy.state.hot.head.pos;
	end_seq = copy.state.hot.head.seq;
	*verified = (Verified){
		.pages = StateIsEmpty(&copy.state)
					 ? 0
					 : (int64) (PosPage(end_pos - 1) -
								PosPage(copy.state.hot.tail.pos) + 1)};

	if (stream->settings.durable &&
		stream->settings.dedupe_ids == copy.state.cold.layout.dedupe_ids)
		verify_ids(&copy);
	reader_begin(&reader, &copy, NULL, 0);
	reader.skip_invisible = true;
	while (reader_next(&reader) && reader.current.seq < end_seq)
	{
		const Batch *batch = &reader.batch;

		verified->events++;
		if (verified->batches > 0 && batch->pos == previous.pos &&
			previous_rewrites == copy.state.cold.rewrites)
			continue;
		if (verified->batches++ > 0 &&
			(batch->header.first_seq < BatchEndSeq(&previous.header) ||
			 batch->header.published_at < previous.header.published_at ||
			 (batch->pos == BatchEndPos(&previous) &&
			  previous_rewrites == copy.state.cold.rewrites &&
			  batch->header.ordinal !=
				  previous.header.ordinal + previous.header.events)))
			store_report_corruption(
				stream, batch->pos,
				"a batch does not follow from the one before");
		verify_pages(&copy, batch);
		verify_summaries(&copy, batch);
		previous = *batch;
		previous_rewrites = copy.state.cold.rewrites;
	}
	reader_end(&reader);
}
