/*
 * shrink.h
 *	  Giving the disk back after a stream's max_bytes was lowered.
 */
#ifndef SR_RELATION_SHRINK_H
#define SR_RELATION_SHRINK_H

#include "relation/open.h"

extern void shrink_file(Stream *stream);

#endif
