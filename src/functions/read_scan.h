/*
 * read_scan.h
 *	  Running read and read_batch without storing their results first.
 */
#ifndef SR_FUNCTIONS_READ_SCAN_H
#define SR_FUNCTIONS_READ_SCAN_H

extern void read_scan_install_hooks(void);

#endif
