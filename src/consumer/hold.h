/*
 * hold.h
 *	  Events that a shared consumer has set aside, to come back in order.
 */
#ifndef SR_CONSUMER_HOLD_H
#define SR_CONSUMER_HOLD_H

#include "consumer/consumer.h"

/* A larger event keeps its place in the stream, and fits no value of a dump. */
#define MAX_HELD_EVENT_BYTES (32 * 1024 * 1024)

/* A partition's held keys, for testing many events against. */
typedef struct HeldKeys
{
	bool listed; /* otherwise there are too many, and each is looked up */
	int count;
	int64 *lines;
} HeldKeys;

/* What a partition's hold has, as of now. */
typedef struct HoldOutlook
{
	int64 expired_events; /* still stored, but never served again */
	int64 expired_bytes;
	int64 expired_keys;
	int64 expired_parked_keys;
	int64 first_seq; /* of the others, redriven ones apart; 0: none */
	TimestampTz first_time;
} HoldOutlook;

extern int64 hold_limit(const Consumer *consumer);
extern int64 hold_event_bytes(const Event *event);
extern bool hold_has_room(const Consumer *consumer, const PartitionRow *row,
						  int64 bytes);
extern int64 hold_line(const Event *event, int64 seq);
extern void hold_event(const HeldRow *held, StoredEvent *stored);
extern TimestampTz hold_expiry(const Consumer *consumer,
							   TimestampTz published_at, int64 seq);
extern bool hold_is_expired(const Consumer *consumer, const HeldRow *held,
							TimestampTz now);

extern void hold_scan_place(RowScan *scan, Consumer *consumer, int part,
							HeldPlace place);
extern void hold_scan_line(RowScan *scan, Consumer *consumer, int part,
						   int64 line);
extern List *hold_list_place(Consumer *consumer, int part, HeldPlace place,
							 int limit);
extern HeldRow *hold_first_of_line(Consumer *consumer, int part, int64 line);
extern HeldRow *hold_find(Consumer *consumer, int part, int64 seq);
extern void hold_load_keys(Consumer *consumer, const PartitionRow *row,
						   HeldKeys *keys);
extern bool hold_has_key(Consumer *consumer, const PartitionRow *row,
						 const HeldKeys *keys, const Event *event);
extern void hold_look(Consumer *consumer, const PartitionRow *row,
					  TimestampTz now, HoldOutlook *outlook, LossList *losses);

/* These change a partition whose lock the caller holds, and is to store. */
extern void hold_add(Consumer *consumer, PartitionRow *row,
					 const StoredEvent *stored, HeldRow held);
extern void hold_adopt(Consumer *consumer, PartitionRow *row, HeldRow *held);
extern void hold_update(Consumer *consumer, PartitionRow *row, HeldRow *held);
extern void hold_shift_retries(Consumer *consumer, PartitionRow *row,
							   int64 usecs);
extern int64 hold_erase_line(Consumer *consumer, PartitionRow *row, int64 line);
extern void hold_remove(Consumer *consumer, PartitionRow *row, List *events);
extern int64 hold_take_back(Consumer *consumer, PartitionRow *row,
							int64 after_seq);
extern bool hold_may_have_expired(const Consumer *consumer,
								  const PartitionRow *row, TimestampTz now);
extern void hold_expire(Consumer *consumer, PartitionRow *row, TimestampTz now);

#endif
