/*
 * describe.h
 *	  What a client is told when it asks for the types of its parameters.
 */
#ifndef SR_VALUE_DESCRIBE_H
#define SR_VALUE_DESCRIBE_H

extern void describe_install_hook(void);

#endif
