/*
 * row_json_time.c
 *	  Dates and timestamps as to_json writes them.
 *
 * The server's encoder breaks a timestamp down twice, and costs as much as
 * four other columns.  So the usual ones, with a four-digit year and a zone
 * offset in whole minutes, are written here.  A test compares the two in every
 * time zone.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "row_json/row_json_time.h"
#include "utils/datetime.h"
#include "utils/json.h"

#define UNIX_EPOCH \
	((Timestamp) (UNIX_EPOCH_JDATE - POSTGRES_EPOCH_JDATE) * USECS_PER_DAY)

/* No zone's offset takes these out of the years 1970 to 9999. */
#define FIRST_USUAL (UNIX_EPOCH + 30 * USECS_PER_DAY)
#define LAST_USUAL (USECS_PER_DAY * 365 * 7000)

static inline char *
two_digits(char *out, uint32 value)
{
	out[0] = (char) ('0' + value / 10);
	out[1] = (char) ('0' + value % 10);
	return out + 2;
}

static inline char *
field(char *out, char separator, uint32 value)
{
	*out = separator;
	return two_digits(out + 1, value);
}

static char *
encode_local_time(char *out, uint64 unix_usecs)
{
	uint32 second = (uint32) (unix_usecs / USECS_PER_SEC % SECS_PER_DAY);
	uint32 fraction = (uint32) (unix_usecs % USECS_PER_SEC);
	int year;
	int month;
	int day;

	j2date((int) (unix_usecs / USECS_PER_DAY) + UNIX_EPOCH_JDATE, &year, &month,
		   &day);
	out = two_digits(two_digits(out, year / 100), year % 100);
	out = field(field(out, '-', month), '-', day);
	out = field(out, 'T', second / SECS_PER_HOUR);
	out = field(out, ':', second / SECS_PER_MINUTE % MINS_PER_HOUR);
	out = field(out, ':', second % SECS_PER_MINUTE);
	if (fraction == 0)
		return out;

	out = field(out, '.', fraction / 10000);
	out = two_digits(two_digits(out, fraction / 100 % 100), fraction % 100);
	while (out[-1] == '0')
		out--;
	return out;
}

/* Seconds east of UTC in the session's time zone.  False if unusual. */
static bool
usual_offset(Timestamp time, long *offset)
{
	pg_time_t unix_seconds = (time - UNIX_EPOCH) / USECS_PER_SEC;
	pg_time_t boundary;
	long next_offset;
	int is_dst;

	return pg_next_dst_boundary(&unix_seconds, offset, &is_dst, &boundary,
								&next_offset, &is_dst, session_timezone) >= 0 &&
		   *offset % SECS_PER_MINUTE == 0 && labs(*offset) < SECS_PER_DAY;
}

/* Returns the end of the text, or NULL if the timestamp is unusual. */
static char *
encode_usual(char *out, Timestamp time, bool with_zone, bool utc)
{
	long offset = 0;
	uint32 minutes;

	if (time < FIRST_USUAL || time > LAST_USUAL ||
		(with_zone && !utc && !usual_offset(time, &offset)))
		return NULL;
	out = encode_local_time(out, time - UNIX_EPOCH + offset * USECS_PER_SEC);
	if (!with_zone)
		return out;
	minutes = (uint32) labs(offset) / SECS_PER_MINUTE;
	out = field(out, offset < 0 ? '-' : '+', minutes / MINS_PER_HOUR);
	return field(out, ':', minutes % MINS_PER_HOUR);
}

/* Writes a date, a timestamp or a timestamptz, without quotes. */
void
json_write_time(JsonWriter *out, Datum value, Oid type)
{
	static const int utc_offset = 0;
	char *start = json_reserve(&out->buf, MAXDATELEN + 1);
	char *end = type == DATEOID
					? NULL
					: encode_usual(start, DatumGetTimestamp(value),
								   type == TIMESTAMPTZOID, out->utc);

	if (end == NULL)
		end = start + strlen(JsonEncodeDateTime(start, value, type,
												out->utc ? &utc_offset : NULL));
	out->buf.len += (int) (end - start);
}
