/*
 * json_members.h
 *	  The members of jsonb objects: hashing and comparing them.
 */
#ifndef SR_UTIL_JSON_MEMBERS_H
#define SR_UTIL_JSON_MEMBERS_H

#include "lib/stringinfo.h"
#include "utils/jsonb.h"

extern Jsonb *json_align(StringInfo space, const char *body, uint32 bytes);
extern int json_member_hashes(JsonbContainer *object, uint32 *hashes);
extern JsonbPair *json_members(JsonbContainer *object);
extern JsonbValue *json_member(JsonbContainer *object, const JsonbValue *name,
							   JsonbValue *space);
extern bool json_equal(const JsonbValue *a, const JsonbValue *b);
extern Jsonb *json_differing(JsonbContainer *object, JsonbContainer *other);

#endif
