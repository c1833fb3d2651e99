/*
 * feed_key.h
 *	  What names a capture.
 */
#ifndef SR_MIGRATION_FEED_KEY_H
#define SR_MIGRATION_FEED_KEY_H

/* A table and the stream that it feeds. */
typedef struct Feed
{
	Oid stream;
	Oid table;
} Feed;

#endif
