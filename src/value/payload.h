/*
 * payload.h
 *	  Turning SQL values into the bytes of payloads.
 */
#ifndef SR_VALUE_PAYLOAD_H
#define SR_VALUE_PAYLOAD_H

#include "catalog/open.h"
#include "fmgr.h"

/* A value of a type that only the call decides. */
typedef struct Value
{
	Datum datum;
	Oid type; /* never a domain */
	bool isnull;
} Value;

/* The elements of an array. */
typedef struct Values
{
	Datum *datums;
	bool *nulls;
	Oid type;
	int count;
} Values;

#define ValuesAt(values, i) \
	((Value){(values)->datums[i], (values)->type, (values)->nulls[i]})

extern Value payload_argument(FunctionCallInfo fcinfo, int arg);
extern void payload_from_value(const Stream *stream, Value value, Event *event);
extern const char *payload_value_bytes(Value value, uint32 *bytes);
extern const char *payload_json_array(Value value, uint32 *bytes);
extern MemoryContext payload_scratch(void);
extern const char *payload_keep(MemoryContext scratch, const char *data,
								uint32 bytes);
extern void payload_elements(const char *stream, Value array, const char *name,
							 Values *values);
extern int payload_batch(const Stream *stream, Value payloads, Event **events);
extern const char *payload_type_name(Oid type);

#endif
