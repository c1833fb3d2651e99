/*
 * json_members.c
 *	  Hashes of the members of a jsonb object.
 *
 * The hashes are stored, so they rest on those that the server keeps stable
 * for its own jsonb_path_ops indexes.  Numbers that are equal hash alike.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "util/compat.h"
#include "util/json_members.h"

/* A jsonb value from its bytes after the length word.  Good until space is next
 * used. */
Jsonb *
json_align(StringInfo space, const char *body, uint32 bytes)
{
	if (space->data == NULL)
		initStringInfo(space);
	enlargeStringInfo(space, (int) bytes + VARHDRSZ);
	SET_VARSIZE(space->data, bytes + VARHDRSZ);
	memcpy(VARDATA(space->data), body, bytes);
	return (Jsonb *) space->data;
}

/*
 * hashes takes one for each member; returns how many.  A member that is itself
 * an object or array counts by its name alone, since it may contain another
 * without being equal to it.
 */
int
json_member_hashes(Jsonb *object, uint32 *hashes)
{
	JsonbIterator *iterator = JsonbIteratorInit(&object->root);
	JsonbIteratorToken token;
	JsonbValue value;
	uint32 hash = 0;
	int count = 0;

	while ((token = JsonbIteratorNext(&iterator, &value, true)) != WJB_DONE)
	{
		if (token == WJB_KEY)
			hash = 0;
		if ((token == WJB_KEY || token == WJB_VALUE) && IsAJsonbScalar(&value))
			JsonbHashScalarValue(&value, &hash);
		if (token == WJB_VALUE)
			hashes[count++] = murmurhash32(hash);
	}
	return count;
}
