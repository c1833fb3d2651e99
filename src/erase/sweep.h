/*
 * sweep.h
 *	  Finding a subject's events wherever they are, and having them erased.
 */
#ifndef SR_ERASE_SWEEP_H
#define SR_ERASE_SWEEP_H

#include "erase/subject.h"

extern int64 sweep_subject(Subject *subject);

#endif
