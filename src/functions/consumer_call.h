/*
 * consumer_call.h
 *	  The stream and consumer that a function's first two arguments name.
 */
#ifndef SR_FUNCTIONS_CONSUMER_CALL_H
#define SR_FUNCTIONS_CONSUMER_CALL_H

#include "consumer/consumer.h"
#include "value/args.h"

typedef struct Call
{
	Stream stream;
	Consumer consumer;
} Call;

/* Open the stream and the consumer. */
static inline void
begin_call(Call *call, FunctionCallInfo fcinfo, ConsumerUse use)
{
	arg_stream(fcinfo, &call->stream, STREAM_READ);
	consumer_open(&call->consumer, &call->stream,
				  arg_text(fcinfo, 1, "consumer"), use, false);
}

/* Undo begin_call.  Returns what a function that returns void should. */
static inline Datum
end_call(Call *call)
{
	consumer_close(&call->consumer);
	stream_close(&call->stream);
	return (Datum) 0;
}

#endif
