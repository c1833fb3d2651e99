/*
 * driver_redis.c
 *	  Redis and Valkey through hiredis, with each exchange in one pipeline.
 *
 * Words are separated by spaces, or enclosed in single quotes.  A command with
 * @payload is repeated for each event of the batch, and encoded ahead of time.
 * Entry ids are 0-1, 0-2, and so on, so "0-@seq" is the client's position.
 * @ids is the ids of the events that it holds.
 */
#include <hiredis/hiredis.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "event.h"

typedef struct Prepared
{
	char *ack;
	char *request;
	Variants variants; /* whole requests, if they carry payloads */
	int64_t replies;   /* to one request */
	Buffer held_ids;   /* as protocol words */
	Buffer scratch;
} Prepared;

static void
append_word(Buffer *buffer, const char *word, size_t length)
{
	char digits[24];
	char *first = digits + sizeof(digits);

	/*
	 * An ack has a word for each event, and printf would show in Redis's time.
	 */
	for (size_t rest = length; rest > 0 || first == digits + sizeof(digits);
		 rest /= 10)
		*--first = (char) ('0' + rest % 10);
	buffer_append(buffer, "$", 1);
	buffer_append(buffer, first, (size_t) (digits + sizeof(digits) - first));
	buffer_append(buffer, "\r\n", 2);
	buffer_append(buffer, word, length);
	buffer_append(buffer, "\r\n", 2);
}

/*
 * Append a word with its parameter filled in; return how many words that made.
 */
static int64_t
encode_word(Buffer *buffer, const Client *client, const char *word,
			size_t length)
{
	const char *at = client != NULL ? memchr(word, '@', length) : NULL;
	Buffer value = {0};

	if (at == NULL)
	{
		append_word(buffer, word, length);
		return 1;
	}
	if (strncmp(at, "@ids", strlen("@ids")) == 0)
	{
		const Buffer *ids = &((const Prepared *) client->prepared)->held_ids;

		buffer_append(buffer, ids->data, ids->length);
		return client->held;
	}

	buffer_append(&value, word, (size_t) (at - word));
	if (strncmp(at, "@payload", strlen("@payload")) == 0)
		event_append(&value, client->shape);
	else if (strncmp(at, "@seq", strlen("@seq")) == 0)
		buffer_printf(&value, "%" PRId64, client->position);
	else
		fail("unknown parameter in \"%.*s\"", (int) length, word);
	append_word(buffer, value.data, value.length);
	free(value.data);
	return 1;
}

static void
encode_command(Buffer *buffer, const Client *client, const char *text)
{
	Buffer words = {0};
	int64_t count = 0;

	for (text += strspn(text, " "); *text != '\0' && *text != ';';
		 text += strspn(text, " "))
	{
		bool quoted = *text == '\'';
		size_t length = strcspn(text + quoted, quoted ? "'" : " ;");

		count += encode_word(&words, client, text + quoted, length);
		text += length + (quoted ? 2 : 0);
	}
	if (count == 0)
		fail("empty Redis command");
	buffer_printf(buffer, "*%" PRId64 "\r\n", count);
	buffer_append(buffer, words.data, words.length);
	free(words.data);
}

/*
 * Append commands, and return how many.  Without a client there are no
 * parameters.
 */
static int64_t
encode_commands(Buffer *buffer, const Client *client, const char *text)
{
	int64_t count = 0;

	while (*text != '\0')
	{
		size_t length = strcspn(text, ";");
		bool per_event = client != NULL &&
						 memmem(text, length, "@payload", strlen("@payload"));
		int64_t repeats = per_event ? client->shape->batch : 1;

		for (int64_t i = 0; i < repeats; i++)
			encode_command(buffer, client, text);
		count += repeats;
		text += length + (text[length] == ';');
	}
	return count;
}

static void
encode_request(Buffer *buffer, const Client *client)
{
	Prepared *prepared = client->prepared;

	prepared->replies = encode_commands(buffer, client, prepared->request);
}

static void
send_commands(redisContext *context, const Buffer *commands)
{
	if (redisAppendFormattedCommand(context, commands->data,
									commands->length) != REDIS_OK)
		fail("Redis: %s", context->errstr);
}

static redisReply *
receive_reply(redisContext *context)
{
	void *received;
	redisReply *reply;

	if (redisGetReply(context, &received) != REDIS_OK)
		fail("Redis: %s", context->errstr);
	reply = received;
	if (reply->type == REDIS_REPLY_ERROR)
		fail("Redis: %s", reply->str);
	return reply;
}

/* The address is a socket's path, or a port on the loopback interface. */
static void *
redis_connect(const char *address)
{
	redisContext *context =
		address[0] == '/'
			? redisConnectUnix(address)
			: redisConnect("127.0.0.1", (int) strtol(address, NULL, 10));

	if (context == NULL || context->err)
		fail("could not connect to Redis at %s", address);

	/* keep the buffer between replies, as libpq does */
	context->reader->maxbuf = 0;

	return context;
}

static double
redis_ask(void *connection, const char *commands)
{
	Buffer encoded = {0};
	int64_t replies = encode_commands(&encoded, NULL, commands);
	double value = 0;

	send_commands(connection, &encoded);
	free(encoded.data);
	while (replies-- > 0)
	{
		redisReply *reply = receive_reply(connection);

		value = (double) reply->integer;
		freeReplyObject(reply);
	}
	return value;
}

static void
redis_prepare(Client *client)
{
	Prepared *prepared = allocate(1, sizeof(Prepared));

	client->prepared = prepared;
	prepared->request = shape_expand(client->shape, client->call->request);
	if (client->call->ack != NULL)
		prepared->ack = shape_expand(client->shape, client->call->ack);
	if (client->call->kind == CALL_WRITES)
		prepared->variants = variants_build(client, encode_request);
}

/* How many events the reply holds.  An entry is [id, [field, payload]]. */
static int64_t
take_events(Client *client, const redisReply *entries)
{
	Prepared *prepared = client->prepared;
	const redisReply *last;

	if (client->call->kind == CALL_WRITES ||
		entries->type != REDIS_REPLY_ARRAY || entries->elements == 0)
		return 0;
	/* XREAD and XREADGROUP wrap the entries in [[stream, entries]]. */
	if (strncmp(prepared->request, "XREAD", strlen("XREAD")) == 0)
		entries = entries->element[0]->element[1];

	last = entries->element[entries->elements - 1];
	client_check_payload(client, (int64_t) last->element[1]->element[1]->len);
	client->position = strtoll(last->element[0]->str + strlen("0-"), NULL, 10);

	prepared->held_ids.length = 0;
	for (size_t i = 0; prepared->ack != NULL && i < entries->elements; i++)
	{
		const redisReply *id = entries->element[i]->element[0];

		append_word(&prepared->held_ids, id->str, id->len);
	}
	return (int64_t) entries->elements;
}

static int64_t
redis_exchange(Client *client, bool request)
{
	Prepared *prepared = client->prepared;
	int64_t replies = 0;
	int64_t events = 0;

	if (prepared->variants.count > 0)
	{
		send_commands(client->connection,
					  variants_pick(&prepared->variants, client));
		replies = prepared->replies;
	}
	else
	{
		prepared->scratch.length = 0;
		if (client->held > 0)
			replies +=
				encode_commands(&prepared->scratch, client, prepared->ack);
		if (request)
			replies +=
				encode_commands(&prepared->scratch, client, prepared->request);
		send_commands(client->connection, &prepared->scratch);
	}

	while (replies-- > 0)
	{
		redisReply *reply = receive_reply(client->connection);

		events += take_events(client, reply);
		freeReplyObject(reply);
	}
	return events;
}

const Driver redis_driver = {
	.connect = redis_connect,
	.ask = redis_ask,
	.prepare = redis_prepare,
	.exchange = redis_exchange,
	.reset = "FLUSHALL",
};
