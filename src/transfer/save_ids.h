/*
 * save_ids.h
 *	  A stream's dedupe ids, as a dump's snapshot sees them.
 */
#ifndef SR_TRANSFER_SAVE_IDS_H
#define SR_TRANSFER_SAVE_IDS_H

#define IDS_PER_ROW 1024

extern void save_ids_early(Oid relid);

#endif
