/*
 * row_json_numeric.c
 *	  Values of type numeric, and of type jsonb, which holds them.
 *
 * The server's output functions allocate for every number and every level of
 * a jsonb value, which costs more than the rest of a row.  Both types have a
 * stored form that pg_upgrade keeps fixed, so they are read in place here.  A
 * test compares the results with to_json's.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "row_json/row_json_numeric.h"
#include "util/compat.h"
#include "utils/builtins.h"

/*
 * A numeric is a 16-bit word and then 16-bit groups of four decimal digits.
 * In the compact form, which every usual number has, the word holds the sign,
 * the digits to show after the point, and the power of 10,000 of the first
 * group.
 */
#define WORD_IS_COMPACT(word) ((word) >> 14 == 2)
#define WORD_IS_NEGATIVE(word) (((word) >> 13) & 1)
#define WORD_SCALE(word) (((word) >> 7) & 63)
#define WORD_POWER(word) (((word) &63) - ((word) &64))
#define MAX_COMPACT_TEXT_BYTES (1 + 64 * 4 + 1 + 64)

/* Deeper levels are left to the server, which needs no stack for them. */
#define MAX_WALKED_DEPTH 64

/* Writes the four digits of a group; those that are not stored are zeros. */
static inline void
put_group(char *text, const char *groups, int count, int index)
{
	static const char pairs[] = "0001020304050607080910111213141516171819"
								"2021222324252627282930313233343536373839"
								"4041424344454647484950515253545556575859"
								"6061626364656667686970717273747576777879"
								"8081828384858687888990919293949596979899";
	uint16 group = 0;

	if (index >= 0 && index < count)
		memcpy(&group, groups + index * sizeof(group), sizeof(group));
	memcpy(text, &pairs[(size_t) group / 100 % 100 * 2], 2);
	memcpy(text + 2, &pairs[(size_t) group % 100 * 2], 2);
}

/* Writes a number that is stored in the compact form. */
static void
write_compact(JsonWriter *out, uint16 word, const char *groups, int count)
{
	char *start = json_reserve(&out->buf, MAX_COMPACT_TEXT_BYTES);
	char *end = start;
	int power = WORD_POWER(word);
	int scale = WORD_SCALE(word);
	char first[8] = {0};
	int zeros = 0;

	if (WORD_IS_NEGATIVE(word))
		*end++ = '-';
	put_group(first, groups, count, power < 0 ? -1 : 0);
	while (zeros < 3 && first[zeros] == '0')
		zeros++;
	memcpy(end, first + zeros, 4);
	end += 4 - zeros;
	for (int index = 1; index <= power; index++, end += 4)
		put_group(end, groups, count, index);

	if (scale > 0)
		*end++ = '.';
	for (int place = 0; place < scale; place += 4)
		put_group(end + place, groups, count, power + 1 + place / 4);
	out->buf.len += (int) (end + scale - start);
}

/*
 * Writes a number that is not TOASTed; with trim, without the zeros that end
 * its fraction.  JSON has no number for NaN or an infinity, so they are
 * strings.
 */
void
json_write_numeric(JsonWriter *out, const struct varlena *number, bool trim)
{
	const char *data = VARDATA_ANY(number);
	int start = out->buf.len;
	uint16 word;

	memcpy(&word, data, sizeof(word));
	if (WORD_IS_COMPACT(word))
		write_compact(out, word, data + sizeof(word),
					  (int) (VARSIZE_ANY_EXHDR(number) / sizeof(word)) - 1);
	else
	{
		char *text = DatumGetCString(
			DirectFunctionCall1(numeric_out, PointerGetDatum(number)));

		if (text[text[0] == '-'] <= '9')
			json_write_text(out, text);
		else
			json_write_string(out, text, strlen(text));
		pfree(text);
	}
	if (trim)
		json_trim_fractions(out, start);
}

/* Writes the child at *offset of its container's data, and advances *offset. */
static inline void
write_child(JsonWriter *out, JEntry entry, char *data, uint32 *offset,
			bool trim)
{
	uint32 start = *offset;

	JBE_ADVANCE_OFFSET(*offset, entry);
	if (JBE_ISSTRING(entry))
		json_append_string(&out->buf, data + start, *offset - start,
						   out->max_bytes);
	else if (JBE_ISNUMERIC(entry))
		json_write_numeric(out, (struct varlena *) (data + INTALIGN(start)),
						   trim);
	else if (JBE_ISCONTAINER(entry))
		json_write_jsonb(out, (JsonbContainer *) (data + INTALIGN(start)),
						 trim);
	else if (JBE_ISNULL(entry))
		json_write_text(out, "null");
	else
		json_write_text(out, JBE_ISBOOL_TRUE(entry) ? "true" : "false");
}

/* An object's children are all its names, and then all its values. */
static void
write_children(JsonWriter *out, JsonbContainer *container, bool trim)
{
	int count = (int) JsonContainerSize(container);
	int names = JsonContainerIsObject(container) ? count : 0;
	char *data = (char *) &container->children[names + count];
	uint32 name_offset = 0;
	uint32 value_offset = getJsonbOffset(container, names);

	for (int i = 0; i < count && !json_writer_overflowed(out); i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (i > 0)
			json_write_text(out, ", ");
		if (names > 0)
		{
			write_child(out, container->children[i], data, &name_offset, trim);
			json_write_text(out, ": ");
		}
		write_child(out, container->children[names + i], data, &value_offset,
					trim);
	}
}

/*
 * Writes an object, an array, or the scalar that a whole value may be.  trim is
 * as for json_write_numeric.
 */
void
json_write_jsonb(JsonWriter *out, JsonbContainer *container, bool trim)
{
	bool is_object = JsonContainerIsObject(container);
	int start = out->buf.len;

	if (JsonContainerIsScalar(container))
		write_children(out, container, trim);
	else if (out->depth >= MAX_WALKED_DEPTH)
	{
		JsonbToCString(&out->buf, container, 0);
		json_check_written(out, start);
	}
	else
	{
		json_open_level(out, is_object ? '{' : '[');
		write_children(out, container, trim);
		json_close_level(out, is_object ? '}' : ']');
	}
}
