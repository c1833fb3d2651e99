/*
 * row_json_settings.h
 *	  Keeping a session's settings out of the text of a value.
 */
#ifndef SR_ROW_JSON_ROW_JSON_SETTINGS_H
#define SR_ROW_JSON_ROW_JSON_SETTINGS_H

/* Groups of settings that can change what a function returns. */
#define SETTINGS_STYLES 0x01 /* of dates, intervals, floats and bytea */
#define SETTINGS_TIME_ZONE 0x02
#define SETTINGS_MONETARY 0x04
#define SETTINGS_SEARCH_PATH 0x08

extern int settings_of_type(Oid type);
extern int pin_settings(int groups);
extern void unpin_settings(int level);

#endif
