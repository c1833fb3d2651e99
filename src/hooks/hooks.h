/*
 * hooks.h
 *	  Where the server calls the extension.
 *
 * Each file of this folder installs one kind of hook, once.  So the order in
 * which they are installed does not matter, and the order in which things
 * happen is the order of the calls in that file.
 */
#ifndef SR_HOOKS_HOOKS_H
#define SR_HOOKS_HOOKS_H

extern void executor_install_hooks(void);
extern void object_access_install_hook(void);
extern void paths_install_hook(void);
extern void protocol_install_hook(void);
extern void shared_memory_install_hooks(void);
extern void transaction_install_hooks(void);
extern void utility_install_hook(void);

#endif
