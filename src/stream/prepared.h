/*
 * prepared.h
 *	  Telling streams how a prepared transaction has ended.
 */
#ifndef SR_STREAM_PREPARED_H
#define SR_STREAM_PREPARED_H

extern void prepared_request_shmem(void);
extern void prepared_init_shmem(void);
extern void prepared_announce(void);

/* For this folder alone. */
extern void prepared_enter(Oid relid, int64 last_seq);
extern void prepared_recover(Oid relid);

#endif
