/*
 * origin.c
 *	  Whether capture made an event, and for which table and operation.
 *
 * Capture begins each payload with a head, such as
 *
 *		{"op":"DELETE","schema":"public","table":"orders"
 *
 * and stores the operation and the head's length with the event.  So the
 * table's name takes no room of its own, and erasing leaves the head.  A
 * publisher may write the same text, but cannot set those two fields, and they
 * alone say what an event is.
 *
 * The heads of a backfill for one consumer end with its name, as in
 * ,"consumer":"search".  Such an event is addressed: no other reader gets it.
 */
#include "c.h"

#include "format/origin.h"

#define OP_TEXTS(name) \
	{ \
		name, "{\"op\":\"" name "\"," \
	}

static const struct
{
	const char *name;
	const char *opening;
} ops[OP_UNKNOWN + 1] = {[OP_PUBLISHED] = {"", ""},
						 [OP_UNKNOWN] = {"", ""},
						 [OP_INSERT] = OP_TEXTS("INSERT"),
						 [OP_UPDATE] = OP_TEXTS("UPDATE"),
						 [OP_DELETE] = OP_TEXTS("DELETE"),
						 [OP_READ] = OP_TEXTS("READ"),
						 [OP_TRUNCATE] = OP_TEXTS("TRUNCATE"),
						 [OP_ALTER] = OP_TEXTS("ALTER"),
						 [OP_DROP] = OP_TEXTS("DROP"),
						 [OP_BACKFILL_START] = OP_TEXTS("BACKFILL_START"),
						 [OP_BACKFILL_END] = OP_TEXTS("BACKFILL_END")};

/* What payloads call an operation. */
const char *
origin_op_name(EventOp op)
{
	return ops[op].name;
}

/* The part of a head that comes before the table. */
const char *
origin_opening(EventOp op)
{
	return ops[op].opening;
}

/* If the bytes at *p begin with the text, move past it. */
static bool
skip_text(const char **p, const char *end, const char *text)
{
	size_t bytes = strlen(text);

	if ((size_t) (end - *p) < bytes || memcmp(*p, text, bytes) != 0)
		return false;
	*p += bytes;
	return true;
}

/* Move past the rest of a JSON string, if it ends. */
static bool
skip_rest_of_string(const char **p, const char *end)
{
	for (bool escaped = false; *p < end;)
	{
		char c = *(*p)++;

		if (c == '"' && !escaped)
			return true;
		escaped = c == '\\' && !escaped;
	}
	return false;
}

/* Move past the members "schema" and "table", if they are there. */
static bool
skip_table(const char **p, const char *end)
{
	return skip_text(p, end, "\"schema\":\"") && skip_rest_of_string(p, end) &&
		   skip_text(p, end, ",\"table\":\"") && skip_rest_of_string(p, end);
}

/* Where the table's name ends in an event's head. */
static const char *
end_of_table(const Event *event)
{
	const char *end = event->payload + event->head_bytes;
	const char *p = event->payload;

	return op_is_of_backfill(event->op) &&
				   skip_text(&p, end, ops[event->op].opening) &&
				   skip_table(&p, end)
			   ? p
			   : end;
}

/* The members "schema" and "table" of an event's head, or nothing. */
const char *
origin_table(const Event *event, uint32 *bytes)
{
	uint32 start = Min(strlen(ops[event->op].opening), event->head_bytes);

	*bytes = (uint32) (end_of_table(event) - event->payload) - start;
	return event->payload + start;
}

/* The consumer that an event is addressed to, as a JSON string, or NULL. */
const char *
origin_addressee(const Event *event, uint32 *bytes)
{
	const char *end = event->payload + event->head_bytes;
	const char *p = end_of_table(event);

	if (event->guessed || !skip_text(&p, end, HEAD_ADDRESSEE))
		return NULL;
	*bytes = (uint32) (end - p);
	return p;
}

/* If the event is an ALTER with that text after its head, where that ends. */
static const char *
after_alter_member(const Event *event, const char *text)
{
	const char *p = event->payload + event->head_bytes;

	if (event->op == OP_ALTER &&
		skip_text(&p, event->payload + event->payload_bytes, text))
		return p;
	return NULL;
}

/* Is it an ALTER whose command did nothing to the table but add columns? */
bool
origin_only_adds_columns(const Event *event)
{
	return after_alter_member(event, ALTER_ONLY_ADDS_COLUMNS) != NULL;
}

/*
 * For an ALTER that renamed or moved its table, the old name in the form that
 * origin_table returns.  NULL for any other event.
 */
const char *
origin_old_table(const Event *event, uint32 *bytes)
{
	const char *start = after_alter_member(event, ALTER_RENAMED_FROM);
	const char *p = start;

	*bytes = 0;
	if (start == NULL || !skip_table(&p, event->payload + event->payload_bytes))
		return NULL;
	*bytes = (uint32) (p - start);
	return start;
}

/*
 * Set op and head_bytes for an event that is known to be capture's, but has
 * travelled as text, perhaps into another encoding.  Returns false, and leaves
 * the event alone, if its payload is not as capture writes one.
 */
bool
origin_read_head(Event *event)
{
	const char *p = event->payload;
	const char *end = p + Min(event->payload_bytes, MAX_HEAD_BYTES);
	EventOp op = OP_INSERT;

	while (op < OP_UNKNOWN && !skip_text(&p, end, ops[op].opening))
		op++;
	if (op == OP_UNKNOWN || !skip_table(&p, end) ||
		(op_is_of_backfill(op) && skip_text(&p, end, HEAD_ADDRESSEE) &&
		 !(skip_text(&p, end, "\"") && skip_rest_of_string(&p, end))) ||
		event->erased != (p == event->payload + event->payload_bytes))
		return false;
	event->op = op;
	event->head_bytes = (uint16) (p - event->payload);
	return true;
}

/* Does a payload begin {"op":"X","schema": with an X other than these two? */
static bool
was_barrier(const char *p, const char *end)
{
	if (!skip_text(&p, end, "{\"op\":\"") || skip_text(&p, end, "INSERT\"") ||
		skip_text(&p, end, "READ\""))
		return false;
	p = memchr(p, '"', end - p);
	return p != NULL && skip_text(&p, end, "\",\"schema\":");
}

/*
 * Releases before 1.2.0 stored no origin, and knew a barrier by its payload.
 * Their events must behave as they did, so for those alone the payload decides.
 * The guess is never stored: a full stream would no longer fit its max_bytes
 * after a dump and a restore.
 */
void
origin_guess_for_old_event(Event *event)
{
	const char *p = event->payload;
	const char *end = p + event->payload_bytes;

	if (event->op != OP_PUBLISHED || !skip_text(&p, end, "{\"op\":\""))
		return;
	if (!origin_read_head(event) && event->key == NULL &&
		was_barrier(event->payload, end))
		event->op = OP_UNKNOWN;
	event->guessed = event->op != OP_PUBLISHED;
}

/* Is it a published event that the guess would take for one of capture's? */
bool
origin_is_lookalike(const Event *event)
{
	Event as_old = *event;

	origin_guess_for_old_event(&as_old);
	return as_old.op != event->op;
}
