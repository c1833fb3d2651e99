/*
 * serve.h
 *	  The life of a worker that runs handlers.
 */
#ifndef SR_HANDLER_SERVE_H
#define SR_HANDLER_SERVE_H

extern PGDLLEXPORT void sr_handler_main(Datum arg);

#endif
