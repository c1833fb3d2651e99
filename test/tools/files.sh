# shellcheck shell=bash
# files.sh
#	Lists the code, by language: all of it, or what is under the paths in FILES.

read -ra paths <<<"${FILES:-.ci clients docs src test}"

# list_files FIND_TEST...
list_files() {
	find "${paths[@]}" \( -name node_modules -o -name dist -type d \) -prune -o -type f \( "$@" \) -print | sort
}

# list_scripts INTERPRETER_PATTERN
list_scripts() {
	list_files -perm -u+x | xargs -r awk "FNR == 1 && /^#!.*$1/ { print FILENAME } { nextfile }"
}

c_files() {
	list_files -name '*.[ch]'
}

perl_files() {
	{ list_files -name '*.p[lm]' && list_scripts perl; } | sort -u
}

python_files() {
	{ list_files -name '*.py' && list_scripts python; } | sort -u
}

javascript_files() {
	list_files -name '*.[jt]s' -o -name '*.mjs'
}

shell_files() {
	{ list_files -name '*.sh' && list_scripts 'sh$'; } | sort -u
}
