/*
 * driver_nats.c
 *	  Publishing to a NATS JetStream stream held in memory, through libnats.
 *
 * NATS has no command language, so this driver knows four phrases: "create N"
 * (a stream of at most N events), "published", "retained" and "delete".  A
 * request is the subject to publish to.
 */
#include <nats/nats.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "event.h"

#define STREAM_NAME "s0"

typedef struct Connection
{
	natsConnection *nats;
	jsCtx *jetstream;
} Connection;

static void
check(natsStatus status)
{
	if (status != NATS_OK)
		fail("NATS: %s", natsStatus_GetText(status));
}

/* The address is a port on the loopback interface. */
static void *
nats_connect(const char *address)
{
	Connection *connection = allocate(1, sizeof(Connection));
	char url[40];

	snprintf(url, sizeof(url), "nats://127.0.0.1:%s", address);
	check(natsConnection_ConnectTo(&connection->nats, url));
	check(natsConnection_JetStream(&connection->jetstream, connection->nats,
								   NULL));
	return connection;
}

static double
nats_ask(void *connection, const char *command)
{
	jsCtx *jetstream = ((Connection *) connection)->jetstream;
	jsStreamInfo *info;
	uint64_t value;

	if (strncmp(command, "create ", strlen("create ")) == 0)
	{
		jsStreamConfig config;

		check(jsStreamConfig_Init(&config));
		config.Name = STREAM_NAME;
		config.Storage = js_MemoryStorage;
		config.MaxMsgs = strtoll(command + strlen("create "), NULL, 10);
		check(js_AddStream(NULL, jetstream, &config, NULL, NULL));
		return 0;
	}
	if (strcmp(command, "delete") == 0)
	{
		check(js_DeleteStream(jetstream, STREAM_NAME, NULL, NULL));
		return 0;
	}

	check(js_GetStreamInfo(&info, jetstream, STREAM_NAME, NULL, NULL));
	value = strcmp(command, "published") == 0 ? info->State.LastSeq
											  : info->State.Msgs;
	jsStreamInfo_Destroy(info);
	return (double) value;
}

/* Each event is followed by a zero byte, which JSON cannot hold. */
static void
encode_events(Buffer *buffer, const Client *client)
{
	for (int64_t i = 0; i < client->shape->batch; i++)
	{
		event_append(buffer, client->shape);
		buffer_append(buffer, "", 1);
	}
}

static void
nats_prepare(Client *client)
{
	Variants *variants = allocate(1, sizeof(Variants));

	*variants = variants_build(client, encode_events);
	client->prepared = variants;
}

/*
 * Only the last event asks for an acknowledgement.  The server stores a
 * connection's events in order, so that one covers the batch, at far less cost
 * than js_PublishAsync()'s one for each event.
 */
static int64_t
nats_exchange(Client *client, bool request)
{
	Connection *connection = client->connection;
	const char *subject = client->call->request;
	const char *event = variants_pick(client->prepared, client)->data;

	if (!request)
		return 0;
	for (int64_t i = 1; i < client->shape->batch; i++)
	{
		int bytes = (int) strlen(event);

		check(natsConnection_Publish(connection->nats, subject, event, bytes));
		event += bytes + 1;
	}
	check(js_Publish(NULL, connection->jetstream, subject, event,
					 (int) strlen(event), NULL, NULL));
	return 0;
}

const Driver nats_driver = {
	.connect = nats_connect,
	.ask = nats_ask,
	.prepare = nats_prepare,
	.exchange = nats_exchange,
	.reset = "delete",
};
