/*
 * deliver.h
 *	  Handing out events from a position, within limits, with gaps reported.
 */
#ifndef SR_READ_DELIVER_H
#define SR_READ_DELIVER_H

#include "read/reader.h"

#define DEFAULT_READ_EVENTS 1000
#define DEFAULT_READ_BYTES (16 * 1024 * 1024)

/* Takes an event, and the count of those lost just before it. */
typedef void (*EventSink)(void *sink, const StoredEvent *stored, int64 missed);

typedef struct Delivery
{
	int64 max_events;
	int64 max_bytes;
	bool
		whole_transactions; /* end only where a transaction does, or at a gap */
	Filter *filter;			/* may be NULL */
	EventSink emit;
	void *sink;

	/* Set as it goes. */
	int64 after_seq;
	int64 events;
	int64 first_seq;
	int64 last_seq; /* after_seq if there was no event */
	int64 position; /* to go on from; with a filter, past unwanted events too */
	int64 missed;
	int64 missed_before_first;
} Delivery;

/* A delivery under way. */
typedef struct DeliveryCursor
{
	Delivery *delivery;
	const char *consumer;
	bool skip_gaps;
	bool from_oldest; /* so no gap comes before the first event */
	int64 bytes;
	int64 txn; /* of the last event handed out */
	bool reached_end;
	Reader reader;
} DeliveryCursor;

/* Where a reader with no consumer starts. */
typedef struct ReadStart
{
	enum
	{
		START_OLDEST,
		START_AFTER_SEQ,
		START_SINCE
	} kind;
	int64 value;
} ReadStart;

extern void deliver_payload_as_json(StringInfo json, Oid payload_type,
									const Event *event);
extern void deliver_report_gap(StateCopy *copy, const Range *gap,
							   const char *consumer, bool shared);
extern void deliver_require_events(const Stream *stream);
extern void deliver_begin(DeliveryCursor *cursor, StateCopy *copy,
						  Stream *stream, ReadStart start, bool skip_gaps,
						  Delivery *delivery);
extern bool deliver_has_news(Stream *stream, ReadStart start, Filter *filter,
							 bool gap_is_news, bool last_look, bool *held_back);
extern void deliver_skip_last_gap(DeliveryCursor *cursor);
extern bool deliver_next(DeliveryCursor *cursor);
extern void deliver_begin_at(DeliveryCursor *cursor, StateCopy *copy,
							 const char *consumer, bool skip_gaps,
							 Delivery *delivery);

#endif
