/*
 * catalog.h
 *	  The table of consumers.
 */
#ifndef SR_CONSUMER_CATALOG_H
#define SR_CONSUMER_CATALOG_H

#include "consumer/row.h"
#include "relation/open.h"
#include "utils/snapshot.h"

#define MAX_CONSUMERS 10000

typedef struct Consumer
{
	uint32 id; /* a hash of the name; never 0 */
	Row head;
	Row gaps; /* its gaps is never NULL */
	Row *parts;
} Consumer;

/* The table, open for one stream. */
typedef struct Catalog
{
	Relation table;
	Relation index; /* opened when needed */
	LOCKMODE lockmode;
	BlockNumber blocks;
	Oid stream;
} Catalog;

extern uint32 catalog_id(const char *name);
extern bool catalog_exists(void);
extern void catalog_open(Catalog *catalog, Oid stream, bool write);
extern void catalog_close(Catalog *catalog);

extern bool catalog_fetch(Catalog *catalog, const char *name, int part,
						  Row *row);
extern bool catalog_load(Catalog *catalog, const char *name,
						 Consumer *consumer);
extern void catalog_load_rest(Catalog *catalog, Consumer *consumer);
extern void catalog_peek_ahead(Catalog *catalog, Row *row);
extern List *catalog_load_all(Catalog *catalog);

extern List *catalog_rows(Catalog *catalog, const char *name,
						  Snapshot snapshot);
extern int64 catalog_lowest_uncommitted(Catalog *catalog, const char **name);
extern void catalog_store(Catalog *catalog, Row *row);
extern void catalog_delete(Catalog *catalog, const char *name);

#endif
