/*
 * gate.h
 *	  Keeping a backfill's rows ahead of newer changes to them.
 */
#ifndef SR_CAPTURE_GATE_H
#define SR_CAPTURE_GATE_H

#include "nodes/pg_list.h"

extern void gate_request_shmem(void);
extern void gate_init_shmem(void);

extern void gate_pass(Oid stream, bool preparing);

extern void gate_close(Oid stream);
extern void gate_open(void);
extern List *gate_list_passed(Oid stream);
extern void gate_end_transaction(void);

#endif
