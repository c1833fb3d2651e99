/*
 * letter.c
 *	  Dead letters: events that a consumer has given up on.
 *
 * A letter has its event's key and headers, and a JSON object as its payload.
 * It is sent only where it pushes out no letter that is still unread; otherwise
 * its event stays parked with the consumer.
 */
#include "postgres.h"

#include "consumer/letter.h"
#include "consumer/sent.h"
#include "miscadmin.h"
#include "publish/pending.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/timestamp.h"

#include "util/compat.h"
#include "util/json_check.h"
#include "util/json_string.h"

/* The target's owner could read the letters, so must be fit to read these. */
bool
letter_suits(Oid source, const Stream *target)
{
	return target->relid != source &&
		   target->settings.payload_type != BYTEAOID &&
		   stream_permits(source, STREAM_READ, target->rel->rd_rel->relowner);
}

/* May the current user, working for this consumer, publish its letters? */
static bool
may_send(const Consumer *consumer)
{
	Oid target = consumer->def.dead_letter;

	return OidIsValid(target) && !consumer->stream->standby &&
		   (stream_permits(target, STREAM_PUBLISH, GetUserId()) ||
			(consumer->def.bury_as_owner &&
			 stream_permits(target, STREAM_PUBLISH,
							consumer->stream->rel->rd_rel->relowner)));
}

/*
 * Would a letter of that size be sent now?  A dead-letter stream that someone
 * has locked takes none, rather than keep the consumer waiting.
 */
bool
letter_may_fit(const Consumer *consumer, int64 bytes)
{
	Oid relid = consumer->def.dead_letter;
	bool fits = false;
	Stream target;

	if (bytes > MAX_PAYLOAD_BYTES || !may_send(consumer) ||
		!ConditionalLockRelationOid(relid, RowExclusiveLock))
		return false;
	if (relid_is_stream(relid))
	{
		stream_open_locked(&target, relid);
		fits = letter_suits(consumer->def.stream, &target) &&
			   pending_has_room_for(&target,
									&(Event){.payload_bytes = (uint32) bytes});
		stream_close(&target);
	}
	UnlockRelationOid(relid, RowExclusiveLock);
	return fits;
}

/* Append a member that is a string or null. */
static void
append_member(StringInfo json, const char *name, const char *value)
{
	appendStringInfo(json, ", \"%s\": ", name);
	if (value != NULL)
		escape_json(json, value);
	else
		appendStringInfoString(json, "null");
}

/* Write a letter up to its event's payload.  Returns the type to write that as.
 */
static Oid
begin_letter(StringInfo json, const Consumer *consumer,
			 const StoredEvent *stored, const Retry *retry)
{
	const Event *event = &stored->event;
	Oid type = consumer->stream->settings.payload_type;

	appendStringInfo(json, "{\"seq\": %lld, \"attempts\": %d",
					 (long long) stored->seq, retry->attempts);
	append_member(json, "stream", consumer->stream->name);
	append_member(json, "consumer", consumer->def.name);
	append_member(json, "key",
				  event->key ? pnstrdup(event->key, event->key_bytes) : NULL);
	append_member(json, "error", retry->error);
	if (event->erased)
		appendStringInfoString(json, ", \"erased\": true");

	/* The letter is one level deeper, and a restore checks it. */
	if (type == JSONOID && !event->erased &&
		!json_accepts(event->payload, event->payload_bytes, 1))
	{
		appendStringInfoString(json, ", \"payload_stringified\": true");
		type = TEXTOID;
	}
	appendStringInfoString(json, ", \"payload\": ");
	return type;
}

/* The most that a payload takes as JSON.  It may be more than a value can. */
static int64
json_bytes(Oid type, const Event *event)
{
	const char *end = event->payload + event->payload_bytes;
	int64 bytes = event->payload_bytes;

	if (event->erased)
		return (int64) strlen("null");
	if (type == JSONOID)
		return bytes;
	if (type == BYTEAOID)
		return 2 * bytes + (int64) strlen("\"\\\\x\"");
	for (const char *p = json_skip_plain(event->payload, end); p < end;
		 p = json_skip_plain(p + 1, end))
		bytes += strchr("\"\\\b\f\n\r\t", *p) ? 1 : (int64) strlen("u0000");
	return bytes + 2;
}

/*
 * Publish an event's letter, in this transaction.  If it does not fit, return
 * false and set its size in retry, so that letter_may_fit says the same.
 */
bool
letter_send(Consumer *consumer, const StoredEvent *stored, Retry *retry)
{
	Event letter = stored->event;
	StringInfoData json;
	Stream target;
	Oid type;

	if (!may_send(consumer))
		return false;
	initStringInfo(&json);
	type = begin_letter(&json, consumer, stored, retry);
	retry->letter_bytes = json.len + json_bytes(type, &letter) + 1 +
						  letter.key_bytes + letter.headers_bytes +
						  MAX_EVENT_PREFIX_BYTES;
	if (!letter_may_fit(consumer, retry->letter_bytes))
		return false;

	deliver_payload_as_json(&json, type, &letter);
	appendStringInfoChar(&json, '}');
	letter.erased = false;
	letter.payload = json.data;
	letter.payload_bytes = json.len;
	stream_keep_lock(consumer->def.dead_letter, RowExclusiveLock);
	stream_open_locked(&target, consumer->def.dead_letter);
	pending_publish_undroppable(&target, &letter);
	sent_add(consumer, &target, &letter, stored->seq);
	stream_close(&target);
	pfree(json.data);
	return true;
}

/* A member of a letter as text, unescaped or as it is written; or NULL. */
static text *
member(text *json, const char *name, bool unescaped)
{
	LOCAL_FCINFO(fcinfo, 2);
	Datum value;

	InitFunctionCallInfoData(*fcinfo, NULL, 2, InvalidOid, NULL, NULL);
	fcinfo->args[0] = (NullableDatum){PointerGetDatum(json), false};
	fcinfo->args[1] = (NullableDatum){CStringGetTextDatum(name), false};
	value = (unescaped ? json_object_field_text : json_object_field)(fcinfo);
	return fcinfo->isnull ? NULL : DatumGetTextPP(value);
}

/* Does the member have that value? */
static bool
member_is(text *json, const char *name, const char *expected)
{
	text *value = member(json, name, true);

	return value != NULL && strcmp(text_to_cstring(value), expected) == 0;
}

/* The payload of a letter's event, or NULL if the stream could not have it. */
static struct varlena *
original_payload(text *json, Oid type)
{
	text *payload = member(json, "payload",
						   type != JSONOID ||
							   member_is(json, "payload_stringified", "true"));
	char *hex;

	if (payload == NULL || type == TEXTOID)
		return payload;
	if (type == JSONOID)
		return json_accepts(VARDATA_ANY(payload), VARSIZE_ANY_EXHDR(payload), 0)
				   ? payload
				   : NULL;
	hex = text_to_cstring(payload);
	if (strncmp(hex, "\\x", 2) != 0 || strlen(hex) % 2 != 0 ||
		hex[2 + strspn(hex + 2, "0123456789abcdef")] != '\0')
		return NULL;
	return DatumGetByteaPP(DirectFunctionCall1(byteain, CStringGetDatum(hex)));
}

/*
 * The event of a letter, if it names this consumer.  Whoever may publish
 * to the dead-letter stream may have put anything there.  The event counts as
 * published now, or the age bound would soon take it again.
 */
bool
letter_read(const Consumer *consumer, const Event *letter, StoredEvent *stored)
{
	text *json;
	text *seq;
	bool erased;
	struct varlena *payload;

	if (!json_accepts(letter->payload, letter->payload_bytes, 0))
		return false;
	json =
		cstring_to_text_with_len(letter->payload, (int) letter->payload_bytes);
	if (!member_is(json, "consumer", consumer->def.name) ||
		!member_is(json, "stream", consumer->stream->name))
		return false;
	seq = member(json, "seq", true);
	erased = member_is(json, "erased", "true");
	payload =
		erased
			? cstring_to_text("")
			: original_payload(json, consumer->stream->settings.payload_type);
	if (seq == NULL || payload == NULL)
		return false;

	*stored = (StoredEvent){.event = *letter,
							.seq = strtoi64(text_to_cstring(seq), NULL, 10),
							.published_at = GetCurrentTimestamp(),
							.last_in_txn = true};
	stored->txn = stored->seq;
	stored->event.erased = erased;
	stored->event.payload = VARDATA_ANY(payload);
	stored->event.payload_bytes = VARSIZE_ANY_EXHDR(payload);
	return stored->seq > 0 && stored->seq < MAX_SEQ;
}
