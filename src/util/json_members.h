/*
 * json_members.h
 *	  Hashes of the members of a jsonb object.
 */
#ifndef SR_UTIL_JSON_MEMBERS_H
#define SR_UTIL_JSON_MEMBERS_H

#include "lib/stringinfo.h"
#include "utils/jsonb.h"

extern Jsonb *json_align(StringInfo space, const char *body, uint32 bytes);
extern int json_member_hashes(Jsonb *object, uint32 *hashes);

#endif
