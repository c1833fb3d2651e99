/*
 * programs.h
 *	  The two things done by other programs: pgbench's workload, and a restart.
 */
#ifndef BENCH_PROGRAMS_H
#define BENCH_PROGRAMS_H

#include "load.h"

extern void pgbench_initialize(const Server *server, const Shape *shape);
extern Tally pgbench_run(const Server *server, const Shape *shape,
						 double seconds);
extern void restart_postgres(void);

#endif /* BENCH_PROGRAMS_H */
