/*
 * driver.c
 *	  The parts of a client that are the same for every protocol.
 */
#include "driver.h"

#include <inttypes.h>
#include <stdlib.h>

#include "event.h"

/*
 * Enough variants that no system sees one payload, few enough to stay in
 * cache.  A trial of a set number of events is not racing the clock, and takes
 * a wider sample of them.
 */
#define VARIANT_BYTES (256 * KB)
#define COUNTED_VARIANT_BYTES (4 * MB)
#define MAX_VARIANTS 256

/*
 * NULL unless the server listens on the shape's transport.  There are no
 * defaults.
 */
const char *
server_address(const Server *server, const Shape *shape)
{
	char variable[64];
	const char *address;

	snprintf(variable, sizeof(variable), "%s_%s", server->variable,
			 shape->tcp ? "TCP" : "UNIX");
	address = getenv(variable);
	return address != NULL && address[0] != '\0' ? address : NULL;
}

void *
server_connect(const Server *server, const Shape *shape)
{
	return server->driver->connect(server_address(server, shape));
}

void
client_open(Client *client, const Server *server, const Call *call,
			const Shape *shape, int64_t index)
{
	*client = (Client){
		.driver = server->driver, .call = call, .shape = shape, .index = index};
	client->connection = server_connect(server, shape);
	client->driver->prepare(client);
}

void
client_check_payload(const Client *client, int64_t bytes)
{
	if (bytes < event_least_bytes(client->shape) ||
		bytes > event_most_bytes(client->shape))
		fail("received a payload of %" PRId64 " bytes, which none sent has",
			 bytes);
}

Variants
variants_build(const Client *client, void (*encode)(Buffer *, const Client *))
{
	const Shape *shape = client->shape;
	int64_t bytes = shape->events > 0 ? COUNTED_VARIANT_BYTES : VARIANT_BYTES;
	int64_t fitting = bytes / (shape->batch * shape->event_bytes);
	Variants variants = {.count = Max(1, Min(fitting, MAX_VARIANTS))};

	variants.buffers = allocate((size_t) variants.count, sizeof(Buffer));
	for (int64_t i = 0; i < variants.count; i++)
		encode(&variants.buffers[i], client);
	return variants;
}

const Buffer *
variants_pick(const Variants *variants, const Client *client)
{
	return &variants->buffers[client->calls % variants->count];
}
