/*
 * letter.h
 *	  Dead letters: events that a consumer has given up on.
 */
#ifndef SR_CONSUMER_LETTER_H
#define SR_CONSUMER_LETTER_H

#include "consumer/consumer.h"
#include "format/erasure.h"
#include "read/filter.h"

extern bool letter_suits(Oid source, const Stream *target);
extern bool letter_may_fit(const Consumer *consumer, int64 bytes);
extern int64 letter_bytes(const Consumer *consumer, const StoredEvent *stored,
						  int attempts, const char *error);
extern void letter_send(Consumer *consumer, const StoredEvent *stored,
						int attempts, const char *error);
extern bool letter_read(const Consumer *consumer, const Event *letter,
						StoredEvent *stored);
extern bool letter_trace(const Stream *source, const Event *letter,
						 StoredEvent *stored);
extern LetterRow *letter_find_record(Consumer *consumer,
									 const StoredEvent *letter, int64 seq,
									 bool is_ahead);
extern void letter_use_record(Consumer *consumer, LetterRow *record,
							  const StoredEvent *letter, int64 seq,
							  bool is_ahead);
extern void letter_erase_records(Consumer *consumer, const Filter *keys,
								 const Erasure *events,
								 const Erasure *more_events);

#endif
