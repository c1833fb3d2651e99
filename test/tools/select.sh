# shellcheck shell=bash
# select.sh
#	Finds the tests to run.  Source it after common.sh.

# shellcheck disable=SC2034  # for the scripts that source this
model=() regress=() isolation=() tap=()

# select_tests [PATTERN...]
#	Fills the arrays model, regress, isolation and tap with test names.  A
#	pattern is a kind of test, a test's name or its path, and may have wildcards.
#	The default is $TESTS, or else everything.
select_tests() {
	local patterns=("$@") pattern
	local -A matched=()
	(($# > 0)) || read -ra patterns <<<"${TESTS:-*}"

	select_kind model test/model c
	select_kind regress sql sql
	select_kind isolation test/specs spec
	select_kind tap test/t pl
	for pattern in "${patterns[@]}"; do
		[[ -n ${matched[$pattern]:-} ]] || die "No test matches \"$pattern\"."
	done
}

# select_kind KIND DIRECTORY EXTENSION
select_kind() {
	local -n names=$1
	local LC_ALL=C file name pattern chosen
	for file in "${root:?}/$2"/*."$3"; do
		name=$(basename "$file" ".$3")
		chosen=
		for pattern in "${patterns[@]}"; do
			# shellcheck disable=SC2053  # the pattern's wildcards are meant
			if [[ $pattern == "$1" || $name == $pattern || $2/$name.$3 == $pattern ]]; then
				matched[$pattern]=1 chosen=1
			fi
		done
		[[ -z $chosen ]] || names+=("$name")
	done
}
