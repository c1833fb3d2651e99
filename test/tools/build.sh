# shellcheck shell=bash
# build.sh
#	Builds the extension and installs it into a private copy of PostgreSQL.
#
# Each PostgreSQL version and kind of build has a tree of its own, such as
# $WORK/pg15-test, which holds:
#
#	source/		a mirror of the checkout, where make runs.  Unlike the checkout,
#				it is readable by the account that runs the servers.
#	install/	PostgreSQL and the extension, laid out as under DESTDIR
#	run/		the results and logs of the latest "make test"

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Sets PG_CONFIG to a full path.  Without a server, it installs Debian's.
find_postgres() {
	local default_bindir
	need build
	if [[ -z ${PG_CONFIG:-} ]]; then
		default_bindir=$(pg_config --bindir 2>/dev/null) || true
		[[ -x $default_bindir/postgres && -f $(pg_config --includedir-server)/postgres.h ]] ||
			need postgres
		PG_CONFIG=pg_config
	fi
	command -v "$PG_CONFIG" >/dev/null || die "PG_CONFIG: $PG_CONFIG is not a program"
	PG_CONFIG=$(realpath -s "$(command -v "$PG_CONFIG")")
	export PG_CONFIG
}

# use_tree BUILD: choose the tree, and set the variables that describe it.
use_tree() {
	find_postgres
	build=$1
	case $build in
	release) copt= ;;
	test) copt='-DSTREAM_RING_FAULTS -DUSE_ASSERT_CHECKING -Werror' ;;
	coverage) copt='-DSTREAM_RING_FAULTS --coverage -Og' ;;
	sanitize)
		copt='-DSTREAM_RING_FAULTS -DUSE_ASSERT_CHECKING -O1'
		copt+=' -fsanitize=address,undefined -fno-sanitize-recover=all'
		;;
	*) die "BUILD must be release, test, sanitize or coverage" ;;
	esac
	major=$("$PG_CONFIG" --version | grep -oE '[0-9]+' | sed -n 1p)
	tree=$WORK/pg$major-$build
	bindir=$tree/install$("$PG_CONFIG" --bindir)
	# shellcheck disable=SC2034  # for the scripts that source this
	pkglibdir=$tree/install$("$PG_CONFIG" --pkglibdir)
}

# Keeps other scripts out of the tree, until unlock_tree or the script's end.
lock_tree() {
	exec 9>"$tree.lock"
	flock -n 9 || {
		echo "Waiting for $tree, which is in use.  (WORK=directory picks another.)" >&2
		flock 9
	}
	at_exit unlock_tree
}

unlock_tree() {
	flock -u 9
}

# pgxs_make DESTDIR ARGUMENT...: make, with the build's flags.  conda-forge's
# servers name a compiler that is not installed with them, and a warning that
# older compilers do not know.
pgxs_make() {
	local cflags
	cflags=$("$PG_CONFIG" --cflags)
	make -s -k -j"$(nproc)" PG_CONFIG="$PG_CONFIG" CC="${CC:-gcc}" DESTDIR="$1" \
		CFLAGS="${cflags/-Wmissing-variable-declarations/} $copt -idirafter $tools/include" "${@:2}"
}

# copy_postgres DESTDIR: PostgreSQL finds its files relative to its programs,
# so a copy that keeps their relative places uses only itself.
copy_postgres() {
	local directories prefix copied
	mapfile -t directories < <("$PG_CONFIG" --bindir --pkglibdir --sharedir)
	prefix=$(dirname "${directories[0]}")
	copied=$(rsync -rltR --chmod=a+rX,u+w --out-format=%n \
		--exclude='stream_ring*' --exclude=bitcode --exclude=man "${directories[@]}" "$1/")
	if [[ -d $prefix/conda-meta ]]; then
		awk -v bin="$prefix/bin/" -v destdir="$1" 'index($0, bin) == 1 { print destdir $0 }' <<<"$copied" |
			xargs -d '\n' "$tools/relocate" "$prefix" "$1"
	fi
}

# A tree that was built another way starts afresh.
mirror_checkout() {
	local recipe
	recipe="$root ${CC:-} $copt $("$PG_CONFIG")"
	if [[ $(cat "$tree/recipe" 2>/dev/null) != "$recipe" ]]; then
		rm -rf "$tree"
		mkdir "$tree"
		echo "$recipe" >"$tree/recipe"
	fi
	copy_checkout "$tree/source"
}

# AddressSanitizer's runtime must be loaded before the server's first malloc.  An
# empty instrumented library also starts it before any other library does: from
# inside p11-kit's call of bindtextdomain(), that deadlocks.
preload_sanitizer() {
	local first=$tree/asan_first.so
	"${CC:-gcc}" -shared -fsanitize=address -Wl,-z,initfirst -o "$first" -x c /dev/null
	mv "$bindir/postgres" "$bindir/postgres.plain"
	cat >"$bindir/postgres" <<-END
		#!/bin/bash
		LD_PRELOAD=$("${CC:-gcc}" -print-file-name=libasan.so):$first exec -a "\$0" "\$0.plain" "\$@"
	END
	chmod +x "$bindir/postgres"
}

build_tree() {
	mirror_checkout
	copy_postgres "$tree/install"
	pgxs_make "$tree/install" -C "$tree/source" install >&2
	if [[ $build == sanitize ]]; then
		preload_sanitizer
	fi
}
