# shellcheck shell=bash
# server.sh
#	Throwaway servers.  PostgreSQL refuses to run as root, so root's run as nobody.

# The caller's connection settings must not lead a client to another server.
for variable in $(compgen -e PG); do
	[[ $variable == PG_* ]] || unset "$variable"
done

# server_directory PATH: create a directory that the servers may write to.
server_directory() {
	mkdir -p "$1"
	if ((UID == 0)); then
		chown nobody: "$1"
	fi
}

# as_server COMMAND...: run it under the account that runs the servers.
as_server() {
	if ((UID == 0)); then
		setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups \
			env USER=nobody LOGNAME=nobody HOME=/nonexistent "$@"
	else
		"$@"
	fi
}

# stop_server BINDIR DATA_DIRECTORY
stop_server() {
	if [[ -f $2/postmaster.pid ]]; then
		(cd / && as_server "$1/pg_ctl" stop -s -m immediate -D "$2")
	fi
}

free_port() {
	perl -MIO::Socket::INET -e 'print IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 1)->sockport'
}

# start_server BINDIR LOG [NAME=VALUE...]
#	Starts a server that lasts until the script ends, and points PATH, PGHOST
#	and the like at it.  It listens only on a socket in a private directory,
#	unless a setting says otherwise.  An empty LOG is removed with the server.
start_server() {
	local bindir=$1 log=$2 home setting
	shift 2
	home=$(mktemp -d -t stream_ring.XXXXXX)
	at_exit rm -rf "$home"
	server_directory "$home"

	export PATH=$bindir:$PATH PGHOST=$home PGUSER=postgres PGDATABASE=postgres PGDATA=$home/data
	export STREAM_RING_SERVER_LOG=${log:-$home/server.log}
	PGPORT=$(free_port)
	export PGPORT

	(cd / && quietly "$home/initdb.log" as_server initdb --no-sync --auth=trust \
		--username=postgres --encoding=UTF8 --locale=C)
	for setting in shared_preload_libraries=stream_ring listen_addresses= \
		"unix_socket_directories=$home" "port=$PGPORT" "$@"; do
		echo "${setting%%=*} = '${setting#*=}'"
	done >>"$PGDATA/postgresql.conf"

	at_exit stop_server "$bindir" "$PGDATA"
	(cd / && as_server pg_ctl start -s -l "$STREAM_RING_SERVER_LOG" 9>&-) ||
		die "$(cat "$STREAM_RING_SERVER_LOG")"
}

# For sanitize builds.  The server frees little at exit, and measures its stack
# by the addresses of locals.
export ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0:abort_on_error=1
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
