/*
 * driver_postgres.c
 *	  PostgreSQL through libpq: prepared, pipelined, with binary results.
 *
 * The statements of one exchange share a round trip and a transaction.
 * Results are understood by their column names: "payload" rows are events,
 * numbered by "seq" and held under "lease"; "payloads", "events" and
 * "last_seq" are a batch.  A COPY FROM STDIN is sent its events
 * in binary, and a COPY TO STDOUT must give a batch of rows.
 */
#include <endian.h>
#include <inttypes.h>
#include <libpq-fe.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "event.h"

#define MAX_STATEMENTS 4
#define MAX_PARAMETERS 4
#define TEXT_TYPE_OID 25
#define EACH_BYTE(byte) (UINT64_C(0x0101010101010101) * (byte))
#define RECOVERY_WAIT_SECONDS 60
#define NOTIFY_WAIT_MS 1000

enum
{
	TEXT_FORMAT,
	BINARY_FORMAT
};

typedef struct ParameterKind
{
	const char *name;
	int format;
	bool ahead; /* encoded before the timing, not at each call */
	void (*encode)(Buffer *, const Client *);
} ParameterKind;

typedef struct Parameter
{
	const ParameterKind *kind;
	Variants variants;
} Parameter;

typedef struct Statement
{
	char name[16];
	Parameter parameters[MAX_PARAMETERS];
	int parameter_count;
} Statement;

typedef struct Prepared
{
	Statement statements[MAX_STATEMENTS]; /* the ack's, then the request's */
	int ack_count;
	int count;
	Variants copy_data; /* for COPY FROM only */
	bool copies_out;
	int64_t lease;
} Prepared;

static void
append_int16(Buffer *buffer, int value)
{
	uint16_t bytes = htobe16((uint16_t) value);

	buffer_append(buffer, &bytes, sizeof(bytes));
}

static void
append_int32(Buffer *buffer, int64_t value)
{
	uint32_t bytes = htobe32((uint32_t) value);

	buffer_append(buffer, &bytes, sizeof(bytes));
}

static void
append_text_array_header(Buffer *buffer, int64_t elements)
{
	append_int32(buffer, 1); /* dimensions */
	append_int32(buffer, 0); /* no nulls */
	append_int32(buffer, TEXT_TYPE_OID);
	append_int32(buffer, elements);
	append_int32(buffer, 1); /* lower bound */
}

static void
encode_payload(Buffer *buffer, const Client *client)
{
	event_append(buffer, client->shape);
}

/* A payload after its length, as in a binary array or COPY. */
static void
encode_counted_payload(Buffer *buffer, const Client *client)
{
	size_t start = buffer->length;
	uint32_t length;

	append_int32(buffer, 0);
	length = htobe32((uint32_t) event_append(buffer, client->shape));
	memcpy(buffer->data + start, &length, sizeof(length));
}

static void
encode_text_array(Buffer *buffer, const Client *client)
{
	append_text_array_header(buffer, client->shape->batch);
	for (int64_t i = 0; i < client->shape->batch; i++)
		encode_counted_payload(buffer, client);
}

/* An array as drivers send it untyped. */
static void
encode_array_literal(Buffer *buffer, const Client *client)
{
	Buffer event = {0};

	for (int64_t i = 0; i < client->shape->batch; i++)
	{
		event.length = 0;
		encode_payload(&event, client);
		buffer_append(buffer, i == 0 ? "{\"" : ",\"", 2);
		for (const char *c = event.data; c < event.data + event.length; c++)
		{
			if (*c == '"' || *c == '\\')
				buffer_append(buffer, "\\", 1);
			buffer_append(buffer, c, 1);
		}
		buffer_append(buffer, "\"", 1);
	}
	buffer_append(buffer, "}", 1);
	free(event.data);
}

static void
encode_json_array(Buffer *buffer, const Client *client)
{
	for (int64_t i = 0; i < client->shape->batch; i++)
	{
		buffer_append(buffer, i == 0 ? "[" : ",", 1);
		encode_payload(buffer, client);
	}
	buffer_append(buffer, "]", 1);
}

static void
encode_copy_data(Buffer *buffer, const Client *client)
{
	static const char signature[] = "PGCOPY\n\377\r\n";

	buffer_append(buffer, signature, sizeof(signature));
	append_int32(buffer, 0); /* flags */
	append_int32(buffer, 0); /* header extension */
	for (int64_t i = 0; i < client->shape->batch; i++)
	{
		append_int16(buffer, 1); /* columns */
		encode_counted_payload(buffer, client);
	}
	append_int16(buffer, -1);
}

/*
 * A JSON array of keys or dedupe ids.  They have 16 letters, look random and
 * never repeat: each comes from its backend and its turn.
 */
static void
encode_labels(Buffer *buffer, const Client *client)
{
	uint64_t first = ((uint64_t) PQbackendPID(client->connection) << 40) +
					 (uint64_t) (client->calls * client->shape->batch);

	for (int64_t i = 0; i < client->shape->batch; i++)
	{
		uint64_t id = scramble(first + (uint64_t) i);
		uint64_t letters[2] = {(id & EACH_BYTE(15)) + EACH_BYTE('a'),
							   (id >> 4 & EACH_BYTE(15)) + EACH_BYTE('a')};
		char *out = buffer_extend(buffer, sizeof(letters) + 3);

		out[0] = i == 0 ? '[' : ',';
		out[1] = out[sizeof(letters) + 2] = '"';
		memcpy(out + 2, letters, sizeof(letters));
	}
	buffer_append(buffer, "]", 1);
}

static void
encode_stream(Buffer *buffer, const Client *client)
{
	buffer_printf(buffer, "s%" PRId64,
				  (client->index + client->calls) % client->shape->streams);
}

static void
encode_consumer(Buffer *buffer, const Client *client)
{
	buffer_printf(buffer, "c%" PRId64, client->index);
}

static void
encode_seq(Buffer *buffer, const Client *client)
{
	buffer_printf(buffer, "%" PRId64, client->position);
}

static void
encode_lease(Buffer *buffer, const Client *client)
{
	buffer_printf(buffer, "%" PRId64,
				  ((const Prepared *) client->prepared)->lease);
}

static void
encode_held(Buffer *buffer, const Client *client)
{
	buffer_printf(buffer, "%" PRId64, client->held);
}

static const ParameterKind parameter_kinds[] = {
	{"payload", TEXT_FORMAT, true, encode_payload},
	{"binary_payload", BINARY_FORMAT, true, encode_payload},
	{"array_literal", TEXT_FORMAT, true, encode_array_literal},
	{"text_array", BINARY_FORMAT, true, encode_text_array},
	{"json_array", TEXT_FORMAT, true, encode_json_array},
	{"labels", TEXT_FORMAT, false, encode_labels},
	{"stream", TEXT_FORMAT, false, encode_stream},
	{"consumer", TEXT_FORMAT, false, encode_consumer},
	{"seq", TEXT_FORMAT, false, encode_seq},
	{"lease", TEXT_FORMAT, false, encode_lease},
	{"held", TEXT_FORMAT, false, encode_held},
};

static PGresult *
checked(PGconn *connection, PGresult *result)
{
	switch (PQresultStatus(result))
	{
		case PGRES_COMMAND_OK:
		case PGRES_TUPLES_OK:
		case PGRES_COPY_IN:
		case PGRES_COPY_OUT:
		case PGRES_PIPELINE_SYNC:
			return result;
		default:
			fail("%s", PQerrorMessage(connection));
	}
}

static void
check_sent(PGconn *connection, int status)
{
	if (status != 1)
		fail("%s", PQerrorMessage(connection));
}

/*
 * Outlasts crash recovery, so that a crash spoils only the trial that caused
 * it.
 */
static void *
postgres_connect(const char *address)
{
	double deadline = now() + RECOVERY_WAIT_SECONDS;
	PGconn *connection = PQconnectdb(address);

	while (PQstatus(connection) != CONNECTION_OK)
	{
		if (PQping(address) == PQPING_REJECT && now() < deadline)
			sleep_until(now() + 0.1);
		else
			deadline = 0;
		PQreset(connection);
		if (PQstatus(connection) != CONNECTION_OK && deadline == 0)
			fail("%s", PQerrorMessage(connection));
	}
	return connection;
}

static double
postgres_ask(void *connection, const char *commands)
{
	PGresult *result = checked(connection, PQexec(connection, commands));
	double value =
		PQntuples(result) > 0 ? strtod(PQgetvalue(result, 0, 0), NULL) : 0;

	PQclear(result);
	return value;
}

static void
add_parameter(Statement *statement, const Client *client, const char *name,
			  size_t length)
{
	for (size_t i = 0; i < lengthof(parameter_kinds); i++)
	{
		const ParameterKind *kind = &parameter_kinds[i];
		Parameter *parameter;

		if (strlen(kind->name) != length ||
			strncmp(kind->name, name, length) != 0)
			continue;
		if (statement->parameter_count == MAX_PARAMETERS)
			fail("a statement has more than %d parameters", MAX_PARAMETERS);
		parameter = &statement->parameters[statement->parameter_count++];
		parameter->kind = kind;
		parameter->variants = kind->ahead
								  ? variants_build(client, kind->encode)
								  : (Variants){allocate(1, sizeof(Buffer)), 1};
		return;
	}
	fail("unknown parameter @%.*s", (int) length, name);
}

/* Prepare the client's next statement, turning each @name into $n. */
static void
prepare_statement(Client *client, const char *text)
{
	Prepared *prepared = client->prepared;
	Statement *statement;
	Buffer sql = {0};

	if (prepared->count == MAX_STATEMENTS)
		fail("a call has more than %d statements", MAX_STATEMENTS);
	statement = &prepared->statements[prepared->count];
	snprintf(statement->name, sizeof(statement->name), "p%d",
			 prepared->count++);

	for (const char *at = strchr(text, '@'); at != NULL; at = strchr(text, '@'))
	{
		size_t length = strspn(at + 1, "abcdefghijklmnopqrstuvwxyz_");

		buffer_printf(&sql, "%.*s", (int) (at - text), text);

		/* The name of a prepared transaction cannot be a parameter. */
		if (strncmp(at, "@gid", length + 1) == 0)
			buffer_printf(&sql, "'%d'", PQbackendPID(client->connection));
		else
		{
			add_parameter(statement, client, at + 1, length);
			buffer_printf(&sql, "$%d", statement->parameter_count);
		}
		text = at + 1 + length;
	}
	buffer_printf(&sql, "%s", text);
	PQclear(checked(
		client->connection,
		PQprepare(client->connection, statement->name, sql.data, 0, NULL)));
	free(sql.data);
}

static void
prepare_statements(Client *client, const char *template)
{
	char *text = shape_expand(client->shape, template != NULL ? template : "");
	char *rest;

	for (char *one = strtok_r(text, ";", &rest); one != NULL;
		 one = strtok_r(NULL, ";", &rest))
		prepare_statement(client, one);
	free(text);
}

static void
postgres_prepare(Client *client)
{
	const Call *call = client->call;
	Prepared *prepared = allocate(1, sizeof(Prepared));

	client->prepared = prepared;
	if (client->shape->async_commit)
		postgres_ask(client->connection, "SET synchronous_commit = off");
	if (call->channel != NULL)
	{
		char listen[80];

		snprintf(listen, sizeof(listen), "LISTEN %s", call->channel);
		postgres_ask(client->connection, listen);
	}

	prepare_statements(client, call->ack);
	prepared->ack_count = prepared->count;
	prepare_statements(client, call->request);

	if (call->request != NULL && strstr(call->request, "FROM STDIN") != NULL)
		prepared->copy_data = variants_build(client, encode_copy_data);
	else if (call->request != NULL &&
			 strstr(call->request, "TO STDOUT") != NULL)
		prepared->copies_out = true;
	else
		check_sent(client->connection, PQenterPipelineMode(client->connection));
}

static void
send_statement(const Client *client, const Statement *statement)
{
	const char *values[MAX_PARAMETERS];
	int lengths[MAX_PARAMETERS];
	int formats[MAX_PARAMETERS];

	for (int i = 0; i < statement->parameter_count; i++)
	{
		const Parameter *parameter = &statement->parameters[i];
		const Buffer *value = variants_pick(&parameter->variants, client);

		if (!parameter->kind->ahead)
		{
			parameter->variants.buffers->length = 0;
			parameter->kind->encode(parameter->variants.buffers, client);
		}
		values[i] = value->data;
		lengths[i] = (int) value->length;
		formats[i] = parameter->kind->format;
	}
	check_sent(client->connection,
			   PQsendQueryPrepared(client->connection, statement->name,
								   statement->parameter_count, values, lengths,
								   formats, BINARY_FORMAT));
}

/*
 * The named integer column of the last row, or the fallback if there is none.
 */
static int64_t
last_integer(const PGresult *result, const char *name, int64_t fallback)
{
	int column = PQfnumber(result, name);
	int row = PQntuples(result) - 1;
	const unsigned char *bytes;
	uint64_t value = 0;

	if (column < 0 || PQgetisnull(result, row, column))
		return fallback;
	bytes = (const unsigned char *) PQgetvalue(result, row, column);
	for (int i = 0; i < PQgetlength(result, row, column); i++)
		value = value << 8 | bytes[i];
	return (int64_t) value;
}

/* How many events the result holds. */
static int64_t
take_events(Client *client, const PGresult *result)
{
	Prepared *prepared = client->prepared;
	int rows = PQntuples(result);
	int column;

	if (rows == 0 || client->call->kind == CALL_WRITES ||
		client->call->kind == CALL_ASKS)
		return 0;
	column = PQfnumber(result, "payload");
	if (column >= 0)
	{
		client_check_payload(client, PQgetlength(result, rows - 1, column));
		client->position = last_integer(result, "seq", client->position);
		prepared->lease = last_integer(result, "lease", 0);
		return rows;
	}
	column = PQfnumber(result, "payloads");
	if (column >= 0)
	{
		int64_t events = last_integer(result, "events", 0);

		if (PQgetlength(result, 0, column) <
			events * event_least_bytes(client->shape))
			fail("a batch is too short for its %" PRId64 " events", events);
		client->position = last_integer(result, "last_seq", client->position);
		return events;
	}
	return 0;
}

static int64_t
receive_statement(Client *client)
{
	PGresult *result =
		checked(client->connection, PQgetResult(client->connection));
	int64_t events = take_events(client, result);

	PQclear(result);

	/* the NULL that ends a statement */
	PQclear(PQgetResult(client->connection));

	return events;
}

/* Wait a while for notifications, and return how many there are. */
static int64_t
await_notifications(PGconn *connection)
{
	struct pollfd socket = {.fd = PQsocket(connection), .events = POLLIN};
	int64_t count = 0;

	for (;;)
	{
		PGnotify *notification = PQnotifies(connection);

		if (notification != NULL)
		{
			PQfreemem(notification);
			count++;
		}
		else if (count > 0 || poll(&socket, 1, NOTIFY_WAIT_MS) <= 0)
			return count;
		else
			check_sent(connection, PQconsumeInput(connection));
	}
}

static int64_t
exchange_copy(Client *client)
{
	PGconn *connection = client->connection;
	Prepared *prepared = client->prepared;
	const Buffer *data = variants_pick(&prepared->copy_data, client);

	send_statement(client, &prepared->statements[0]);
	PQclear(checked(connection, PQgetResult(connection)));
	check_sent(connection,
			   PQputCopyData(connection, data->data, (int) data->length));
	check_sent(connection, PQputCopyEnd(connection, NULL));
	return receive_statement(client);
}

static int64_t
exchange_copy_out(Client *client)
{
	PGconn *connection = client->connection;
	Prepared *prepared = client->prepared;
	int64_t rows = 0;
	char *row;

	send_statement(client, &prepared->statements[0]);
	PQclear(checked(connection, PQgetResult(connection)));
	for (; PQgetCopyData(connection, &row, false) > 0; rows++)
		PQfreemem(row);
	receive_statement(client);
	if (rows != client->shape->batch)
		fail("COPY gave %" PRId64 " rows, not a batch", rows);
	return rows;
}

static int64_t
postgres_exchange(Client *client, bool request)
{
	PGconn *connection = client->connection;
	Prepared *prepared = client->prepared;
	int first = client->held > 0 ? 0 : prepared->ack_count;
	int end = request ? prepared->count : prepared->ack_count;
	int64_t events = 0;

	if (prepared->copy_data.count > 0)
		return exchange_copy(client);
	if (prepared->copies_out)
		return exchange_copy_out(client);
	if (client->call->channel != NULL)
	{
		int64_t notifications = await_notifications(connection);

		if (prepared->count == 0)
			return notifications;
	}

	for (int i = first; i < end; i++)
		send_statement(client, &prepared->statements[i]);
	check_sent(connection, PQpipelineSync(connection));
	for (int i = first; i < end; i++)
		events += receive_statement(client);
	PQclear(checked(connection, PQgetResult(connection)));
	return events;
}

const Driver postgres_driver = {
	.connect = postgres_connect,
	.ask = postgres_ask,
	.prepare = postgres_prepare,
	.exchange = postgres_exchange,
	.flush = "SELECT pg_logical_emit_message(true, 'bench', '')",
	.throttle = "SELECT noop.throttle_wal({wal_rate} * 1000000)",
	.settle = "CHECKPOINT",
	.reset = "CALL bench.reset()",
};
