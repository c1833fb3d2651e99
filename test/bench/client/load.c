/*
 * load.c
 *	  Clients that repeat a call, each in its own thread, against the clock.
 *
 * A paced run has one client, and measures latency: from just before a call is
 * sent until the last follower has its events, or, with no followers, until
 * the call returns.  One publisher's events arrive in order, so the nth event
 * that a follower receives is the nth sent, and payloads need carry no time.
 * Where followers share the events, one at a time, its number says which.
 * Followers whose call returns no events are not timed.
 * A timer's latency starts when it is due, the shape's delay after its call.
 *
 * Followers never stop; they end with the process.
 */
#include "load.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define MAX_PACED_CALLS (1 << 20)
#define DELIVERY_WAIT_SECONDS 20
#define FOLLOWER_START_SECONDS 0.02

typedef struct Worker
{
	Client client;
	Load *load;
	pthread_t thread;
	double started;
	double ended;
	int64_t calls;			  /* in this run */
	int64_t events;			  /* in this run */
	double *arrivals;		  /* a paced follower's, one for each call */
	_Atomic int64_t received; /* a follower's events; publishes arrivals[] */
} Worker;

struct Load
{
	const Shape *shape;
	Window window;
	Worker *workers;
	Worker *followers; /* or NULL */
	double *sent;	   /* paced: when each call was sent */
	double *returned;  /* paced: when it returned */
	Worker *team;	   /* paced: counts for all followers that share events */

	Limit limit;

	/* events set aside for calls, against the limit */
	_Atomic int64_t reserved;

	pthread_barrier_t start;
};

Load *
load_open(const Server *server, const Call *call, const Shape *shape,
		  Window window)
{
	Load *load = allocate(1, sizeof(Load));

	load->shape = shape;
	load->window = window;
	load->workers = allocate((size_t) shape->clients, sizeof(Worker));
	if (shape->pace > 0)
	{
		if (shape->clients != 1 || call->kind != CALL_WRITES)
			fail("a paced run takes one client, which publishes");
		load->sent = allocate(MAX_PACED_CALLS, sizeof(double));
		load->returned = allocate(MAX_PACED_CALLS, sizeof(double));
	}
	for (int64_t i = 0; i < shape->clients; i++)
	{
		load->workers[i].load = load;
		client_open(&load->workers[i].client, server, call, shape, i);
		load->workers[i].client.position = window.after;
	}
	return load;
}

static void
start_thread(Worker *worker, void *(*body)(void *) )
{
	if (pthread_create(&worker->thread, NULL, body, worker) != 0)
		fail("could not start a thread");
}

static void *
follow_forever(void *argument)
{
	Worker *follower = argument;
	Client *client = &follower->client;

	for (int64_t arrived = 0;; client->calls++)
	{
		int64_t received =
			follower->received + client->driver->exchange(client, true);
		int64_t whole_calls =
			Min(received / client->shape->batch, MAX_PACED_CALLS);
		double time = now();

		while (follower->arrivals != NULL && arrived < whole_calls)
			follower->arrivals[arrived++] = time;
		follower->received = received;
	}
	return NULL;
}

static void *
work_forever(void *argument)
{
	Worker *follower = argument;
	Client *client = &follower->client;
	Load *load = follower->load;

	for (;; client->calls++)
	{
		if (client->driver->exchange(client, true) == 0)
			continue;
		load->team->arrivals[client->position - load->window.last - 1] = now();
		load->team->received++;
	}
	return NULL;
}

void
load_start_followers(Load *load, const Server *server, const Call *follow)
{
	load->followers = allocate((size_t) load->shape->followers, sizeof(Worker));
	if (follow->kind == CALL_WORKS)
	{
		if (load->sent == NULL || load->shape->batch != 1)
			fail("followers that share events need paced calls of one event");
		load->team = &load->followers[0];
	}
	for (int64_t i = 0; i < load->shape->followers; i++)
	{
		Worker *follower = &load->followers[i];

		client_open(&follower->client, server, follow, load->shape, i);
		follower->client.position = load->window.last;
		follower->load = load;
		if (load->sent != NULL)
			follower->arrivals = allocate(MAX_PACED_CALLS, sizeof(double));
		start_thread(follower,
					 load->team != NULL ? work_forever : follow_forever);
	}
	sleep_until(now() + FOLLOWER_START_SECONDS);
}

/* Put a reader where a whole batch follows it. */
static void
place_reader(Client *client, Window window)
{
	int64_t spare = window.last - window.after - client->shape->batch;
	uint64_t random =
		scramble((uint64_t) (client->index << 40 | client->calls));

	if (spare < 0)
		fail("the stream holds less than one batch");
	if (client->shape->scatter)
		client->position =
			window.after + (int64_t) (random % (uint64_t) (spare + 1));
	else if (client->position > window.after + spare)
		client->position = window.after;
}

/* Make one call, and return how many events it counts for. */
static int64_t
make_call(Client *client, Window window)
{
	CallKind kind = client->call->kind;
	int64_t batch = client->shape->batch;
	int64_t received;

	if (kind == CALL_READS && window.last > 0)
		place_reader(client, window);
	received = client->driver->exchange(client, true);
	client->calls++;
	client->held = client->call->ack != NULL ? received : 0;

	if (kind == CALL_READS && received != batch)
		fail("a read returned %" PRId64 " events, expected %" PRId64, received,
			 batch);
	if (kind == CALL_ASKS)
		return 1;
	return kind == CALL_WRITES ? batch : received;
}

static int64_t
make_paced_call(Worker *worker)
{
	Load *load = worker->load;
	int64_t call = worker->client.calls;
	int64_t events;

	if (call == MAX_PACED_CALLS)
		fail("a paced run is limited to %d calls", MAX_PACED_CALLS);
	sleep_until(worker->started +
				(double) (worker->calls + 1) / (double) load->shape->pace);
	load->sent[call] = now();
	events = make_call(&worker->client, load->window);
	load->returned[call] = now();
	return events;
}

static void *
work(void *argument)
{
	Worker *worker = argument;
	Load *load = worker->load;
	Limit limit = load->limit;

	/* A drain of so many events goes on through short and empty batches. */
	bool to_the_last =
		worker->client.call->kind == CALL_DRAINS && load->shape->events > 0;
	int64_t ahead = to_the_last ? 0 : load->shape->batch;

	pthread_barrier_wait(&load->start);
	worker->calls = worker->events = 0;
	worker->started = worker->ended = now();
	while (limit.seconds == 0 ||
		   worker->ended - worker->started < limit.seconds)
	{
		int64_t events;

		if (limit.events > 0 &&
			atomic_fetch_add(&load->reserved, ahead) >= limit.events)
			break;
		events = load->sent != NULL ? make_paced_call(worker)
									: make_call(&worker->client, load->window);
		if (to_the_last)
			load->reserved += events;
		worker->events += events;
		worker->calls++;
		worker->ended = now();
	}
	return NULL;
}

/*
 * The latencies of the last `calls` calls, once every follower has every
 * event.
 */
static double *
collect_latencies(Load *load, int64_t calls)
{
	int64_t all_calls = load->workers[0].client.calls;
	int64_t first = all_calls - calls;
	int64_t expected = all_calls * load->shape->batch;
	double deadline = now() + DELIVERY_WAIT_SECONDS;
	double delay = (double) load->shape->delay_ms / 1000;
	double *latencies = allocate((size_t) calls, sizeof(double));
	bool followed = load->followers != NULL &&
					load->followers->client.call->kind != CALL_ASKS;

	for (int64_t i = 0; !followed && i < calls; i++)
		latencies[i] = load->returned[first + i] - load->sent[first + i];

	for (int64_t f = 0;
		 followed && f < (load->team != NULL ? 1 : load->shape->followers); f++)
	{
		Worker *follower = &load->followers[f];

		while (follower->received < expected && now() < deadline)
			sleep_until(now() + 0.001);
		if (follower->received != expected)
			fail("published %" PRId64
				 " events, but a follower received %" PRId64,
				 expected, (int64_t) follower->received);
		for (int64_t i = 0; i < calls; i++)
			latencies[i] = Max(latencies[i], follower->arrivals[first + i] -
												 load->sent[first + i] - delay);
	}
	return latencies;
}

Tally
load_run(Load *load, Limit limit)
{
	int64_t clients = load->shape->clients;
	Tally tally = {0};
	double started = 0;
	double ended = 0;

	load->limit = limit;
	load->reserved = 0;
	pthread_barrier_init(&load->start, NULL, (unsigned) clients);
	for (int64_t i = 0; i < clients; i++)
		start_thread(&load->workers[i], work);
	for (int64_t i = 0; i < clients; i++)
	{
		Worker *worker = &load->workers[i];

		pthread_join(worker->thread, NULL);
		started = i == 0 ? worker->started : Min(started, worker->started);
		ended = Max(ended, worker->ended);
		tally.calls += worker->calls;
		tally.events += worker->events;
	}
	pthread_barrier_destroy(&load->start);

	tally.seconds = ended - started;
	if (load->sent != NULL)
		tally.latencies = collect_latencies(load, tally.calls);
	return tally;
}

/*
 * Settle what the clients still hold, so that the server's count can be
 * checked.
 */
void
load_acknowledge(Load *load)
{
	for (int64_t i = 0; i < load->shape->clients; i++)
	{
		Client *client = &load->workers[i].client;

		if (client->held > 0)
			client->driver->exchange(client, false);
		client->held = 0;
	}
}
