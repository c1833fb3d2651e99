/*
 * letter.c
 *	  Dead letters: events that a consumer has given up on.
 *
 * A letter has its event's key and headers, and a JSON object as its payload.
 * It is sent only where it pushes out no letter that is still unread; otherwise
 * its event stays parked with the consumer.
 *
 * Whoever may publish to a dead-letter stream can write a letter, or repeat
 * one.  So the consumer keeps a digest of each letter that it sends, which
 * redrive needs and uses up.  A digest is the same after a dump and a restore.
 */
#include "postgres.h"

#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "common/cryptohash.h"
#include "common/sha2.h"
#include "consumer/letter.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "publish/pending.h"
#include "storage/lmgr.h"
#include "storage/origin_mark.h"
#include "stream/store.h"
#include "util/compat.h"
#include "util/json_check.h"
#include "util/json_members.h"
#include "util/json_string.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/*
 * A consumer keeps a row for each event that its dead-letter stream has, and
 * this many more for the letters in any that it named before.
 */
#define SPARE_ROWS 100000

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
			   !target.settings.moved && !target.settings.following &&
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

/*
 * Write a letter up to its event's payload.  Returns the type to write that as.
 */
static Oid
begin_letter(StringInfo json, const Consumer *consumer,
			 const StoredEvent *stored, int attempts, const char *error)
{
	const Event *event = &stored->event;
	Oid type = consumer->stream->settings.payload_type;
	const char *mark = origin_mark(event);

	appendStringInfo(json, "{\"seq\": %lld, \"attempts\": %d",
					 (long long) stored->seq, attempts);
	append_member(json, "stream", consumer->stream->name);
	append_member(json, "consumer", consumer->def.name);
	append_member(json, "key",
				  event->key ? pnstrdup(event->key, event->key_bytes) : NULL);
	append_member(json, "error", error);
	if (mark != NULL)
		append_member(json, "origin", mark);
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

/* Raise an error if a step of hashing has failed. */
static void
check_hash(pg_cryptohash_ctx *context, int result)
{
	if (result < 0)
		elog(ERROR, "could not hash a dead letter: %s",
			 pg_cryptohash_error(context));
}

/*
 * Hash a text and a zero byte.  A restore may change the encoding, so the text
 * counts in UTF-8 as far as it has such a form.
 */
static void
hash_text(pg_cryptohash_ctx *context, const char *text, int bytes)
{
	int encoding = GetDatabaseEncoding();
	Oid conversion =
		FindDefaultConversion(PG_CATALOG_NAMESPACE, encoding, PG_UTF8);
	unsigned char utf8[BLCKSZ];
	int taken;

	while (OidIsValid(conversion) && bytes > 0 &&
		   (taken = pg_do_encoding_conversion_buf(
				conversion, encoding, PG_UTF8,
				(unsigned char *) unconstify(char *, text), bytes, utf8,
				sizeof(utf8), true)) > 0)
	{
		check_hash(context,
				   pg_cryptohash_update(context, utf8, strlen((char *) utf8)));
		text += taken;
		bytes -= taken;
	}
	check_hash(context,
			   pg_cryptohash_update(context, (const uint8 *) text, bytes));
	check_hash(context, pg_cryptohash_update(context, (const uint8 *) "", 1));
}

/*
 * The digest of an event whose payload is text.  As text, the numbers in its
 * headers can take 100 MB.
 */
static bytea *
digest_of(const Event *event)
{
	pg_cryptohash_ctx *context = pg_cryptohash_create(PG_SHA256);
	bytea *digest = palloc(VARHDRSZ + PG_SHA256_DIGEST_LENGTH);
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring digest", ALLOCSET_SMALL_SIZES);
	MemoryContext old = MemoryContextSwitchTo(scratch);
	StringInfoData space = {0};
	const char *headers = "";

	if (event->headers != NULL)
		headers = JsonbToCString(
			NULL,
			&json_align(&space, event->headers, event->headers_bytes)->root, 0);
	check_hash(context, pg_cryptohash_init(context));
	if (event->key != NULL)
		hash_text(context, event->key, (int) event->key_bytes);
	hash_text(context, headers, (int) strlen(headers));
	hash_text(context, event->payload, (int) event->payload_bytes);
	check_hash(context, pg_cryptohash_final(context, (uint8 *) VARDATA(digest),
											PG_SHA256_DIGEST_LENGTH));
	MemoryContextSwitchTo(old);
	MemoryContextDelete(scratch);
	pg_cryptohash_free(context);
	SET_VARSIZE(digest, VARHDRSZ + PG_SHA256_DIGEST_LENGTH);
	return digest;
}

/* The hash of a key, which may be NULL. */
static int64
hash_of_key(const char *key, uint32 bytes)
{
	uint64 hash;

	memcpy(&hash, VARDATA(digest_of(&(Event){key, bytes, ""})), sizeof(hash));
	return (int64) pg_ntoh64(hash);
}

/* Delete the rows whose letters must be gone, unless a redrive is at work. */
static void
forget_oldest(Consumer *consumer, Stream *target, int64 last_number)
{
	LetterRow row = {rows_head(consumer)};
	RowQuery query = {&letter_table, "_letter_by_number", &row, 2};
	StreamState state;
	RowScan scan;
	int64 through;

	store_copy_state(target, &state);
	through = last_number - SPARE_ROWS -
			  state_stored(&state, &state.hot.tail, &state.hot.head);
	if (through <= 0 ||
		!definition_lock(&consumer->def, LOCK_REPAIR, ExclusiveLock, false))
		return;
	row_scan_begin(&scan, &consumer->tables, query);
	while (row_scan_next(&scan, &row) && row.number <= through)
		row_delete(&consumer->tables, &letter_table, &row.head.tid);
	row_scan_end(&scan);
}

/* Record the letter of event seq, which this transaction sends to target. */
static void
record_letter(Consumer *consumer, Stream *target, const Event *letter,
			  int64 seq)
{
	LetterRow row = {rows_head(consumer),
					 1,
					 seq,
					 GetCurrentTimestamp(),
					 hash_of_key(letter->key, letter->key_bytes),
					 PointerGetDatum(digest_of(letter))};
	const LetterRow *last = row_first(
		&consumer->tables,
		(RowQuery){&letter_table, "_letter_by_number", &row, 2, true});

	if (last != NULL)
		row.number = last->number + 1;

	/* The target has yet to count the letters of this transaction. */
	if (last != NULL && !last->head.mine)
		forget_oldest(consumer, target, last->number);
	row_write(&consumer->tables, &letter_table, &row);
}

/* The most that an event's letter takes of a stream. */
int64
letter_bytes(const Consumer *consumer, const StoredEvent *stored, int attempts,
			 const char *error)
{
	const Event *event = &stored->event;
	StringInfoData json;
	Oid type;

	initStringInfo(&json);
	type = begin_letter(&json, consumer, stored, attempts, error);
	pfree(json.data);
	return json.len + json_bytes(type, event) + 1 + event->key_bytes +
		   event->headers_bytes + MAX_EVENT_PREFIX_BYTES;
}

/* Publish an event's letter in this transaction, once letter_may_fit has
 * agreed. */
void
letter_send(Consumer *consumer, const StoredEvent *stored, int attempts,
			const char *error)
{
	const Event *event = &stored->event;
	Event letter = {.key = event->key,
					.key_bytes = event->key_bytes,
					.headers = event->headers,
					.headers_bytes = event->headers_bytes};
	StringInfoData json;
	Stream target;
	Oid type;

	Assert(may_send(consumer));
	rows_keep_copies(&consumer->def);
	initStringInfo(&json);
	type = begin_letter(&json, consumer, stored, attempts, error);
	deliver_payload_as_json(&json, type, event);
	appendStringInfoChar(&json, '}');
	letter.payload = json.data;
	letter.payload_bytes = json.len;
	stream_keep_lock(consumer->def.dead_letter, RowExclusiveLock);
	stream_open_locked(&target, consumer->def.dead_letter);
	pending_publish_undroppable(&target, &letter);
	record_letter(consumer, &target, &letter, stored->seq);
	stream_close(&target);
	pfree(json.data);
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

/* A letter's payload as a JSON text, or NULL if it cannot be one. */
static text *
letter_json(const char *payload, uint32 bytes)
{
	const char *word = "\"consumer\"";

	if (memmem(payload, bytes, word, strlen(word)) == NULL ||
		!json_accepts(payload, bytes, 0))
		return NULL;
	return cstring_to_text_with_len(payload, (int) bytes);
}

/*
 * The event that a letter's json has of that stream.  False if it is malformed.
 * It counts as published now, or the age bound would soon take it again.
 */
static bool
read_event(const Stream *stream, const Event *letter, text *json,
		   StoredEvent *stored)
{
	text *seq;
	text *mark;
	bool erased;
	struct varlena *payload;

	seq = member(json, "seq", true);
	mark = member(json, "origin", true);
	erased = member_is(json, "erased", "true");
	payload = erased ? cstring_to_text("")
					 : original_payload(json, stream->settings.payload_type);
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
	return stored->seq > 0 && stored->seq < MAX_SEQ &&
		   origin_from_mark(&stored->event,
							mark ? text_to_cstring(mark) : NULL);
}

/*
 * The event of a letter, if it names this consumer.  Whoever may publish
 * to the dead-letter stream may have put anything there.
 */
bool
letter_read(const Consumer *consumer, const Event *letter, StoredEvent *stored)
{
	text *json = letter_json(letter->payload, letter->payload_bytes);

	return json != NULL && member_is(json, "consumer", consumer->def.name) &&
		   member_is(json, "stream", consumer->stream->name) &&
		   read_event(consumer->stream, letter, json, stored);
}

/*
 * The event of the source that a letter has, whichever consumer sent it.  That
 * may be within the letter of a letter.  If the event is malformed, it has only
 * the letter's key and headers.
 */
bool
letter_trace(const Stream *source, const Event *letter, StoredEvent *stored)
{
	text *json = letter_json(letter->payload, letter->payload_bytes);

	while (json != NULL && !member_is(json, "stream", source->name))
	{
		text *inner = member(json, "payload", true);

		json = inner ? letter_json(VARDATA_ANY(inner), VARSIZE_ANY_EXHDR(inner))
					 : NULL;
	}
	if (json != NULL && !read_event(source, letter, json, stored))
		*stored = (StoredEvent){*letter};
	return json != NULL;
}

/*
 * The row that vouches for a letter which claims to be of event seq, or NULL.
 * An event can have several equal letters, of which the earlier ones are given
 * back first.  is_ahead is as for letter_use_record.
 */
LetterRow *
letter_find_record(Consumer *consumer, const StoredEvent *letter, int64 seq,
				   bool is_ahead)
{
	Datum digest = PointerGetDatum(digest_of(&letter->event));
	LetterRow row = {rows_head(consumer), .seq = seq};
	LetterRow *found = NULL;
	RowScan scan;

	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&letter_table, NULL, &row, 3});
	while (row_scan_next(&scan, &row))
		if (DatumGetBool(DirectFunctionCall2(byteaeq, row.digest, digest)) &&
			(found == NULL ||
			 (row.returned != is_ahead && found->returned == is_ahead)))
			found = row_copy(&letter_table, &row);
	row_scan_end(&scan);
	if (found != NULL)
		return found;

	row = (LetterRow){rows_head(consumer)};
	found =
		row_first(&consumer->tables, (RowQuery){&letter_table, NULL, &row, 3});
	return found != NULL && letter->published_at <= found->sent_at ? found
																   : NULL;
}

/*
 * A letter has been given back, so its row vouches for it no longer.  If the
 * next redrive is still to come by, the row stays to tell it so.
 */
void
letter_use_record(Consumer *consumer, LetterRow *record,
				  const StoredEvent *letter, int64 seq, bool is_ahead)
{
	if (!is_ahead && record->seq != 0)
		row_delete(&consumer->tables, &letter_table, &record->head.tid);
	if (!is_ahead)
		return;
	if (record->seq == 0)
		*record =
			(LetterRow){rows_head(consumer),
						0,
						seq,
						record->sent_at,
						hash_of_key(letter->event.key, letter->event.key_bytes),
						PointerGetDatum(digest_of(&letter->event))};
	record->returned = true;
	row_write(&consumer->tables, &letter_table, record);
}

/*
 * A digest would confirm a guess at an erased payload, so it goes too.  Delete
 * those of a filter's keys, if one is given, and of the events in either list.
 */
void
letter_erase_records(Consumer *consumer, const Filter *keys,
					 const Erasure *events, const Erasure *more_events)
{
	int count = keys ? keys->key_count : 0;
	int64 *hashes = palloc(count * sizeof(int64));
	LetterRow row = {rows_head(consumer)};
	RowScan scan;

	for (int i = 0; i < count; i++)
		hashes[i] = hash_of_key(keys->keys[i].text, keys->keys[i].bytes);
	qsort(hashes, count, sizeof(int64), erase_compare);
	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&letter_table, NULL, &row, 2});
	while (row_scan_next(&scan, &row))
		if (erase_names(events, row.seq) || erase_names(more_events, row.seq) ||
			bsearch(&row.key_hash, hashes, count, sizeof(int64), erase_compare))
			row_delete(&consumer->tables, &letter_table, &row.head.tid);
	row_scan_end(&scan);
	pfree(hashes);
}
