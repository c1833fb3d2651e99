/*
 * scope.c
 *	  Which values of their headers the rows that meet a condition can have.
 *
 * A partition's TRUNCATE and a backfill's marks have a condition, which often
 * names one tenant.  Other tenants' readers should not be told of it.  But a
 * reader that misses such an event is left with rows that are gone.  So this
 * knows only "column = constant" and "column IN (constants)", and only for
 * types whose equal values have equal headers.
 */
#include "postgres.h"

#include "capture/scope.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "util/compat.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

static bool
is_exact_equality(Oid opno, Oid column_type, Oid collation)
{
	switch (get_opcode(opno))
	{
		case F_INT2EQ:
		case F_INT24EQ:
		case F_INT4EQ:
		case F_INT48EQ:
		case F_INT8EQ:
		case F_INT84EQ:
			return column_type == INT2OID || column_type == INT4OID ||
				   column_type == INT8OID;
		case F_TEXTEQ:
			return (column_type == TEXTOID || column_type == VARCHAROID) &&
				   OidIsValid(collation) &&
				   get_collation_isdeterministic(collation);
		case F_UUID_EQ:
			return column_type == UUIDOID;
		default:
			return false;
	}
}

/* Add a value as a header has it.  An integer is a string under exact_text. */
static void
push_value(CompatJsonbState *state, Datum value, Oid type)
{
	Oid output;
	bool varlena;
	char *text;

	getTypeOutputInfo(type, &output, &varlena);
	text = OidOutputFunctionCall(output, value);
	compat_push_jsonb(
		state, WJB_ELEM,
		&(JsonbValue){.type = jbvString,
					  .val.string = {.len = (int) strlen(text), .val = text}});
	if (type == INT2OID || type == INT4OID || type == INT8OID)
		compat_push_jsonb(state, WJB_ELEM,
						  &(JsonbValue){.type = jbvNumeric,
										.val.numeric = int64_to_numeric(
											pg_strtoint64(text))});
}

/* Add the member that lists a column's values, given one or an array. */
static void
push_member(CompatJsonbState *state, char *name, const Const *values)
{
	compat_push_jsonb(
		state, WJB_KEY,
		&(JsonbValue){.type = jbvString,
					  .val.string = {.len = (int) strlen(name), .val = name}});
	compat_push_jsonb(state, WJB_BEGIN_ARRAY, NULL);
	if (type_is_array(getBaseType(values->consttype)))
	{
		ArrayType *array = DatumGetArrayTypeP(values->constvalue);
		ArrayIterator iterator = array_create_iterator(array, 0, NULL);
		Datum value;
		bool isnull;

		while (array_iterate(iterator, &value, &isnull))
			if (!isnull)
				push_value(state, value, getBaseType(ARR_ELEMTYPE(array)));
	}
	else
		push_value(state, values->constvalue, getBaseType(values->consttype));
	compat_push_jsonb(state, WJB_END_ARRAY, NULL);
}

/* Add a member if one of the terms that AND joins is of a known form. */
static void
push_term(CompatJsonbState *state, const CapturePlan *plan, Relation rel,
		  Node *term)
{
	const OpExpr *one = (OpExpr *) term;
	const ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) term;
	bool is_any = IsA(term, ScalarArrayOpExpr) && any->useOr;
	List *args;
	Var *column;
	Const *values;

	if (!is_any && !(IsA(term, OpExpr) && list_length(one->args) == 2))
		return;
	args = is_any ? any->args : one->args;
	column = linitial(args);
	values = lsecond(args);
	if (IsA(column, RelabelType))
		column = (Var *) ((RelabelType *) column)->arg;
	if (IsA(column, Var) && IsA(values, Const) && !values->constisnull &&
		list_member_int(plan->header_attnums, column->varattno) &&
		is_exact_equality(is_any ? any->opno : one->opno,
						  getBaseType(column->vartype),
						  is_any ? any->inputcollid : one->inputcollid))
		push_member(state,
					get_attname(RelationGetRelid(rel), column->varattno, false),
					values);
}

/*
 * An object with an array of values for each header that the condition limits.
 * The plan and the condition are both for rel.  condition may be NULL.
 */
Jsonb *
scope_of_condition(const CapturePlan *plan, Relation rel, Node *condition)
{
	CompatJsonbState state = {0};
	ListCell *cell;

	compat_push_jsonb(&state, WJB_BEGIN_OBJECT, NULL);
	if (plan->header_attnums != NIL)
		foreach(cell, make_ands_implicit(
						  (Expr *) eval_const_expressions(NULL, condition)))
			push_term(&state, plan, rel, lfirst(cell));
	return JsonbValueToJsonb(compat_push_jsonb(&state, WJB_END_OBJECT, NULL));
}
