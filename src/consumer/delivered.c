/*
 * delivered.c
 *	  What each consumer was last given.
 *
 * An event that is evicted after a consumer got it, but before its ack, is
 * not lost.  consume writes no row, and the ack may come through another
 * backend, so a small table in shared memory remembers each consumer's last
 * delivery.  Where it has forgotten, such events count as lost.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "consumer/delivered.h"
#include "miscadmin.h"
#include "storage/shmem.h"
#include "storage/spin.h"

#define REMEMBERED_DELIVERIES 16384

typedef struct Delivered
{
	StreamKey stream;
	uint64 consumer; /* a hash of its name */
	int64 after_seq;
	int64 first_seq;
	int64 last_seq;
	int64 missed;
	int64 missed_before_first;
} Delivered;

typedef struct DeliveredSlot
{
	slock_t mutex;
	Delivered delivered;
} DeliveredSlot;

static DeliveredSlot *deliveries;

void
deliver_request_shmem(void)
{
	RequestAddinShmemSpace(REMEMBERED_DELIVERIES * sizeof(DeliveredSlot));
}

void
deliver_init_shmem(void)
{
	bool found;

	deliveries =
		ShmemInitStruct("stream_ring deliveries",
						REMEMBERED_DELIVERIES * sizeof(DeliveredSlot), &found);
	for (int i = 0; !found && i < REMEMBERED_DELIVERIES; i++)
	{
		deliveries[i] = (DeliveredSlot){0};
		SpinLockInit(&deliveries[i].mutex);
	}
}

static DeliveredSlot *
delivered_slot(const Stream *stream, const char *consumer, Delivered *key)
{
	key->stream = (StreamKey){MyDatabaseId, stream->relid};
	key->consumer = hash_bytes_extended((const unsigned char *) consumer,
										(int) strlen(consumer), stream->relid);
	return &deliveries[(key->consumer + MyDatabaseId) % REMEMBERED_DELIVERIES];
}

/* A consumer that is moved by hand has not dealt with its last delivery. */
void
deliver_forget(const Stream *stream, const char *consumer)
{
	Delivered key;
	DeliveredSlot *slot = delivered_slot(stream, consumer, &key);

	SpinLockAcquire(&slot->mutex);
	if (slot->delivered.consumer == key.consumer)
		slot->delivered.last_seq = 0;
	SpinLockRelease(&slot->mutex);
}

/* What was lost between acked_seq and seq, if the last delivery says. */
bool
deliver_known_loss(const StateCopy *copy, const char *consumer, int64 acked_seq,
				   int64 seq, Range *loss)
{
	Delivered key;
	DeliveredSlot *slot = delivered_slot(copy->stream, consumer, &key);
	Delivered last;

	SpinLockAcquire(&slot->mutex);
	last = slot->delivered;
	SpinLockRelease(&slot->mutex);

	if (memcmp(&last.stream, &key.stream, sizeof(StreamKey)) != 0 ||
		last.consumer != key.consumer || acked_seq < last.after_seq ||
		seq < last.first_seq || seq > last.last_seq)
		return false;
	if (last.missed == last.missed_before_first)
		*loss = (Range){
			acked_seq + 1, last.first_seq - 1,
			state_used(&copy->state, acked_seq + 1, last.first_seq - 1)};
	else
		*loss = (Range){acked_seq + 1, seq, last.missed};
	return last.missed == last.missed_before_first ||
		   (acked_seq == last.after_seq && seq == last.last_seq);
}

void
deliver_to_consumer(StateCopy *copy, const char *consumer, int64 after_seq,
					bool skip_gaps, Delivery *delivery)
{
	DeliveryCursor cursor;
	Delivered last;
	DeliveredSlot *slot = delivered_slot(copy->stream, consumer, &last);

	delivery->after_seq = after_seq;
	deliver_begin_at(&cursor, copy, consumer, skip_gaps, delivery);
	while (deliver_next(&cursor))
		;
	if (delivery->events == 0)
		return;

	last = (Delivered){last.stream,
					   last.consumer,
					   after_seq,
					   delivery->first_seq,
					   delivery->last_seq,
					   delivery->missed,
					   delivery->missed_before_first};
	SpinLockAcquire(&slot->mutex);
	slot->delivered = last;
	SpinLockRelease(&slot->mutex);
}
