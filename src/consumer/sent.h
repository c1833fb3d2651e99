/*
 * sent.h
 *	  The record of the dead letters that a consumer has sent.
 */
#ifndef SR_CONSUMER_SENT_H
#define SR_CONSUMER_SENT_H

#include "consumer/consumer.h"

extern void sent_add(Consumer *consumer, Stream *target, const Event *letter,
					 int64 seq);
extern LetterRow *sent_find(Consumer *consumer, const StoredEvent *letter,
							int64 seq);
extern void sent_erase_key(Consumer *consumer, const char *key, int bytes);

#endif
