/*
 * json_members.c
 *	  The members of jsonb objects: hashing and comparing them.
 *
 * The hashes are stored, so they rest on those that the server keeps stable
 * for its own jsonb_path_ops indexes.  Numbers that are equal hash alike.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "util/compat.h"
#include "util/json_members.h"
#include "utils/fmgrprotos.h"

/*
 * A jsonb value from its bytes after the length word.  Good until space is next
 * used.
 */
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
 * an object or array counts by its name alone.
 */
int
json_member_hashes(JsonbContainer *object, uint32 *hashes)
{
	JsonbIterator *iterator = JsonbIteratorInit(object);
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

/* An object's members, of which there are JsonContainerSize. */
JsonbPair *
json_members(JsonbContainer *object)
{
	JsonbPair *members = palloc0(JsonContainerSize(object) * sizeof(JsonbPair));
	JsonbPair *member = members;
	JsonbIterator *iterator = JsonbIteratorInit(object);
	JsonbIteratorToken token;
	JsonbValue value;

	while ((token = JsonbIteratorNext(&iterator, &value, true)) != WJB_DONE)
	{
		if (token == WJB_KEY)
			member->key = value;
		else if (token == WJB_VALUE)
			member++->value = value;
	}
	return members;
}

/* The value of the member of that name, in space, or NULL. */
JsonbValue *
json_member(JsonbContainer *object, const JsonbValue *name, JsonbValue *space)
{
	return getKeyJsonValueFromContainer(object, name->val.string.val,
										name->val.string.len, space);
}

/* As jsonb's operator =, so 1 equals 1.0.  If b is NULL, it is false. */
bool
json_equal(const JsonbValue *a, const JsonbValue *b)
{
	if (b == NULL || a->type != b->type)
		return false;
	switch (a->type)
	{
		case jbvString:
			return a->val.string.len == b->val.string.len &&
				   memcmp(a->val.string.val, b->val.string.val,
						  a->val.string.len) == 0;
		case jbvNumeric:
			return DatumGetBool(
				DirectFunctionCall2(numeric_eq, NumericGetDatum(a->val.numeric),
									NumericGetDatum(b->val.numeric)));
		case jbvBool:
			return a->val.boolean == b->val.boolean;
		case jbvBinary:
			return compareJsonbContainers(a->val.binary.data,
										  b->val.binary.data) == 0;
		default:
			return true;
	}
}

/* Those members of an object of scalars that the other does not have too. */
Jsonb *
json_differing(JsonbContainer *object, JsonbContainer *other)
{
	JsonbPair *members = json_members(object);
	JsonbValue space;
	int count = 0;

	for (uint32 i = 0; i < JsonContainerSize(object); i++)
		if (!json_equal(&members[i].value,
						json_member(other, &members[i].key, &space)))
			members[count++] = members[i];
	return JsonbValueToJsonb(
		&(JsonbValue){.type = jbvObject, .val.object = {count, members}});
}
