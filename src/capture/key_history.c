/*
 * key_history.c
 *	  The order in which to report one transaction's changes under one key.
 *
 * Command ids put the changes to one row in order, since a command sees only
 * what earlier ones wrote.  They do not order the rows that hold a key in
 * turn: a statement can insert a key that one inside it has deleted, and under
 * a deferrable constraint two rows can hold it at once.
 *
 * So the changes are linked into chains, one for each row that has had the key,
 * by matching each old image with an earlier new one.  Each chain is then
 * reported whole: first that of the row which had the key before, called the
 * original, and last that of the row which keeps it.  Rows with equal images
 * may be mistaken for each other, which no reader can tell.
 */
#include "postgres.h"

#include "capture/key_history.h"

#define NONE (-1)

typedef struct KeyHistory
{
	const Change *changes; /* by moment */
	int count;
	int *next; /* the same row's next change */
	int *previous;
	int original; /* the first change to a row that had the key before */
	bool held;	  /* there is such a row, changed or not */
	bool maybe_held;
	bool deferrable;
} KeyHistory;

/* An old or a new image, to be sorted next to its equals. */
typedef struct Image
{
	uint64 hash;
	int change;
} Image;

/* Whether a version was written before the first of these changes. */
static bool
predates(const KeyHistory *history, Birth birth)
{
	return birth == BIRTH_EARLIER ||
		   (birth != BIRTH_UNKNOWN &&
			MomentOfCommand(birth - 1) < history->changes[0].moment);
}

/*
 * Gathers what the triggers found out about a row that had the key before.
 * Returns false if there are several, as when the key is not unique.
 */
static bool
find_original(KeyHistory *history)
{
	int first_taken = NONE;

	for (int i = 0; i < history->count; i++)
	{
		const Change *change = &history->changes[i];

		history->held |= predates(history, change->held_since);
		history->maybe_held |= (change->flags & CHANGE_MAYBE_HELD) != 0;
		history->deferrable |= (change->flags & CHANGE_DEFERRABLE) != 0;
		if (change->from == 0)
			continue;
		if (first_taken == NONE)
			first_taken = i;
		if (!predates(history, change->from_birth))
			continue;
		if (history->original != NONE)
			return false;
		history->original = i;
	}

	/* With an immediate constraint, the first row changed is the original. */
	if (history->original == NONE && history->held && !history->deferrable)
		history->original = first_taken;
	return true;
}

static int
compare_images(const void *a, const void *b)
{
	const Image *x = a;
	const Image *y = b;

	if (x->hash != y->hash)
		return x->hash < y->hash ? -1 : 1;
	return x->change - y->change;
}

/* Links two changes as one row's, if the second could have seen the first. */
static bool
link_changes(KeyHistory *history, int first, int second)
{
	if (history->changes[first].moment >= history->changes[second].moment)
		return false;
	history->next[first] = second;
	history->previous[second] = first;
	return true;
}

/* Links old images to the earliest equal new ones, of inserts or of updates. */
static void
link_equal_images(KeyHistory *history, bool inserts)
{
	Image *made = palloc(history->count * sizeof(Image));
	Image *taken = palloc(history->count * sizeof(Image));
	int made_count = 0;
	int taken_count = 0;
	int m = 0;

	for (int i = 0; i < history->count; i++)
	{
		if (history->changes[i].to != 0 &&
			(history->changes[i].from == 0) == inserts)
			made[made_count++] = (Image){history->changes[i].to, i};
		if (history->changes[i].from != 0 && history->previous[i] == NONE &&
			i != history->original)
			taken[taken_count++] = (Image){history->changes[i].from, i};
	}
	qsort(made, made_count, sizeof(Image), compare_images);
	qsort(taken, taken_count, sizeof(Image), compare_images);

	for (int t = 0; t < taken_count; t++)
	{
		while (m < made_count && made[m].hash < taken[t].hash)
			m++;
		if (m < made_count && made[m].hash == taken[t].hash &&
			link_changes(history, made[m].change, taken[t].change))
			m++;
	}
	pfree(made);
	pfree(taken);
}

/* Can a change whose old image no earlier one made be the original row's? */
static bool
may_be_original(const KeyHistory *history, const Change *change)
{
	return history->original == NONE &&
		   (history->held || history->maybe_held ||
			change->moment == history->changes[0].moment);
}

/*
 * An old image that is left over is the original row's, or else one that has
 * changed with no event, as under a WHEN condition.  Returns false if it can be
 * neither.
 */
static bool
link_the_rest(KeyHistory *history)
{
	int open = 0;

	for (int i = 0; i < history->count; i++)
	{
		if (history->changes[i].from == 0 || history->previous[i] != NONE ||
			i == history->original)
			continue;
		if (may_be_original(history, &history->changes[i]))
		{
			history->original = i;
			continue;
		}
		while (open < i &&
			   (history->changes[open].to == 0 || history->next[open] != NONE))
			open++;
		if (!link_changes(history, open, i))
			return false;
	}
	return true;
}

/* The first or the last change of a chain, given previous or next. */
static int
follow(const int *links, int change)
{
	while (links[change] != NONE)
		change = links[change];
	return change;
}

/* Appends the chain that begins at first, if any.  Returns the new length. */
static int
append_chain(const KeyHistory *history, int first, int *order, int length)
{
	for (int i = first; i != NONE; i = history->next[i])
		order[length++] = i;
	return length;
}

/*
 * Lays the chains end to end, or returns NONE if no order makes sense of them.
 *
 * A row that came and went while another kept the key is left out.  Its INSERT
 * would replace that other row in a mirror, and its DELETE remove it.
 */
static int
order_chains(const KeyHistory *history, int *order)
{
	int original_end = history->original == NONE
						   ? NONE
						   : follow(history->next, history->original);
	bool original_stays = original_end == NONE
							  ? history->held
							  : history->changes[original_end].to != 0;
	int length = append_chain(history, history->original, order, 0);
	int keeper = NONE;

	for (int i = 0; i < history->count; i++)
	{
		if (history->next[i] != NONE || i == original_end)
			continue;
		if (original_stays && !history->deferrable)
			return NONE;
		if (history->changes[i].to != 0)
		{
			if (keeper != NONE)
				return NONE;
			keeper = follow(history->previous, i);
		}
		else if (!original_stays)
			length = append_chain(history, follow(history->previous, i), order,
								  length);
	}
	return append_chain(history, keeper, order, length);
}

/*
 * Given a key's changes by moment, fills order with the indexes of those to
 * report, and returns how many they are.  Changes that are not the history of
 * a unique key stay as they are.
 */
int
key_history_order(const Change *changes, int count, int *order)
{
	KeyHistory history = {.changes = changes, .count = count, .original = NONE};
	int length = NONE;

	history.next = palloc(sizeof(int) * 2 * count);
	history.previous = history.next + count;
	for (int i = 0; i < count; i++)
		history.next[i] = history.previous[i] = NONE;

	if (find_original(&history))
	{
		/* Updates first, since an INSERT may have run after a later command. */
		link_equal_images(&history, false);
		link_equal_images(&history, true);
		if (link_the_rest(&history))
			length = order_chains(&history, order);
	}
	pfree(history.next);

	if (length != NONE)
		return length;
	for (int i = 0; i < count; i++)
		order[i] = i;
	return count;
}
