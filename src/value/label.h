/*
 * label.h
 *	  Turning SQL values into the text of keys and dedupe ids.
 */
#ifndef SR_VALUE_LABEL_H
#define SR_VALUE_LABEL_H

#include "value/payload.h"

typedef struct Label
{
	const char *text; /* not terminated; NULL if there is none */
	uint32 bytes;
} Label;

extern Label label_from_value(const char *stream, Value value,
							  const char *name);
extern List *label_names(const char *stream, Value array, const char *name);
extern int label_batch(const char *stream, Value array, const char *name,
					   Label **labels);
extern const char *label_argument(const char *stream, FunctionCallInfo fcinfo,
								  int arg, const char *name);

#endif
