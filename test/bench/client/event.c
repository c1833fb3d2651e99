/*
 * event.c
 *	  The JSON events that every system is given.
 *
 * They come from one of three sources.  Orders are made up here, to an exact
 * size, with values spread as a shop's would be.  Noise is a random string,
 * which does not compress.  A file of JSON Lines is sent as it is, line after
 * line.  All repeat from run to run.  Nothing here is for concurrent use.
 */
#include "event.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_EVENT_BYTES 240
#define TEXT_OPEN "\"note\":\""
#define TEXT_CLOSE "\"}"
#define ORDER_MEMBERS 8

/* The lines of the file, if one was given. */
static struct
{
	Buffer *lines;
	int64_t count;
	int64_t bytes;
	int64_t least_bytes;
	int64_t most_bytes;
} file;

/* What this process has made so far. */
static int64_t made_events;
static int64_t made_bytes;

static unsigned
random_below(unsigned limit)
{
	static uint64_t draws;

	return (unsigned) (scramble(draws++) % limit);
}

/* As with countries or products, the first few are by far the commonest. */
static unsigned
skewed_below(unsigned limit)
{
	return random_below(1 + random_below(1 + random_below(limit)));
}

#define ONE_OF(words) (words)[skewed_below(lengthof(words))]

/*
 * Append a member of an order.  Between them they have strings, numbers,
 * nesting and a boolean.  Ids and times rise from event to event.
 */
static void
append_member(Buffer *buffer, size_t number)
{
	static const char *const types[] = {"created",	 "paid",	  "shipped",
										"delivered", "cancelled", "refunded"};
	static const char *const countries[] = {"US", "DE", "GB", "FR", "JP",
											"BR", "IN", "NL", "CA", "SE"};
	static const char *const currencies[] = {"USD", "EUR", "GBP", "JPY"};
	static const char *const channels[] = {"web", "ios", "android", "store"};
	int64_t milliseconds = made_events * 40 + random_below(40);
	unsigned first = random_below(100000);
	unsigned second = skewed_below(5000);

	switch (number % ORDER_MEMBERS)
	{
		case 0:
			buffer_printf(buffer, "\"order_id\":%" PRId64 ",",
						  48000000 + made_events - second);
			break;
		case 1:
			buffer_printf(buffer, "\"type\":\"order.%s\",", ONE_OF(types));
			break;
		case 2:
			buffer_printf(buffer, "\"at\":\"2025-03-14T09:%02d:%06.3fZ\",",
						  (int) (milliseconds / 60000 % 60),
						  (double) (milliseconds % 60000) / 1000);
			break;
		case 3:
			buffer_printf(
				buffer,
				"\"customer\":{\"id\":%u,\"country\":\"%s\",\"vip\":%s},",
				first, ONE_OF(countries), first % 10 == 0 ? "true" : "false");
			break;
		case 4:
			buffer_printf(buffer,
						  "\"items\":[{\"sku\":\"A-%05u\",\"qty\":%u}],",
						  second, 1 + skewed_below(5));
			break;
		case 5:
			buffer_printf(buffer, "\"total\":%u.%02u,", skewed_below(500),
						  first % 20 * 5);
			break;
		case 6:
			buffer_printf(buffer, "\"currency\":\"%s\",", ONE_OF(currencies));
			break;
		default:
			buffer_printf(buffer, "\"channel\":\"%s\",", ONE_OF(channels));
	}
}

/* Append as many members as end by `limit`.  Large events repeat them. */
static void
append_members(Buffer *buffer, size_t limit)
{
	Buffer member = {0};

	for (size_t number = 0;; number++)
	{
		if (number == ORDER_MEMBERS &&
			limit - buffer->length < DEFAULT_EVENT_BYTES)
			break;
		member.length = 0;
		append_member(&member, number);
		if (buffer->length + member.length > limit)
			break;
		buffer_append(buffer, member.data, member.length);
	}
	free(member.data);
}

/* Append the text of a note up to `end`.  One phrase has an escape. */
static void
append_phrases(Buffer *buffer, size_t end)
{
	static const char *const phrases[] = {
		"leave at the door. ",	"call on arrival. ", "gate 4\\nring twice. ",
		"gift wrap, please. ",	"fragile. ",		 "not before noon. ",
		"with the neighbour. ", "no plastic. "};

	while (buffer->length < end)
	{
		const char *phrase = ONE_OF(phrases);
		size_t length = Min(strlen(phrase), end - buffer->length);

		buffer_append(buffer, phrase, length);
	}
	if (buffer->data[end - 1] == '\\')
		buffer->data[end - 1] = '.';
}

/* Append random printable characters up to `end`, none needing an escape. */
static void
append_noise(Buffer *buffer, size_t end)
{
	while (buffer->length < end)
	{
		char letter = (char) ('#' + random_below('~' - '#' + 1));

		if (letter != '\\')
			buffer_append(buffer, &letter, 1);
	}
}

/* Make up an event of exactly the shape's size, which is at least 16 bytes. */
static void
append_made_up(Buffer *buffer, const Shape *shape)
{
	size_t text_end =
		buffer->length + (size_t) shape->event_bytes - strlen(TEXT_CLOSE);

	if (shape->noise)
	{
		buffer_append(buffer, "\"", 1);
		append_noise(buffer, text_end + 1);
		buffer_append(buffer, "\"", 1);
		return;
	}
	buffer_append(buffer, "{", 1);
	append_members(buffer, text_end - strlen(TEXT_OPEN));
	buffer_append(buffer, TEXT_OPEN, strlen(TEXT_OPEN));
	append_phrases(buffer, text_end);
	buffer_append(buffer, TEXT_CLOSE, strlen(TEXT_CLOSE));
}

static void
keep_line(const char *line, int64_t bytes)
{
	/* The array doubles whenever its count reaches a power of two. */
	if ((file.count & (file.count - 1)) == 0)
	{
		Buffer *lines =
			allocate((size_t) Max(1, 2 * file.count), sizeof(Buffer));

		if (file.count > 0)
			memcpy(lines, file.lines, (size_t) file.count * sizeof(Buffer));
		free(file.lines);
		file.lines = lines;
	}
	buffer_append(&file.lines[file.count], line, (size_t) bytes);
	file.least_bytes = file.count == 0 ? bytes : Min(file.least_bytes, bytes);
	file.most_bytes = Max(file.most_bytes, bytes);
	file.bytes += bytes;
	file.count++;
}

/* Read a file of JSON Lines, without blank lines or the space around a value.
 */
void
event_load_file(const char *path)
{
	static const char space[] = " \t\r\n";
	FILE *input = fopen(path, "re");
	char *line = NULL;
	size_t capacity = 0;

	if (input == NULL)
		fail("could not open \"%s\": %s", path, strerror(errno));
	while (getline(&line, &capacity, input) > 0)
	{
		const char *start = line + strspn(line, space);
		size_t length = strlen(start);

		while (length > 0 && strchr(space, start[length - 1]) != NULL)
			length--;
		if (length > 0)
			keep_line(start, (int64_t) length);
	}
	if (ferror(input) || file.count == 0)
		fail("could not read any events from \"%s\"", path);
	free(line);
	fclose(input);
}

/*
 * Complete a shape whose layers are all applied.  The file serves unless the
 * shape asks for noise or for a size.
 */
void
event_choose_source(Shape *shape)
{
	shape->from_file = file.count > 0 && !shape->noise && !shape->event_bytes;
	if (shape->from_file)
		shape->event_bytes = file.bytes / file.count;
	else if (shape->event_bytes == 0)
		shape->event_bytes = DEFAULT_EVENT_BYTES;
}

/* Append the next event, and return its size. */
size_t
event_append(Buffer *buffer, const Shape *shape)
{
	size_t start = buffer->length;

	if (shape->from_file)
	{
		const Buffer *line = &file.lines[made_events % file.count];

		buffer_append(buffer, line->data, line->length);
	}
	else
		append_made_up(buffer, shape);
	made_events++;
	made_bytes += (int64_t) (buffer->length - start);
	return buffer->length - start;
}

/*
 * The mean size of what this process sends.  A trial may use only part of a
 * file, and sends each event that it has made equally often.
 */
double
event_mean_bytes(const Shape *shape)
{
	if (made_events == 0)
		return (double) shape->event_bytes;
	return (double) made_bytes / (double) made_events;
}

int64_t
event_least_bytes(const Shape *shape)
{
	return shape->from_file ? file.least_bytes : shape->event_bytes;
}

int64_t
event_most_bytes(const Shape *shape)
{
	return shape->from_file ? file.most_bytes : shape->event_bytes;
}
