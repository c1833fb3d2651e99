/*
 * origin_mark.c
 *	  Keeping an event's origin while the event is outside its stream's pages.
 *
 * In a dump, a move, the hold or a dead letter, an event is SQL values.  There
 * its origin is a text, which we call its mark:
 *
 *		capture		capture made it, so its payload has a head
 *		a head		capture made it, and it is erased, so its payload is null
 *		publish		capture did not make it, although it looks so
 *
 * Releases before 1.2.0 wrote no marks, so an event without one is judged as
 * they judged it.  Their events, and most published ones, therefore need none.
 *
 * A row has no column for the mark, so its headers become the array [headers,
 * mark].  Publishers can give only an object.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "storage/origin_mark.h"
#include "util/compat.h"
#include "util/json_members.h"
#include "utils/fmgrprotos.h"

#define MARK_CAPTURE "capture"
#define MARK_PUBLISH "publish"

/* The event's mark, or NULL if it needs none. */
const char *
origin_mark(const Event *event)
{
	if (event_origin(event) == 0)
		return origin_is_lookalike(event) ? MARK_PUBLISH : NULL;
	return event->erased ? pnstrdup(event->payload, event->head_bytes)
						 : MARK_CAPTURE;
}

/*
 * Give an event the origin that its mark says; the mark may be NULL.  Returns
 * false if they do not go together.  An erased event may point into the mark.
 */
bool
origin_from_mark(Event *event, const char *mark)
{
	event->op = OP_PUBLISHED;
	event->head_bytes = 0;
	event->guessed = false;
	if (mark == NULL)
	{
		origin_guess_for_old_event(event);
		return true;
	}
	if (event->erased)
	{
		event->payload = mark;
		event->payload_bytes = strlen(mark);
	}
	else if (strcmp(mark, MARK_CAPTURE) != 0)
		return strcmp(mark, MARK_PUBLISH) == 0;

	/* A payload may be bytea, and its head becomes a text if it is erased. */
	return origin_read_head(event) &&
		   pg_verifymbstr(event->payload, event->head_bytes, true);
}

/*
 * Give an erased event the headers that readers see, and that are never stored:
 * op, schema and table, if capture made it.
 */
void
origin_show(Event *event)
{
	Jsonb *head;

	if (!event->erased || event_origin(event) == 0)
		return;
	head = DatumGetJsonbP(DirectFunctionCall1(
		jsonb_in,
		CStringGetDatum(psprintf("%.*s}", event->head_bytes, event->payload))));
	event->headers = VARDATA(head);
	event->headers_bytes = VARSIZE(head) - VARHDRSZ;
}

/* Put the event's mark, if it needs one, into its headers. */
void
origin_pack(Event *event)
{
	const char *mark = origin_mark(event);
	JsonbValue pair[2] = {{.type = jbvObject}, {.type = jbvString}};
	CompatJsonbState state = {0};
	StringInfoData space = {0};
	Jsonb *packed;

	if (mark == NULL)
		return;
	if (event->headers != NULL)
		JsonbToJsonbValue(
			json_align(&space, event->headers, event->headers_bytes), &pair[0]);
	pair[1].val.string.val = unconstify(char *, mark);
	pair[1].val.string.len = (int) strlen(mark);
	compat_push_jsonb(&state, WJB_BEGIN_ARRAY, NULL);
	compat_push_jsonb(&state, WJB_ELEM, &pair[0]);
	compat_push_jsonb(&state, WJB_ELEM, &pair[1]);
	packed = JsonbValueToJsonb(compat_push_jsonb(&state, WJB_END_ARRAY, NULL));
	event->headers = VARDATA(packed);
	event->headers_bytes = VARSIZE(packed) - VARHDRSZ;
}

/*
 * The reverse of origin_pack, for an event that has its key and payload.  Its
 * headers must lie in a jsonb value, so that they are aligned.
 */
void
origin_unpack(Event *event)
{
	JsonbContainer *pair = (JsonbContainer *) event->headers;
	const char *mark = NULL;

	if (pair != NULL && JsonContainerIsArray(pair) &&
		JsonContainerSize(pair) == 2)
	{
		JsonbValue *first = getIthJsonbValueFromContainer(pair, 0);
		JsonbValue *second = getIthJsonbValueFromContainer(pair, 1);

		if (first->type == jbvBinary && second->type == jbvString)
		{
			bool empty = JsonContainerSize(first->val.binary.data) == 0;

			event->headers = empty ? NULL : (char *) first->val.binary.data;
			event->headers_bytes = empty ? 0 : first->val.binary.len;
			mark = pnstrdup(second->val.string.val, second->val.string.len);
		}
	}
	if (!origin_from_mark(event, mark))
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED),
				 errmsg("saved origin of an event does not match its payload"),
				 errhint("Restore a dump as pg_dump wrote it.")));
}
