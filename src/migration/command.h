/*
 * command.h
 *	  What a utility command has touched that capture may care about.
 */
#ifndef SR_MIGRATION_COMMAND_H
#define SR_MIGRATION_COMMAND_H

extern void command_run(void (*work)(void *), void *arg);
extern void command_install_hooks(void);

#endif
