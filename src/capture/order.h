/*
 * order.h
 *	  Publishing changes, and noticing when they are out of order.
 */
#ifndef SR_CAPTURE_ORDER_H
#define SR_CAPTURE_ORDER_H

#include "capture/change.h"
#include "stream/stream.h"

/* What this transaction has captured into one stream. */
typedef struct StreamOrder
{
	Oid relid;
	Moment latest;
	Moment latest_place;
	Moment latest_row;	   /* that is, of any change but a barrier */
	Moment latest_removal; /* of a row from its key */
	List *barriers;
	Moment moving; /* when a row left a partition, until its INSERT is seen */
	Oid last_trigger;
	bool last_was_late; /* it is a statement trigger, or a deferrable one */
	bool any_inserted;
	bool any_deferrable; /* some change had CHANGE_DEFERRABLE */
} StreamOrder;

/* Records that a table needs a backfill.  Set by a layer above this one. */
extern void (*order_report_lapse)(Oid stream, Oid table, const char *cause);

extern StreamOrder *order_of(Oid relid);
extern CommandId order_latest_barrier(const StreamOrder *order, Oid table);
extern void order_publish(Stream *stream, const Event *event,
						  const Change *change, const Trigger *trigger,
						  bool may_pass_key);
extern void order_publish_barrier(Stream *stream, const Event *event, Oid table,
								  Moment moment);
extern void order_pre_commit(bool preparing);
extern void order_roll_back(SubTransactionId id);
extern void order_end_transaction(void);

#endif
