# shellcheck shell=bash
# common.sh
#	What every script here starts from: the directories, and how to fail.

set -euo pipefail
shopt -s nullglob
umask 022

# A script's own runs of make are independent of the make that called it.
unset MAKEFLAGS MAKELEVEL MFLAGS

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
tools=$root/test/tools

die() {
	echo "$*" >&2
	exit 1
}

# own_directory PATH: create it, and refuse one that another user put there.
own_directory() {
	mkdir -p "$1"
	[[ -O $1 ]] || die "$1 belongs to another user"
	realpath "$1"
}

# Neither is under $HOME, which the account that runs the servers may not read.
WORK=$(own_directory "${WORK:-${TMPDIR:-/tmp}/stream_ring-$UID-$(cksum <<<"$root" | cut -d' ' -f1)}")
CACHE=$(own_directory "${CACHE:-/var/tmp/stream_ring-$UID}")
export WORK CACHE

# at_exit COMMAND...: run it when the script ends, before those given earlier.
exit_commands=
at_exit() {
	exit_commands="$(printf '%q ' "$@") || true; $exit_commands"
}
trap 'eval "$exit_commands"' EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

# quietly LOG COMMAND...: show the command's output only if it fails.
quietly() {
	"${@:2}" >"$1" 2>&1 || {
		cat "$1" >&2
		exit 1
	}
}

# need GROUP...: install what is missing of these groups in the file "packages".
need() {
	"$tools/need" "$@"
}

# last_tally FILE: its line "N passed, N failed".  A run that ended without one
# counts as a failure.
last_tally() {
	tail -n 1 "$1" | grep -Ex '[0-9]+ passed, [0-9]+ failed' || echo '0 passed, 1 failed'
}

# sum_tallies: adds up such lines, and fails if any test did.
sum_tallies() {
	awk '{ passed += $1; failed += $3 }
		END { printf "%d passed, %d failed\n", passed, failed; exit (failed > 0) }'
}

# copy_checkout DIRECTORY: leaves out what git ignores.  A file is copied, and so
# looks new to make, only if its contents changed.
copy_checkout() {
	rsync -rlp --checksum --delete --chmod=a+rX,u+w --exclude=/.git --exclude='*.gcno' \
		--exclude="${WORK#"$root"}" --exclude-from="$root/.gitignore" "$root/" "$1/"
}
