/*
 * compat.h
 *	  Every difference between the supported versions of PostgreSQL.
 */
#ifndef SR_UTIL_COMPAT_H
#define SR_UTIL_COMPAT_H

#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 200000
#error "stream_ring supports PostgreSQL 15 to 19"
#endif

#if PG_VERSION_NUM >= 160000
#include "varatt.h"

#define RelationFileId(rel) \
	(((uint64) (rel)->rd_locator.spcOid << 32) | (rel)->rd_locator.relNumber)
#define RelationFile(rel) ((rel)->rd_locator)
#define compat_set_new_file relation_set_new_filelocator
#define compat_function_aclcheck(function, role, mode) \
	object_aclcheck(ProcedureRelationId, function, role, mode)
#define compat_owns_relation(relid, role) \
	object_ownercheck(RelationRelationId, relid, role)
#define compat_owns_schema(schema, role) \
	object_ownercheck(NamespaceRelationId, schema, role)
#define compat_tuplesort_copy_datum(sort, value, isnull) \
	tuplesort_getdatum(sort, true, true, value, isnull, NULL)
#define COMPAT_UPDATE_INDEXES TU_UpdateIndexes
#define compat_buffile_read BufFileReadExact
#define compat_all_settings(count) get_guc_variables(count)
#define compat_can_set_role member_can_set_role
#else
#define RelFileLocator RelFileNode
#define RelFileLocatorEquals RelFileNodeEquals
#define RelationFileId(rel) \
	(((uint64) (rel)->rd_node.spcNode << 32) | (rel)->rd_node.relNode)
#define RelationFile(rel) ((rel)->rd_node)
#define compat_set_new_file relation_set_new_filenode
#define compat_function_aclcheck pg_proc_aclcheck
#define compat_owns_relation pg_class_ownercheck
#define compat_owns_schema pg_namespace_ownercheck
#define compat_can_set_role is_member_of_role
#define compat_tuplesort_copy_datum(sort, value, isnull) \
	tuplesort_getdatum(sort, true, value, isnull, NULL)
#define COMPAT_UPDATE_INDEXES bool
#define compat_buffile_read(file, out, bytes) \
	do \
	{ \
		if (BufFileRead(file, out, bytes) != (size_t) (bytes)) \
			elog(ERROR, "unexpected end of temporary file"); \
	} while (0)
#define compat_all_settings(count) \
	(*(count) = GetNumConfigOptions(), get_guc_variables())

extern PGDLLEXPORT void _PG_init(void);
#endif

#if PG_VERSION_NUM >= 170000
#include "utils/wait_event.h"

#define compat_wait_event(name) WaitEventExtensionNew(name)
#define compat_json_lexer(json, bytes) \
	makeJsonLexContextCstringLen(NULL, json, bytes, GetDatabaseEncoding(), true)
#define COMPAT_ANALYZE_BLOCK_ARGS ReadStream *blocks
#else
#define TransamVariables ShmemVariableCache
#define compat_wait_event(name) PG_WAIT_EXTENSION
#define compat_json_lexer(json, bytes) \
	makeJsonLexContextCstringLen(json, bytes, GetDatabaseEncoding(), true)
#define COMPAT_ANALYZE_BLOCK_ARGS \
	BlockNumber block, BufferAccessStrategy strategy
#endif

#if PG_VERSION_NUM >= 180000
#include "rewrite/rewriteHandler.h"

/* The expression of a virtual generated column, or NULL for any other. */
#define compat_virtual_column(rel, attnum) \
	(TupleDescAttr(RelationGetDescr(rel), (attnum) -1)->attgenerated == \
			 ATTRIBUTE_GENERATED_VIRTUAL \
		 ? (Expr *) build_generation_expression(rel, attnum) \
		 : NULL)
#define compat_expand_virtual_columns(expression, rel) \
	expand_generated_columns_in_expr(expression, rel, 1)
#define compat_expand_columns(entry, index, columns) \
	expandRTE(entry, index, 0, VAR_RETURNING_DEFAULT, -1, false, NULL, columns)
#define compat_set_frozen_xid(rel, pages, tuples, xid) \
	vac_update_relstats(rel, pages, tuples, 0, 0, false, xid, \
						ReadNextMultiXactId(), NULL, NULL, false)
#else
#define compat_virtual_column(rel, attnum) ((Expr *) NULL)
#define compat_expand_virtual_columns(expression, rel) (expression)
#define compat_expand_columns(entry, index, columns) \
	expandRTE(entry, index, 0, -1, false, NULL, columns)
#define compat_set_frozen_xid(rel, pages, tuples, xid) \
	vac_update_relstats(rel, pages, tuples, 0, false, xid, \
						ReadNextMultiXactId(), NULL, NULL, false)
#endif

#if PG_VERSION_NUM >= 160000
#define compat_expression_pathkeys(root, expr, op, relids) \
	build_expression_pathkey(root, expr, op, relids, false)
#else
#define compat_expression_pathkeys(root, expr, op, relids) \
	build_expression_pathkey(root, expr, NULL, op, relids, false)
#endif

#if PG_VERSION_NUM >= 160000
#define compat_qualified_name(string) stringToQualifiedNameList(string, NULL)
#define compat_heap_update(rel, tid, tuple) \
	simple_heap_update(rel, tid, tuple, &(TU_UpdateIndexes){0})
#else
#define compat_qualified_name(string) stringToQualifiedNameList(string)
#define compat_heap_update simple_heap_update
#endif

#if PG_VERSION_NUM >= 170000
#define compat_holds_lock(tag, mode) LockHeldByMe(tag, mode, false)
#else
#define compat_holds_lock(tag, mode) LockHeldByMe(tag, mode)
#endif
#define compat_holds_relation_lock(relid, mode) \
	compat_holds_lock((&(LOCKTAG){MyDatabaseId, relid, 0, 0, LOCKTAG_RELATION, \
								  DEFAULT_LOCKMETHOD}), \
					  mode)

#if PG_VERSION_NUM >= 180000
#define COMPAT_RUN_ONCE_PARAMETER
#define COMPAT_RUN_ONCE
#else
#define COMPAT_RUN_ONCE_PARAMETER , bool once
#define COMPAT_RUN_ONCE , once
#endif

/* The rights that a statement needs left its range table's entries in 16. */
#if PG_VERSION_NUM >= 160000
#define compat_rights_of(item) ((item)->p_perminfo)
#define compat_take_range_table(plan, state) \
	((plan)->rtable = (state)->p_rtable, \
	 (plan)->permInfos = (state)->p_rteperminfos)
#else
#define compat_rights_of(item) ((item)->p_rte)
#define compat_take_range_table(plan, state) \
	((plan)->rtable = (state)->p_rtable)
#endif

/*
 * Whether a column is sure to have no nulls, as of the snapshot, or with NULL
 * at present.  From 18, attnotnull is also set by a constraint that is NOT
 * VALID, which says nothing of the rows that were there before it.
 */
#if PG_VERSION_NUM >= 180000
#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_constraint.h"
#include "utils/fmgroids.h"

static inline bool
compat_column_has_no_nulls(Form_pg_attribute column, Snapshot snapshot)
{
	bool validated = false;
	Relation catalog;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	if (!column->attnotnull)
		return false;
	catalog = table_open(ConstraintRelationId, AccessShareLock);
	ScanKeyInit(&key, Anum_pg_constraint_conrelid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(column->attrelid));
	scan = systable_beginscan(catalog, ConstraintRelidTypidNameIndexId, true,
							  snapshot, 1, &key);
	while (!validated && HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_constraint constraint = (Form_pg_constraint) GETSTRUCT(tuple);

		validated = constraint->contype == CONSTRAINT_NOTNULL &&
					constraint->convalidated &&
					extractNotNullColumn(tuple) == column->attnum;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return validated;
}
#else
#define compat_column_has_no_nulls(column, snapshot) ((column)->attnotnull)
#endif

/* A backend's entry in the activity snapshot, counting from 1. */
#if PG_VERSION_NUM >= 160000
#define compat_backend_at(index) pgstat_get_local_beentry_by_index(index)
#else
#define compat_backend_at(index) pgstat_fetch_stat_local_beentry(index)
#endif

#if PG_VERSION_NUM >= 190000
#define compat_index_beginscan(heap, index, snapshot, keys) \
	index_beginscan(heap, index, snapshot, NULL, keys, 0, 0)
#elif PG_VERSION_NUM >= 180000
#define compat_index_beginscan(heap, index, snapshot, keys) \
	index_beginscan(heap, index, snapshot, NULL, keys, 0)
#else
#define compat_index_beginscan(heap, index, snapshot, keys) \
	index_beginscan(heap, index, snapshot, keys, 0)
#endif

/* The parameters of a table access method's callbacks. */
#if PG_VERSION_NUM >= 190000
#define COMPAT_INSERT_OPTIONS uint32
#define COMPAT_DELETE_ARGS \
	uint32 options, Snapshot snapshot, Snapshot crosscheck, bool wait, \
		TM_FailureData *failure
#define COMPAT_UPDATE_ARGS \
	COMPAT_DELETE_ARGS, LockTupleMode *mode, COMPAT_UPDATE_INDEXES *indexes
#define COMPAT_REWRITE_HORIZON_ARGS TransactionId oldest_xmin, Snapshot snapshot
#define COMPAT_VACUUM_PARAMS const struct VacuumParams
#else
#define COMPAT_INSERT_OPTIONS int
#define COMPAT_DELETE_ARGS \
	Snapshot snapshot, Snapshot crosscheck, bool wait, \
		TM_FailureData *failure, bool changing_partition
#define COMPAT_UPDATE_ARGS \
	Snapshot snapshot, Snapshot crosscheck, bool wait, \
		TM_FailureData *failure, LockTupleMode *mode, \
		COMPAT_UPDATE_INDEXES *indexes
#define COMPAT_REWRITE_HORIZON_ARGS TransactionId oldest_xmin
#define COMPAT_VACUUM_PARAMS struct VacuumParams
#endif

/*
 * Building a jsonb value.  The state starts as zeros, and the push that closes
 * the outermost array or object returns the whole.
 */
#if PG_VERSION_NUM >= 190000
#include "utils/jsonb.h"

typedef JsonbInState CompatJsonbState;

static inline JsonbValue *
compat_push_jsonb(CompatJsonbState *state, JsonbIteratorToken token,
				  JsonbValue *value)
{
	pushJsonbValue(state, token, value);
	return state->result;
}
#else
typedef struct JsonbParseState *CompatJsonbState;

#define compat_push_jsonb pushJsonbValue
#endif

/* Delete a row, unless another has done so, or without wait is doing so. */
#if PG_VERSION_NUM >= 190000
#define compat_try_delete(rel, tid, wait, failure) \
	table_tuple_delete(rel, tid, GetCurrentCommandId(true), 0, SnapshotAny, \
					   InvalidSnapshot, wait, failure)
#else
#define compat_try_delete(rel, tid, wait, failure) \
	table_tuple_delete(rel, tid, GetCurrentCommandId(true), SnapshotAny, \
					   InvalidSnapshot, wait, failure, false)
#endif

/* Whether a publication names a table only to leave it out, with EXCEPT. */
#if PG_VERSION_NUM >= 190000
#define compat_is_excepted(table) ((table)->except)
#else
#define compat_is_excepted(table) false
#endif

/* A time that is out of range becomes an infinity, and raises no error. */
#if PG_VERSION_NUM >= 190000
#include "nodes/miscnodes.h"

#define compat_date_to_timestamptz(date) \
	date2timestamptz_safe(date, \
						  (Node *) &(ErrorSaveContext){T_ErrorSaveContext})
#define compat_timestamp_to_timestamptz(time) \
	timestamp2timestamptz_safe( \
		time, (Node *) &(ErrorSaveContext){T_ErrorSaveContext})
#else
#define compat_date_to_timestamptz(date) \
	date2timestamptz_opt_overflow(date, &(int){0})
#define compat_timestamp_to_timestamptz(time) \
	timestamp2timestamptz_opt_overflow(time, &(int){0})
#endif

/*
 * A tranche of LWLocks is made once, and named in each process.  From 19 its
 * name is kept in shared memory, and so is given when it is made.
 */
#if PG_VERSION_NUM >= 190000
#define compat_new_tranche(name) LWLockNewTrancheId(name)
#define compat_name_tranche(id, name) ((void) 0)
#else
#define compat_new_tranche(name) LWLockNewTrancheId()
#define compat_name_tranche(id, name) LWLockRegisterTranche(id, name)
#endif

#if PG_VERSION_NUM >= 190000
#define COMPAT_SIGNAL_ARGUMENTS postgres_signal_arg, pg_siginfo
#define compat_shared_hash ShmemInitHash
#define compat_table_beginscan(rel, snapshot) \
	table_beginscan(rel, snapshot, 0, NULL, 0)
#define compat_array_begin(iterator, array, storage) \
	array_iter_setup(iterator, array, (storage)->typlen, (storage)->typbyval, \
					 (storage)->typalign)
#define compat_array_next(iterator, isnull, index, storage) \
	array_iter_next(iterator, isnull, index)

/* Pruning may pin a page of the visibility map, for its caller to release. */
#define compat_prune_page(rel, buffer) \
	do \
	{ \
		Buffer map_page = InvalidBuffer; \
\
		heap_page_prune_opt(rel, buffer, &map_page, false); \
		if (BufferIsValid(map_page)) \
			ReleaseBuffer(map_page); \
	} while (0)
#else
#define COMPAT_SIGNAL_ARGUMENTS postgres_signal_arg
#define compat_shared_hash(name, entries, info, flags) \
	ShmemInitHash(name, entries, entries, info, flags)
#define compat_table_beginscan(rel, snapshot) \
	table_beginscan(rel, snapshot, 0, NULL)
#define compat_array_begin(iterator, array, storage) \
	array_iter_setup(iterator, array)
#define compat_array_next(iterator, isnull, index, storage) \
	array_iter_next(iterator, isnull, index, (storage)->typlen, \
					(storage)->typbyval, (storage)->typalign)
#define compat_prune_page heap_page_prune_opt
#endif

#endif
