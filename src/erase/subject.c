/*
 * subject.c
 *	  Which events a call of erase means.
 *
 * They are those that a reader with the same filter would get, by their new
 * headers or their old.  But an event about a whole table, which every such
 * reader gets, is meant only if its own headers match.
 *
 * A copy of an UPDATE lacks the old headers.  So it also matches if its event
 * was found in the stream.
 */
#include "postgres.h"

#include "board/event_order.h"
#include "catalog/namespace.h"
#include "consumer/selection.h"
#include "erase/subject.h"
#include "port/pg_bitutils.h"
#include "util/compat.h"
#include "util/table_name.h"
#include "utils/builtins.h"
#include "utils/regproc.h"

/* A key that is meant, or that a matching event has. */
typedef struct KeyLine
{
	int64 line;
	char *table; /* of the first captured event to match, or NULL */
} KeyLine;

static KeyLine *
add_line(Subject *subject, const char *key, uint32 bytes)
{
	int64 id = line_of_key(key, bytes);
	bool found;
	KeyLine *line = hash_search(subject->lines, &id, HASH_ENTER, &found);

	if (!found)
		line->table = NULL;
	return line;
}

/* The members of a name that has a schema but no table; otherwise NULL. */
static char *
missing_table(const char *name)
{
	RangeVar *table = makeRangeVarFromNameList(compat_qualified_name(name));

	if (table->schemaname == NULL ||
		OidIsValid(RangeVarGetRelid(table, NoLock, true)))
		return NULL;
	return table_name_members(table->schemaname, table->relname);
}

/* Events outlast a table that is dropped or renamed, and keep its old name. */
static List *
find_tables(Subject *subject, List *names)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, names)
	{
		char *table = missing_table(lfirst(cell));

		if (table != NULL)
			subject->missing_tables =
				lappend(subject->missing_tables, lfirst(cell));
		tables = lappend(tables, table ? table : selection_table(lfirst(cell)));
	}
	return tables;
}

/* keys and headers are as for filter_create; tables has the user's names. */
void
subject_init(Subject *subject, Stream *stream, FilterKey *keys, int key_count,
			 Jsonb *headers, List *tables, bool keep_key)
{
	HASHCTL info = {.keysize = sizeof(int64),
					.entrysize = sizeof(KeyLine),
					.hcxt = CurrentMemoryContext};

	*subject = (Subject){stream,
						 keep_key,
						 filter_create(keys, key_count, NULL),
						 filter_create(keys, key_count, headers),
						 .stored.keep_key = keep_key,
						 .context = CurrentMemoryContext};
	if (subject->labels == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("erasing from stream \"%s\" needs key, keys or headers",
						stream->name),
				 errhint("To remove all of its events, use TRUNCATE.")));
	subject->filter = filter_by_origin(filter_create(keys, key_count, headers),
									   find_tables(subject, tables), 0);
	subject->lines = hash_create("stream_ring erased keys", 64, &info,
								 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	for (int i = 0; i < key_count && subject_is_whole_keys(subject); i++)
		add_line(subject, keys[i].text, keys[i].bytes);
}

/* Could an event with that key, which may be NULL, be meant? */
bool
subject_may_have_key(Subject *subject, const char *key, uint32 bytes)
{
	return subject->keys == NULL ||
		   filter_judge(subject->keys, &(Event){key, bytes, ""}) !=
			   VIEW_NOTHING;
}

/* Remember the key and the table of an event that matches. */
static void
note_match(Subject *subject, const Event *event)
{
	KeyLine *line =
		event->key ? add_line(subject, event->key, event->key_bytes) : NULL;
	uint32 bytes;
	const char *name = origin_table(event, &bytes);
	char *table = table_name_find(subject->tables, name, bytes);
	MemoryContext old = MemoryContextSwitchTo(subject->context);

	if (table == NULL && bytes > 0)
		subject->tables =
			lappend(subject->tables, table = pnstrdup(name, bytes));
	if (line != NULL && line->table == NULL)
		line->table = table;
	else if (line != NULL && table != NULL && table != line->table)
		subject->shared_tables = list_append_unique_ptr(
			list_append_unique_ptr(subject->shared_tables, line->table), table);
	MemoryContextSwitchTo(old);
}

/* Is an event of the stream meant?  It is as a reader gets it, or a copy. */
bool
subject_matches(Subject *subject, const StoredEvent *stored)
{
	Event event = stored->event;

	/* Those that an erased event shows are not its own. */
	if (event.erased)
	{
		event.headers = NULL;
		event.headers_bytes = 0;
	}
	if (filter_judge(subject->filter, &event) == VIEW_NOTHING &&
		!erase_names(&subject->stored, stored->seq))
		return false;
	note_match(subject, &event);
	return true;
}

/* Is it the line of a key that is meant whole, or of an event that matched? */
bool
subject_has_line(const Subject *subject, int64 line)
{
	return hash_search(subject->lines, &line, HASH_FIND, NULL) != NULL;
}

/* Append a number to a list that lasts as long as the subject. */
void
subject_add_seq(const Subject *subject, Erasure *erasure, int64 seq)
{
	uint64 count = erasure->count;

	/* The room is a power of two. */
	if (count == 0)
		erasure->seqs = MemoryContextAlloc(subject->context, sizeof(int64));
	else if (count == pg_nextpower2_64(count))
		erasure->seqs = repalloc_huge(erasure->seqs, 2 * count * sizeof(int64));
	erasure->seqs[erasure->count++] = seq;
}

static char *
string_member(Jsonb *object, const char *name)
{
	JsonbValue *value = getKeyJsonValueFromContainer(&object->root, name,
													 (int) strlen(name), NULL);

	return pnstrdup(value->val.string.val, value->val.string.len);
}

static void
report_shared_key(const Subject *subject)
{
	StringInfoData names;
	ListCell *cell;

	initStringInfo(&names);
	foreach(cell, subject->shared_tables)
	{
		Jsonb *table = DatumGetJsonbP(DirectFunctionCall1(
			jsonb_in,
			CStringGetDatum(psprintf("{%s}", (char *) lfirst(cell)))));

		appendStringInfo(
			&names, "%s%s", names.len > 0 ? ", " : "",
			quote_qualified_identifier(string_member(table, "schema"),
									   string_member(table, "table")));
	}
	ereport(
		ERROR,
		(errcode(ERRCODE_AMBIGUOUS_PARAMETER),
		 errmsg(
			 "a key to erase from stream \"%s\" has events of several tables: %s",
			 subject->stream->name, names.data),
		 errhint("Name those that you mean in the argument tables.")));
}

/* Once all events have been judged: was the call clear about their tables? */
void
subject_check_tables(const Subject *subject)
{
	ListCell *cell;

	if (subject->keys != NULL && subject->filter->tables == NIL &&
		subject->shared_tables != NIL)
		report_shared_key(subject);

	/* A name that neither a table nor an event has is a mistake. */
	foreach(cell, subject->missing_tables)
	{
		const char *table = missing_table(lfirst(cell));

		if (table != NULL &&
			table_name_find(subject->tables, table, strlen(table)) == NULL)
			selection_table(lfirst(cell));
	}
}
