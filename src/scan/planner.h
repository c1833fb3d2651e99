/*
 * planner.h
 *	  Planning and running queries on a stream's relation.
 */
#ifndef SR_SCAN_PLANNER_H
#define SR_SCAN_PLANNER_H

extern void plan_install_hooks(void);

#endif
