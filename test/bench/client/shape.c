/*
 * shape.c
 *	  Layering of shapes, and their substitution into commands.
 */
#include "shape.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_FIELD(name, initial, meaning) .name = (initial),
const Shape default_shape = {SHAPE_FIELDS(DEFAULT_FIELD)};

static const struct
{
	const char *name;
	size_t offset;
	const char *meaning;
} fields[] = {
#define DESCRIBE_FIELD(name, initial, meaning) \
	{#name, offsetof(Shape, name), meaning},
	SHAPE_FIELDS(DESCRIBE_FIELD)};

static int64_t *
field_at(Shape *shape, size_t index)
{
	return (int64_t *) ((char *) shape + fields[index].offset);
}

/* Copy the layer's nonzero fields over the shape's. */
void
shape_overlay(Shape *shape, const Shape *layer)
{
	Shape source = *layer;

	for (size_t i = 0; i < lengthof(fields); i++)
	{
		if (*field_at(&source, i) != 0)
			*field_at(shape, i) = *field_at(&source, i);
	}
}

int64_t *
shape_field(Shape *shape, const char *name, size_t name_length)
{
	for (size_t i = 0; i < lengthof(fields); i++)
	{
		if (strlen(fields[i].name) == name_length &&
			strncmp(fields[i].name, name, name_length) == 0)
			return field_at(shape, i);
	}
	fail("unknown setting \"%.*s\"; see --help", (int) name_length, name);
}

/* Apply "name=number". */
void
shape_assign(Shape *shape, const char *assignment)
{
	size_t name_length = strcspn(assignment, "=");
	int64_t *field = shape_field(shape, assignment, name_length);
	const char *digits =
		assignment + name_length + (assignment[name_length] == '=');
	char *end;

	*field = strtoll(digits, &end, 10);
	if (end == digits || *end != '\0' || *field < 0)
		fail("\"%s\" is not of the form name=number", assignment);
	if (shape->clients < 1 || shape->batch < 1 || shape->streams < 1 ||
		(shape->event_bytes > 0 && shape->event_bytes < 16))
		fail("\"%s\" is too small", assignment);
}

/* A new string, with each {field} of the template replaced by its value. */
char *
shape_expand(const Shape *shape, const char *template)
{
	Shape source = *shape;
	Buffer result = {0};

	for (;;)
	{
		size_t length = strcspn(template, "{");

		buffer_append(&result, template, length);
		if (template[length] == '\0')
			return result.data;
		template += length + 1;
		length = strcspn(template, "}");
		if (strncmp(template, "bound_events}", length + 1) == 0)
			buffer_printf(&result, "%" PRId64,
						  shape->max_bytes / shape->event_bytes);
		else
			buffer_printf(&result, "%" PRId64,
						  *shape_field(&source, template, length));
		template += length + 1;
	}
}

void
shape_print_help(FILE *out)
{
	for (size_t i = 0; i < lengthof(fields); i++)
		fprintf(out, "  %-14s %s\n", fields[i].name, fields[i].meaning);
}
