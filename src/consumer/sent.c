/*
 * sent.c
 *	  The record of the dead letters that a consumer has sent.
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
#include "consumer/sent.h"
#include "log/store.h"
#include "mb/pg_wchar.h"
#include "port/pg_bswap.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"

#include "util/compat.h"
#include "util/json_members.h"

/*
 * A consumer keeps a row for each event that its dead-letter stream has, and
 * this many more for the letters in any that it named before.
 */
#define SPARE_ROWS 100000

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

/* The digest of an event whose payload is text. */
static bytea *
digest_of(const Event *event)
{
	pg_cryptohash_ctx *context = pg_cryptohash_create(PG_SHA256);
	bytea *digest = palloc(VARHDRSZ + PG_SHA256_DIGEST_LENGTH);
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
void
sent_add(Consumer *consumer, Stream *target, const Event *letter, int64 seq)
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

/* The row that vouches for a letter which claims to be of event seq, or NULL.
 */
LetterRow *
sent_find(Consumer *consumer, const StoredEvent *letter, int64 seq)
{
	Datum digest = PointerGetDatum(digest_of(&letter->event));
	LetterRow row = {rows_head(consumer), .seq = seq};
	LetterRow *found = NULL;
	RowScan scan;

	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&letter_table, NULL, &row, 3});
	while (found == NULL && row_scan_next(&scan, &row))
		if (DatumGetBool(DirectFunctionCall2(byteaeq, row.digest, digest)))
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

/* A digest would confirm a guess at an erased payload, so it goes too. */
void
sent_erase_key(Consumer *consumer, const char *key, int bytes)
{
	int64 hash = hash_of_key(key, bytes);
	LetterRow row = {rows_head(consumer)};
	RowScan scan;

	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&letter_table, NULL, &row, 2});
	while (row_scan_next(&scan, &row))
		if (row.key_hash == hash)
			row_delete(&consumer->tables, &letter_table, &row.head.tid);
	row_scan_end(&scan);
}
