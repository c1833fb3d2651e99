/*
 * protocol.c
 *	  What a client is told when it asks for the types of its parameters.
 *
 * Some drivers, such as asyncpg, ask the server for each parameter's type and
 * refuse to send a number to a type that they do not know.  Sizes, counts and
 * durations have types of our own (value/quantity.c), so that '64MB' can be
 * typed.  Their binary form is that of bigint or double precision, so we answer
 * with those.  The parameter itself keeps its type, and still takes '64MB' from
 * a driver that sends text.
 *
 * A domain would be understood by such drivers, but the server reads a domain's
 * values with its base type's input function.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "hooks/hooks.h"
#include "libpq/libpq.h"
#include "port/pg_bswap.h"
#include "stream/stream.h"
#include "utils/syscache.h"

/*
 * The protocol's message: a 16-bit count, and then an OID for each parameter.
 */
#define PARAMETER_DESCRIPTION 't'

static const PQcommMethods *next_methods;
static PQcommMethods methods;

/* The built-in type that one of ours stands for, or else the type itself. */
static Oid
described_type(Oid type)
{
	static const struct
	{
		const char *name;
		Oid described;
	} quantities[] = {{"bytes_arg", INT8OID},
					  {"count_arg", INT8OID},
					  {"seconds_arg", FLOAT8OID}};
	Oid schema;

	if (type < FirstUnpinnedObjectId)
		return type;
	schema = get_namespace_oid(EXTENSION_SCHEMA, true);
	for (int i = 0; i < lengthof(quantities); i++)
		if (type == GetSysCacheOid2(TYPENAMENSP, Anum_pg_type_oid,
									CStringGetDatum(quantities[i].name),
									ObjectIdGetDatum(schema)))
			return quantities[i].described;
	return type;
}

/* The server frees the copy before it reads the client's next message. */
static pg_noinline const char *
describe_parameters(const char *message, size_t bytes)
{
	char *copy = memcpy(palloc(bytes), message, bytes);

	for (size_t at = sizeof(uint16); at < bytes; at += sizeof(Oid))
	{
		Oid type;

		memcpy(&type, copy + at, sizeof(Oid));
		type = pg_hton32(described_type(pg_ntoh32(type)));
		memcpy(copy + at, &type, sizeof(Oid));
	}
	return copy;
}

/* In a failed transaction no catalog can be read, and no function called. */
static int
put_message(char kind, const char *message, size_t bytes)
{
	if (unlikely(kind == PARAMETER_DESCRIPTION) && IsTransactionState())
		message = describe_parameters(message, bytes);
	return next_methods->putmessage(kind, message, bytes);
}

void
protocol_install_hook(void)
{
	next_methods = PqCommMethods;
	methods = *next_methods;
	methods.putmessage = put_message;
	PqCommMethods = &methods;
}
