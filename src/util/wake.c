/*
 * wake.c
 *	  Waking backends that wait, without a herd.
 *
 * A signal costs microseconds, and a committer still holds its row locks.  So
 * it only notes who is due, and wakes two of them; each wakes two more.  Only
 * a backend that is inside wake_nap is trusted to pass the word on, since
 * nothing can fail or block there.
 *
 * Backends that wait for the same work form a queue, of which only the first
 * watches.  When it leaves, for whatever reason, the next takes its place.
 */
#include "postgres.h"

#include "format/summary.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "util/wake.h"
#include "util/compat.h"
#include "utils/wait_event.h"

#define QUEUE_TRANCHE "StreamRingWaitQueue"
#define RELAY_FANOUT 2
#define MAX_WATCHED_LABELS 65 /* 64 keys, and events about a whole table */

#define MyBackend() ((int) (MyProc - ProcGlobal->allProcs))
#define BackendBit(backend) (UINT64CONST(1) << ((backend) % 64))

typedef struct Sleeper
{
	pg_atomic_uint32 napping;
	pg_atomic_uint32 woken; /* a wait for a lock would reset the latch */

	/*
	 * What it waits for; see wake_only_for.  Only its own backend writes these.
	 */
	int32 label_count; /* 0: anything */
	uint32 labels[MAX_WATCHED_LABELS];

	/* Under queue_lock. */
	bool first;
	uint64 queue; /* 0: none */
} Sleeper;

static Sleeper *sleepers;	  /* one for each backend */
static pg_atomic_uint64 *due; /* the set that is yet to be woken */
static LWLock *queue_lock;

int
wake_set_words(void)
{
	return (MaxBackends + 63) / 64;
}

static Size
shmem_bytes(void)
{
	return MaxBackends * sizeof(Sleeper) +
		   wake_set_words() * sizeof(pg_atomic_uint64);
}

void
wake_request_shmem(void)
{
	RequestAddinShmemSpace(shmem_bytes());
	RequestNamedLWLockTranche(QUEUE_TRANCHE, 1);
}

void
wake_init_shmem(void)
{
	bool found;

	queue_lock = &GetNamedLWLockTranche(QUEUE_TRANCHE)->lock;
	due = ShmemInitStruct("stream_ring sleepers", shmem_bytes(), &found);
	sleepers = (Sleeper *) (due + wake_set_words());
	for (int i = 0; !found && i < wake_set_words(); i++)
		pg_atomic_init_u64(&due[i], 0);
	for (int i = 0; !found && i < MaxBackends; i++)
	{
		sleepers[i] = (Sleeper){0};
		pg_atomic_init_u32(&sleepers[i].napping, false);
		pg_atomic_init_u32(&sleepers[i].woken, false);
	}
}

/*
 * Ask to be woken once.  Call this before looking at the stream: the atomic
 * is a full barrier that pairs with the one in wake_all, so either the caller
 * sees a change or its maker sees the bit.  Returns whether it had asked
 * already.
 */
bool
wake_watch(pg_atomic_uint64 *set)
{
	return (pg_atomic_fetch_or_u64(&set[MyBackend() / 64],
								   BackendBit(MyBackend())) &
			BackendBit(MyBackend())) != 0;
}

/* Does the request of wake_watch still stand? */
bool
wake_is_watching(pg_atomic_uint64 *set)
{
	return (pg_atomic_read_u64(&set[MyBackend() / 64]) &
			BackendBit(MyBackend())) != 0;
}

/*
 * Let wake_matching pass this backend over, unless one of these labels may be
 * among the events.  With none, or too many, it is woken for anything.  Call
 * this before wake_watch: whoever reads the list half written then comes before
 * the caller's look at the stream.
 */
void
wake_only_for(const uint32 *labels, int count)
{
	Sleeper *me = &sleepers[MyBackend()];

	me->label_count = count <= MAX_WATCHED_LABELS ? count : 0;
	for (int i = 0; i < me->label_count; i++)
		me->labels[i] = labels[i];
}

/* Wake those who are due, until enough of them are sure to carry on. */
static void
relay(void)
{
	int relayers = 0;

	for (int i = 0; i < wake_set_words(); i++)
	{
		/* Starting at the caller's own word, so that none is always last. */
		int word = (MyBackend() / 64 + i) % wake_set_words();
		uint64 bits;

		while ((bits = pg_atomic_read_u64(&due[word])) != 0)
		{
			int backend = word * 64 + pg_rightmost_one_pos64(bits);
			bool napping;

			/* A full barrier, which pairs with the one in wake_nap. */
			if ((pg_atomic_fetch_and_u64(&due[word], ~BackendBit(backend)) &
				 BackendBit(backend)) == 0)
				continue;
			napping = pg_atomic_read_u32(&sleepers[backend].napping);
			pg_atomic_write_u32(&sleepers[backend].woken, true);
			SetLatch(&ProcGlobal->allProcs[backend].procLatch);
			if (napping && ++relayers == RELAY_FANOUT)
				return;
		}
	}
}

/*
 * The labels of a commit's events, made into a summary when first asked about.
 */
typedef struct WakeNews
{
	const uint32 *labels;
	int64 count;
	size_t bytes; /* 0 until then */
	uint8 bits[MAX_SUMMARY_BITS_BYTES];
} WakeNews;

static bool
wants(const volatile Sleeper *sleeper, WakeNews *news)
{
	int count = sleeper->label_count;

	if (count > 0 && news->bytes == 0)
	{
		/* Every false match costs a signal, so the bits are kept sparse. */
		news->bytes = summary_bits_for(32 * news->count);
		memset(news->bits, 0, news->bytes);
		for (int64 i = 0; i < news->count; i++)
			summary_add(news->bits, news->bytes, news->labels[i]);
	}
	for (int i = 0; i < count; i++)
		if (summary_may_have(news->bits, news->bytes, sleeper->labels[i]))
			return true;
	return count == 0;
}

/* With news NULL, everyone is woken. */
static void
wake(pg_atomic_uint64 *set, WakeNews *news)
{
	bool any = false;

	/* Pairs with wake_watch. */
	pg_memory_barrier();
	for (int i = 0; i < wake_set_words(); i++)
	{
		uint64 bits = pg_atomic_read_u64(&set[i]);

		pg_read_barrier();
		for (uint64 rest = news ? bits : 0; rest != 0; rest &= rest - 1)
			if (!wants(&sleepers[i * 64 + pg_rightmost_one_pos64(rest)], news))
				bits &= ~(rest & -rest);
		if (bits == 0)
			continue;
		pg_atomic_fetch_or_u64(&due[i],
							   pg_atomic_fetch_and_u64(&set[i], ~bits) & bits);
		any = true;
	}
	if (any)
		relay();
}

/* Empty the set, and see that all in it are woken.  Cannot fail. */
void
wake_all(pg_atomic_uint64 *set)
{
	wake(set, NULL);
}

/* The same, for those who may want an event with one of these labels. */
void
wake_matching(pg_atomic_uint64 *set, const uint32 *labels, int64 count)
{
	WakeNews news;

	news.labels = labels;
	news.count = count;
	news.bytes = 0;
	wake(set, &news);
}

/* Sleep until woken, or for that long.  Returns whether it was woken. */
bool
wake_nap(long milliseconds)
{
	static uint32 wait_event;
	Sleeper *me = &sleepers[MyBackend()];
	int events = WL_LATCH_SET;

	if (wait_event == 0)
		wait_event = compat_wait_event("StreamRingWait");
	pg_atomic_write_u32(&me->napping, true);
	if (!pg_atomic_read_u32(&me->woken))
		events =
			WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					  milliseconds, wait_event);
	pg_atomic_write_u32(&me->napping, false);
	pg_atomic_write_u32(&me->woken, false);

	/* Whoever saw this backend napping has left the rest to it. */
	pg_memory_barrier();
	relay();

	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	return (events & WL_LATCH_SET) != 0;
}

/* Another backend in the queue, or -1. */
static int
next_in_queue(uint64 queue)
{
	Assert(LWLockHeldByMeInMode(queue_lock, LW_EXCLUSIVE));
	for (int backend = (MyBackend() + 1) % MaxBackends; backend != MyBackend();
		 backend = (backend + 1) % MaxBackends)
		if (sleepers[backend].queue == queue)
			return backend;
	return -1;
}

/* The caller must leave again, even after an error. */
void
wake_join_queue(uint64 queue)
{
	Sleeper *me = &sleepers[MyBackend()];

	LWLockAcquire(queue_lock, LW_EXCLUSIVE);
	me->queue = queue | 1;
	me->first = next_in_queue(me->queue) < 0;
	LWLockRelease(queue_lock);
}

bool
wake_is_first(void)
{
	bool first;

	LWLockAcquire(queue_lock, LW_SHARED);
	first = sleepers[MyBackend()].first;
	LWLockRelease(queue_lock);
	return first;
}

/* Does nothing for one who is in no queue. */
void
wake_leave_queue(void)
{
	Sleeper *me = &sleepers[MyBackend()];
	int next;

	if (me->queue == 0)
		return;
	LWLockAcquire(queue_lock, LW_EXCLUSIVE);
	next = me->first ? next_in_queue(me->queue) : -1;
	if (next >= 0)
		sleepers[next].first = true;
	me->queue = 0;
	LWLockRelease(queue_lock);
	if (next >= 0)
		SetLatch(&ProcGlobal->allProcs[next].procLatch);
}
