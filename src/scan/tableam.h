/*
 * tableam.h
 *	  The table access method of streams.
 */
#ifndef SR_SCAN_TABLEAM_H
#define SR_SCAN_TABLEAM_H

#define CHANGE_HINT \
	"Events never change. They leave by the stream's bounds, or by stream_ring.trim_stream."
#define INDEX_HINT "A condition on seq or published_at seeks without one."
#define LOCK_HINT "Share work with stream_ring.consume or stream_ring.claim."
#define REPLICATION_HINT \
	"Use physical replication, or a consumer. List a publication's tables by name."

extern void tableam_init(void);
extern void tableam_refuse(const char *stream, const char *what,
						   const char *hint);

#endif
