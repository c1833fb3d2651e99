/*
 * tidy.h
 *	  Giving back the disk, and blanking the bytes, that a stream no longer
 *	  uses.
 */
#ifndef SR_RELATION_TIDY_H
#define SR_RELATION_TIDY_H

#include "relation/open.h"

extern void tidy_stream(Stream *stream, bool at_once);

#endif
