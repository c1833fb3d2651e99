/*
 * barrier.h
 *	  Keeping an event about a whole table in its place among the others.
 */
#ifndef SR_BOARD_BARRIER_H
#define SR_BOARD_BARRIER_H

#include "board/board.h"

extern void barrier_review(Board *board);
extern bool barrier_stops(Board *board, Entry *entry);
extern void barrier_put_off(Board *board, Line *line);

#endif
