/*
 * local_ids.c
 *	  The dedupe ids that one transaction has given for one stream.
 *
 * The set lets a call say how many events it took.  It is bounded, and starts
 * afresh when full; the repeats that it then misses are found at commit.
 */
#include "postgres.h"

#include "publish/local_ids.h"
#include "utils/memutils.h"

#define MAX_LOCAL_IDS 65536

struct LocalIds
{
	struct idset_hash *set; /* of positions in the array */
	int space;
	HashedId *array; /* in the order given, for a rollback */
};

typedef struct IdSlot
{
	uint32 position;
	char status;
} IdSlot;

#define IdAt(table, position) \
	((const HashedId *) (table)->private_data + (position))

#define SH_PREFIX idset
#define SH_ELEMENT_TYPE IdSlot
#define SH_KEY_TYPE uint32
#define SH_KEY position
#define SH_HASH_KEY(table, key) (IdAt(table, key)->hash)
#define SH_EQUAL(table, a, b) \
	(IdAt(table, a)->hash == IdAt(table, b)->hash && \
	 memcmp(IdAt(table, a), IdAt(table, b), sizeof(DedupeId)) == 0)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

/* Lasts until the transaction ends. */
LocalIds *
local_ids_create(int expected)
{
	LocalIds *ids = MemoryContextAlloc(TopTransactionContext, sizeof(LocalIds));

	ids->space = Min(expected, MAX_LOCAL_IDS);
	ids->array = MemoryContextAlloc(TopTransactionContext,
									ids->space * sizeof(HashedId));

	/* In a sparse table, few insertions meet another entry. */
	ids->set = idset_create(TopTransactionContext, 4 * ids->space, ids->array);
	return ids;
}

/* False if the id is there already. */
bool
local_ids_add(LocalIds *ids, const HashedId *id)
{
	bool found;

	if (ids->set->members == MAX_LOCAL_IDS)
		idset_reset(ids->set);
	if (ids->set->members == ids->space)
	{
		ids->set->private_data = ids->array =
			repalloc(ids->array, 2 * sizeof(HashedId) * ids->space);
		ids->space *= 2;
	}
	ids->array[ids->set->members] = *id;
	idset_insert(ids->set, ids->set->members, &found);
	return !found;
}

/* Forget the latest ids. */
void
local_ids_forget(LocalIds *ids, int64 count)
{
	while (count-- > 0 && ids->set->members > 0)
		idset_delete(ids->set, ids->set->members - 1);
}
