/*
 * object_access.c
 *	  What happens when the server reports that it has reached an object.
 *
 * It reports every object, also those that a command reaches by recursion or by
 * CASCADE, and also in a command that began before the library was loaded.
 */
#include "postgres.h"

#include "capture/capture.h"
#include "capture/restore_order.h"
#include "catalog/dependency.h"
#include "catalog/lifecycle.h"
#include "catalog/pg_database.h"
#include "catalog/pg_trigger.h"
#include "ddl/unloaded.h"
#include "hooks/hooks.h"
#include "hooks/utility.h"
#include "migration/command.h"
#include "migration/coverage.h"
#include "migration/mend_trigger.h"
#include "transfer/upgrade.h"

static object_access_hook_type next_object_access;

/* What capture cannot leave until the command is over. */
static void
keep_capture_right(const ObjectEvent *event)
{
	if (event->class == TriggerRelationId && event->access == OAT_POST_CREATE)
	{
		capture_trigger_created(event->object);
		coverage_admit_trigger(event->object);
	}
	else if (event->class == RelationRelationId && event->column > 0 &&
			 event->access != OAT_POST_CREATE)
		mend_trigger_column(event->object, event->column,
							event->access == OAT_DROP);
}

static void
object_changed(const ObjectEvent *event)
{
	CommandNotes none = {0};
	CommandNotes *notes = utility_notes ? utility_notes : &none;

	guard_object(&notes->streams, event);
	if (!registry_available())
		unloaded_object(event);
	consumer_ddl_object(&notes->consumers, event);
	keep_capture_right(event);
	command_object(event);
	if (event->class == TriggerRelationId && event->access == OAT_DROP)
		restore_order_trigger_dropped(event->object);
	if (event->class == DatabaseRelationId && event->access == OAT_DROP)
		lifecycle_database_dropped(event->object);
}

static void
object_access(ObjectAccessType access, Oid class, Oid object, int column,
			  void *arg)
{
	ObjectEvent event = {access, class, object, column};

	if (next_object_access)
		next_object_access(access, class, object, column, arg);
	if (access == OAT_FUNCTION_EXECUTE)
		upgrade_check_function(object);
	else if (access == OAT_DROP)
		event.is_internal_drop = (((ObjectAccessDrop *) arg)->dropflags &
								  PERFORM_DELETION_INTERNAL) != 0;
	else if (access == OAT_POST_ALTER)
		event.parent = ((ObjectAccessPostAlter *) arg)->auxiliary_id;
	if (access == OAT_POST_CREATE || access == OAT_POST_ALTER ||
		access == OAT_DROP)
		object_changed(&event);
}

void
object_access_install_hook(void)
{
	next_object_access = object_access_hook;
	object_access_hook = object_access;
}
