/*
 * settings.h
 *	  A stream's bounds and policy, as kept in pg_class.reloptions.
 */
#ifndef SR_STREAM_SETTINGS_H
#define SR_STREAM_SETTINGS_H

#include "access/htup.h"
#include "catalog/pg_type_d.h"
#include "format/layout.h"
#include "nodes/pg_list.h"
#include "utils/relcache.h"

#define STREAM_SCHEMA "streams"
#define STREAM_ACCESS_METHOD "stream_ring"

#define MIN_STREAM_BYTES ((int64) 64 * 1024)
#define MAX_STREAM_BYTES ((int64) 1 << 40)
#define MAX_SECONDS 3155760000.0 /* interval '100 years' */

/* The option through which trim_stream takes effect with its transaction. */
#define OPTION_TRIMMED_THROUGH "trimmed_through"

/* Likewise for reset_stream, after which position 0 stands for this one. */
#define OPTION_RESET_THROUGH "reset_through"

/* Attribute numbers of a stream's relation. */
enum
{
	Anum_stream_seq = 1,
	Anum_stream_published_at,
	Anum_stream_key,
	Anum_stream_payload,
	Anum_stream_headers,
	Anum_stream_txn,
	Anum_stream_last_in_txn,
	Natts_stream = Anum_stream_last_in_txn
};

typedef enum FullPolicy
{
	ON_FULL_DROP_OLDEST,
	ON_FULL_DROP_NEWEST,
	ON_FULL_REJECT
} FullPolicy;

typedef struct StreamSettings
{
	double retention_seconds;
	int64 max_bytes;
	int64 max_events; /* 0: no count bound */
	FullPolicy on_full;
	Oid payload_type; /* JSONOID, TEXTOID or BYTEAOID */
	bool durable;
	double max_delivery_seconds; /* 0: none */
	int64 dedupe_ids;
	Codec compression;
	int64 max_scheduled_bytes;
	bool two_phase; /* transactions that publish to it may be prepared */
	int64 trimmed_through;
	int64 reset_through;
	bool was_compressed; /* it may hold batches that a dump's restore must
							compress */
	bool following;		 /* it takes only the events of a stream elsewhere */
	bool moved;			 /* a stream elsewhere has taken over from it */
} StreamSettings;

extern const char *const full_policy_names[];

extern List *settings_fetch_options(Oid relid);
extern List *settings_parse(List *options, const char *stream,
							StreamSettings *settings);
extern HeapTuple settings_lock_row(Oid relid);
extern void settings_store_options(Oid relid, List *options);
extern StreamSettings settings_of_relation(Relation rel);

#endif
