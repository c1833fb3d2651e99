/*
 * intake.h
 *	  Reading a stream for a board.
 */
#ifndef SR_CONSUMER_INTAKE_H
#define SR_CONSUMER_INTAKE_H

#include "consumer/steps.h"

typedef enum Fetched
{
	FETCH_FOUND, /* it is the reader's current event */
	FETCH_EVICTED,
	FETCH_INVISIBLE, /* to the fetcher's snapshot */
	FETCH_UNWANTED	 /* erasing has taken the headers that the filter wants */
} Fetched;

extern bool intake_read(Work *work);
extern bool intake_load(Work *work, const Runs *known);
extern void intake_skip(Board *board, int64 first, int64 last);
extern Fetched intake_fetch(Work *work, Fetcher *fetcher, int64 seq);
extern void intake_end_fetching(Fetcher *fetcher);

#endif
