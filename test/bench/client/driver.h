/*
 * driver.h
 *	  What the benchmark asks of a server, and how each protocol provides it.
 *
 * Commands are text in the server's own language.  In them, {field} stands for
 * a number of the shape, and @name for a parameter that changes from call to
 * call; each driver lists the parameters that it knows.
 */
#ifndef BENCH_DRIVER_H
#define BENCH_DRIVER_H

#include "shape.h"

typedef enum CallKind
{
	CALL_WRITES,  /* adds a batch of events */
	CALL_READS,	  /* returns a batch, from a position that it is given */
	CALL_DRAINS,  /* returns up to a batch, from a backlog that it shortens */
	CALL_FOLLOWS, /* waits for new events, and returns them */
	CALL_WORKS,	  /* as CALL_FOLLOWS, but each event goes to one client */
	CALL_ASKS,	  /* moves no events, and counts as one */
	CALL_PGBENCH, /* is pgbench's standard transaction, run by pgbench */
} CallKind;

/* One round trip, which a client repeats. */
typedef struct Call
{
	CallKind kind;
	const char *before; /* run once, before any client connects */

	/* returns when the timing is to start */
	const char *gate;

	/* run on a connection of its own, which stays open */
	const char *beside;

	/* PostgreSQL: await a notification here before each request */
	const char *channel;

	/* settles the previous request; sent along with the next */
	const char *ack;

	const char *request; /* commands, separated by ";" and pipelined */

	/* CALL_DRAINS: a number that rises by each event settled */
	const char *drained;

	bool own_backlog; /* CALL_DRAINS: every client gets every event */
} Call;

typedef struct Client Client;

typedef struct Driver
{
	void *(*connect)(const char *address);

	/*
	 * Run commands outside the timing; return the last one's number, or zero.
	 */
	double (*ask)(void *connection, const char *commands);

	/* Encode and prepare all that can be, so that exchange() does little. */
	void (*prepare)(Client *client);

	/*
	 * Send the ack if events are held, and the request if asked to.  Return how
	 * many events came back, having moved the client's position to the last.
	 */
	int64_t (*exchange)(Client *client, bool request);

	const char *flush; /* makes asynchronous commits durable, and so visible */
	const char *throttle; /* applies the shape's wal_rate, until the reset */
	const char *settle;	  /* finishes background work that a fill left */
	const char *reset;	  /* removes whatever a fixture made */
} Driver;

typedef struct Server
{
	const Driver *driver;

	/* with _UNIX or _TCP, names its address in the environment */
	const char *variable;
} Server;

/* Payloads encoded ahead of time, which a client sends in turn. */
typedef struct Variants
{
	Buffer *buffers;
	int64_t count;
} Variants;

struct Client
{
	const Driver *driver;
	const Call *call;
	const Shape *shape;
	void *connection;
	void *prepared;	  /* the driver's own */
	int64_t index;	  /* among the clients of this call */
	int64_t calls;	  /* made so far */
	int64_t position; /* the last sequence number seen */
	int64_t held;	  /* events received and not yet acknowledged */
};

extern const Driver postgres_driver;
extern const Driver redis_driver;
extern const Driver nats_driver;

extern const char *server_address(const Server *server, const Shape *shape);
extern void *server_connect(const Server *server, const Shape *shape);
extern void client_open(Client *client, const Server *server, const Call *call,
						const Shape *shape, int64_t index);
extern void client_check_payload(const Client *client, int64_t bytes);
extern Variants variants_build(const Client *client,
							   void (*encode)(Buffer *, const Client *));
extern const Buffer *variants_pick(const Variants *variants,
								   const Client *client);

#endif /* BENCH_DRIVER_H */
