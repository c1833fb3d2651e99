/*
 * key_history.h
 *	  The order in which to report one transaction's changes under one key.
 */
#ifndef SR_CAPTURE_KEY_HISTORY_H
#define SR_CAPTURE_KEY_HISTORY_H

#include "capture/change.h"

extern int key_history_order(const Change *changes, int count, int *order);

#endif
