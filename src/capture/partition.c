/*
 * partition.c
 *	  Telling a mirror which of its rows are a partition's.
 *
 * It is told twice: in SQL, and as the bounds of the partition and of each one
 * above it.  Both are worked out from the parent and the bound, since the
 * partition itself may have been dropped.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "capture/partition.h"
#include "capture/scope.h"
#include "capture/shard.h"
#include "catalog/partition.h"
#include "format/event.h"
#include "catalog/open.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/guc.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "row_json/row_json_settings.h"
#include "util/catalog_rows.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"
#include "utils/ruleutils.h"

/* The writing of bounds, in the form that events have those columns in. */
typedef struct BoundWriter
{
	JsonWriter out;
	const CapturePlan *plan;
	int row_columns;
	int indexes[PARTITION_MAX_KEYS]; /* of the key's columns, in a row */
} BoundWriter;

/* A partition's bound as of a snapshot, which may be NULL. */
PartitionBoundSpec *
partition_bound(Oid partition, Snapshot snapshot)
{
	HeapTuple tuple = catalog_tuple(RelationRelationId, partition, snapshot);
	bool isnull = true;
	Datum bound = 0;

	if (HeapTupleIsValid(tuple))
		bound =
			SysCacheGetAttr(RELOID, tuple, Anum_pg_class_relpartbound, &isnull);
	if (isnull)
		elog(ERROR, "could not find the bound of partition %u", partition);
	return castNode(PartitionBoundSpec,
					stringToNode(TextDatumGetCString(bound)));
}

/* A hash partition's condition names its table by OID.  A tree walker. */
static bool
hashes(Node *node, void *context)
{
	if (node != NULL && IsA(node, FuncExpr) &&
		((FuncExpr *) node)->funcid == F_SATISFIES_HASH_PARTITION)
		return true;
	return node != NULL && expression_tree_walker(node, hashes, context);
}

/* Whether a mirror, which has only the captured columns, can test this. */
static bool
mirror_can_test(const CapturePlan *plan, Node *condition)
{
	Bitmapset *used = NULL;

	pull_varattnos(condition, 1, &used);
	for (int i = 0; i < plan->column_count; i++)
		used = bms_del_member(used, plan->columns[i].index + 1 -
										FirstLowInvalidHeapAttributeNumber);
	return bms_is_empty(used) && !hashes(condition, NULL);
}

static char *
condition_as_sql(Relation rel, Node *condition)
{
	int level = pin_settings(SETTINGS_STYLES | SETTINGS_SEARCH_PATH);
	char *sql = condition == NULL
					? "true"
					: deparse_expression(
						  condition,
						  deparse_context_for(RelationGetRelationName(rel),
											  RelationGetRelid(rel)),
						  false, false);

	unpin_settings(level);
	return sql;
}

/* Writes Consts for the key's first columns, as an object. */
static void
write_values(BoundWriter *writer, List *constants)
{
	RowValues row = {palloc0(writer->row_columns * sizeof(Datum)),
					 palloc0(writer->row_columns * sizeof(bool))};
	bool *wanted = palloc0(writer->row_columns * sizeof(bool));
	List *stringified = NIL;
	ListCell *cell;

	foreach(cell, constants)
	{
		int index = writer->indexes[foreach_current_index(cell)];

		row.values[index] = lfirst_node(Const, cell)->constvalue;
		row.nulls[index] = lfirst_node(Const, cell)->constisnull;
		wanted[index] = true;
	}
	json_write_row(&writer->out, writer->plan->row, row, wanted, &stringified);
	pfree(row.values);
	pfree(row.nulls);
	pfree(wanted);
}

/*
 * Writes an end of a range.  MINVALUE or MAXVALUE leaves out its column and the
 * later ones, and decides whether rows that equal the rest are in the range.
 */
static void
write_end(BoundWriter *writer, const char *name, List *datums, bool is_lower)
{
	bool inclusive = is_lower;
	List *constants = NIL;
	ListCell *cell;

	foreach(cell, datums)
	{
		PartitionRangeDatum *datum = lfirst_node(PartitionRangeDatum, cell);

		if (datum->kind != PARTITION_RANGE_DATUM_VALUE)
		{
			inclusive =
				is_lower == (datum->kind == PARTITION_RANGE_DATUM_MINVALUE);
			break;
		}
		constants = lappend(constants, datum->value);
	}
	appendStringInfo(&writer->out.buf, "\"%s\":", name);
	write_values(writer, constants);
	appendStringInfo(&writer->out.buf, ",\"%s_inclusive\":%s", name,
					 inclusive ? "true" : "false");
}

/* Writes a comma, unless an array has just begun. */
static void
begin_element(JsonWriter *out)
{
	if (out->buf.data[out->buf.len - 1] != '[')
		json_write_char(out, ',');
}

/* Writes the members for a bound that is not the default. */
static void
write_bound(BoundWriter *writer, const PartitionBoundSpec *bound)
{
	ListCell *cell;

	if (bound->strategy == PARTITION_STRATEGY_RANGE)
	{
		write_end(writer, "from", bound->lowerdatums, true);
		json_write_char(&writer->out, ',');
		write_end(writer, "to", bound->upperdatums, false);
		return;
	}
	json_write_text(&writer->out, "\"in\":[");
	foreach(cell, bound->listdatums)
	{
		begin_element(&writer->out);
		write_values(writer, list_make1(lfirst(cell)));
	}
	json_write_char(&writer->out, ']');
}

/* A default partition has the rows that no other has. */
static void
write_others(BoundWriter *writer, Relation parent)
{
	PartitionDesc partitions = RelationGetPartitionDesc(parent, false);
	List *others = NIL;
	ListCell *cell;

	/* The descriptor lasts only until the next catalog access. */
	for (int i = 0; i < partitions->nparts; i++)
		others = lappend_oid(others, partitions->oids[i]);
	json_write_text(&writer->out, "\"except\":[");
	foreach(cell, others)
	{
		PartitionBoundSpec *bound = partition_bound(lfirst_oid(cell), NULL);

		if (bound->is_default)
			continue;
		begin_element(&writer->out);
		json_write_char(&writer->out, '{');
		write_bound(writer, bound);
		json_write_char(&writer->out, '}');
	}
	json_write_char(&writer->out, ']');
}

/*
 * Writes an element of "bounds" for each level, from the top down to this one.
 * Returns false if a level is partitioned by an expression.
 */
static bool
write_levels(BoundWriter *writer, Relation rel, Oid parent_oid,
			 const PartitionBoundSpec *bound)
{
	Relation parent = table_open(parent_oid, AccessShareLock);
	PartitionKey key = RelationGetPartitionKey(parent);
	bool possible =
		key->partexprs == NIL &&
		(!parent->rd_rel->relispartition ||
		 write_levels(writer, rel, get_partition_parent(parent_oid, true),
					  partition_bound(parent_oid, NULL)));

	if (possible)
	{
		begin_element(&writer->out);
		json_write_text(&writer->out, "{\"columns\":[");
		for (int i = 0; i < key->partnatts; i++)
		{
			char *name = get_attname(parent_oid, key->partattrs[i], false);

			writer->indexes[i] = get_attnum(RelationGetRelid(rel), name) - 1;
			begin_element(&writer->out);
			escape_json(&writer->out.buf, name);
		}
		json_write_text(&writer->out, "],");
		if (bound->is_default)
			write_others(writer, parent);
		else
			write_bound(writer, bound);
		json_write_char(&writer->out, '}');
	}
	table_close(parent, NoLock);
	return possible;
}

static char *
bounds_member(const CapturePlan *plan, Relation rel, Oid parent,
			  const PartitionBoundSpec *bound)
{
	BoundWriter writer = {
		{.max_bytes = MAX_PAYLOAD_BYTES, .strict = plan->strict, .depth = 6},
		plan,
		RelationGetNumberOfAttributes(rel)};

	initStringInfo(&writer.out.buf);
	json_write_text(&writer.out, ",\"bounds\":[");
	if (!write_levels(&writer, rel, parent, bound))
		return "";
	json_write_char(&writer.out, ']');
	return pnstrdup(writer.out.buf.data, writer.out.buf.len);
}

static PartitionRows
describe_rows(const CapturePlan *plan, Relation rel, Oid parent_oid,
			  PartitionBoundSpec *bound)
{
	Relation parent = table_open(parent_oid, AccessShareLock);
	List *terms = map_partition_varattnos(
		list_concat(RelationGetPartitionQual(parent),
					get_qual_from_partbound(parent, bound)),
		1, rel, parent);
	PartitionRows rows = {terms ? (Node *) make_ands_explicit(terms) : NULL};

	table_close(parent, NoLock);
	rows.scope = scope_of_condition(plan, rel, rows.condition);
	if (mirror_can_test(plan, rows.condition))
	{
		rows.sql = condition_as_sql(rel, rows.condition);
		rows.bounds = bounds_member(plan, rel, parent_oid, bound);
	}
	return rows;
}

/*
 * The rows that a partition of the parent with that bound has, or had.  The
 * plan is for rel, which is any table of the same family.  The server
 * simplifies a partition key's expressions when it loads them, so this runs as
 * their owner.
 */
PartitionRows
partition_rows(const CapturePlan *plan, Relation rel, Oid parent,
			   PartitionBoundSpec *bound)
{
	int level = NewGUCNestLevel();
	PartitionRows rows;
	Oid user;
	int security;

	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(relid_owner(parent),
						   security | SECURITY_RESTRICTED_OPERATION);
	rows = describe_rows(plan, rel, parent, bound);
	AtEOXact_GUC(false, level);
	SetUserIdAndSecContext(user, security);
	if (rows.sql != NULL)
		rows.sql = shard_narrow(plan->shard_rows, rows.sql);
	return rows;
}

/* The same for a partition that is attached, and that the plan is for. */
PartitionRows
partition_own_rows(const CapturePlan *plan, Relation rel)
{
	Oid relid = RelationGetRelid(rel);

	return partition_rows(plan, rel, get_partition_parent(relid, true),
						  partition_bound(relid, NULL));
}

/*
 * The members of an event about a partition whose rows can be picked out.  name
 * is as from table_name_members.
 */
char *
partition_members(const char *name, const PartitionRows *rows)
{
	return psprintf(",\"partition\":{%s}%s%s", name,
					condition_member(rows->sql), rows->bounds);
}
