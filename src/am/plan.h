/*
 * plan.h
 *	  Planning and running queries on a stream's relation.
 */
#ifndef SR_AM_PLAN_H
#define SR_AM_PLAN_H

extern void plan_install_hooks(void);

#endif
