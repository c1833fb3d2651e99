/*
 * launcher.h
 *	  The background processes.
 */
#ifndef SR_WORKER_LAUNCHER_H
#define SR_WORKER_LAUNCHER_H

extern int worker_sample_seconds;

extern void launcher_request_shmem(void);
extern void launcher_init_shmem(void);
extern void worker_register(void);
extern PGDLLEXPORT void sr_launcher_main(Datum arg);
extern PGDLLEXPORT void sr_sampler_main(Datum arg);

#endif
