/*
 * consumer_ddl.h
 *	  What the server's own commands do to consumers.
 */
#ifndef SR_DDL_CONSUMER_DDL_H
#define SR_DDL_CONSUMER_DDL_H

extern void consumer_ddl_install_hooks(void);

#endif
