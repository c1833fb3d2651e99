/*
 * seq_set.c
 *	  A set of rising numbers, in a few bytes for each run of them.
 *
 * A set is a bytea.  Each run is two base-128 numbers: how far it starts after
 * the run before, and how many numbers follow its first.  A set may come from a
 * dump, so reading ends at the first run that makes no sense.
 */
#include "postgres.h"

#include "fmgr.h"
#include "util/compat.h"
#include "util/seq_set.h"

/* Seven bits to a byte, so no number reaches 2^56. */
#define MAX_NUMBER_BYTES 8
#define MAX_MEMBER ((int64) 1 << 56)

/* Start an empty set. */
void
seq_set_begin(SeqSetBuilder *builder)
{
	*builder = (SeqSetBuilder){0};
	initStringInfo(&builder->bytes);
	appendStringInfoSpaces(&builder->bytes, VARHDRSZ);
}

/* Append a base-128 number. */
static void
write_number(StringInfo bytes, uint64 number)
{
	for (; number >= 0x80; number >>= 7)
		appendStringInfoCharMacro(bytes, (char) (number | 0x80));
	appendStringInfoCharMacro(bytes, (char) number);
}

/* Write out the run that was growing, if there is one. */
static void
end_run(SeqSetBuilder *builder)
{
	if (builder->first == 0)
		return;
	write_number(&builder->bytes, builder->first - builder->written);
	write_number(&builder->bytes, builder->last - builder->first);
	builder->written = builder->last;
}

/* Add a positive number that is above all that were added before. */
void
seq_set_add(SeqSetBuilder *builder, int64 seq)
{
	Assert(seq > builder->last);
	if (builder->first == 0 || seq != builder->last + 1)
	{
		end_run(builder);
		builder->first = seq;
	}
	builder->last = seq;
}

/* Add the numbers first to last, which are above all that were added before. */
void
seq_set_add_run(SeqSetBuilder *builder, int64 first, int64 last)
{
	Assert(first <= last);
	seq_set_add(builder, first);
	builder->last = last;
}

/* Returns the set.  Nothing more can be added. */
Datum
seq_set_finish(SeqSetBuilder *builder)
{
	end_run(builder);
	SET_VARSIZE(builder->bytes.data, builder->bytes.len);
	return PointerGetDatum(builder->bytes.data);
}

/* A cursor before the first run.  A zero Datum is the empty set. */
SeqSetCursor
seq_set_open(Datum set)
{
	const bytea *bytes;

	if (set == (Datum) 0)
		return (SeqSetCursor){0};
	bytes = DatumGetByteaPP(set);
	return (SeqSetCursor){.next = (const uint8 *) VARDATA_ANY(bytes),
						  .end = (const uint8 *) VARDATA_ANY(bytes) +
								 VARSIZE_ANY_EXHDR(bytes)};
}

/* Read a base-128 number, or return -1. */
static int64
read_number(SeqSetCursor *cursor)
{
	int64 number = 0;

	for (int i = 0; i < MAX_NUMBER_BYTES && cursor->next != cursor->end; i++)
	{
		uint8 byte = *cursor->next++;

		number |= (int64) (byte & 0x7F) << (7 * i);
		if (byte < 0x80)
			return number;
	}
	return -1;
}

/* Move to the next run.  Returns false at the end. */
bool
seq_set_next_run(SeqSetCursor *cursor)
{
	int64 distance = read_number(cursor);
	int64 more = read_number(cursor);

	if (distance <= 0 || more < 0 || cursor->last > MAX_MEMBER)
		return false;
	cursor->first = cursor->last + distance;
	cursor->last = cursor->first + more;
	return true;
}

/* Is seq in the set?  Ask one cursor for rising numbers only. */
bool
seq_set_reach(SeqSetCursor *cursor, int64 seq)
{
	while (cursor->last < seq)
		if (!seq_set_next_run(cursor))
			return false;
	return seq >= cursor->first;
}

/* How many of the numbers first to last are in the set. */
int64
seq_set_count(Datum set, int64 first, int64 last)
{
	SeqSetCursor cursor = seq_set_open(set);
	int64 count = 0;

	while (cursor.last < last && seq_set_next_run(&cursor))
		count += Max(0, Min(last, cursor.last) - Max(first, cursor.first) + 1);
	return count;
}
