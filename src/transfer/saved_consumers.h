/*
 * saved_consumers.h
 *	  Saving and restoring consumers.
 */
#ifndef SR_TRANSFER_SAVED_CONSUMERS_H
#define SR_TRANSFER_SAVED_CONSUMERS_H

/* A definition as a dump has it.  The last three may be NULL. */
typedef struct SavedDefinition
{
	const char *name;
	const char *settings;
	const char *owner;
	const char *dead_letter; /* as a regclass */
	const char *handler;	 /* as a regprocedure */
} SavedDefinition;

extern void consumers_restore_definition(const char *name,
										 const SavedDefinition *saved);

#endif
