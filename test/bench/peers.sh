# shellcheck shell=bash
# peers.sh
#	Starts the benchmark's own Redis, Valkey and NATS servers, until the script ends.
#
# An address is exported only once the server's own log says that it listens
# there, so the benchmark never reaches a server that it did not start.

stop_peer() {
	kill "$1" 2>/dev/null && wait "$1"
}

# start_peer VARIABLE DIRECTORY READY_TEXT COMMAND...
#	Runs the command in the directory, with a free port as its last argument, and
#	exports the port as VARIABLE_TCP.
start_peer() {
	local variable=$1 directory=$2 ready=$3 port pid deadline=$((SECONDS + 20))
	shift 3
	port=$(free_port)
	mkdir "$directory"
	: >"$directory/log"
	(cd "$directory" && exec "$@" "$port") >>"$directory/log" 2>&1 9>&- &
	pid=$!
	at_exit stop_peer "$pid"
	until grep -q "$ready" "$directory/log"; do
		if ((SECONDS > deadline)) || ! kill -0 "$pid" 2>/dev/null; then
			die "$1 did not start: $(cat "$directory/log")"
		fi
		sleep 0.05
	done
	export "${variable}_TCP=$port"
}

# start_redis VARIABLE DIRECTORY PROGRAM OPTION...
start_redis() {
	start_peer "$1" "$2" '[Rr]eady to accept connections' "${@:3}" \
		--save '' --unixsocket "$2/socket" --bind 127.0.0.1 --port
	export "$1_UNIX=$2/socket"
}

# start_redis_pair VARIABLE DIRECTORY PROGRAM
#	One server without persistence, and one that flushes every write.  Neither
#	pauses to take a snapshot or to rewrite its log.
start_redis_pair() {
	start_redis "$1" "$2" "$3" --appendonly no
	start_redis "$1_FSYNC" "$2-fsync" "$3" --appendonly yes --appendfsync always \
		--auto-aof-rewrite-percentage 0
	versions+=("$("$3" --version | cut -d' ' -f1-3 | sed 's/ server v=/ /')")
}

# start_peers DIRECTORY: also adds each program's name and version to "versions".
start_peers() {
	local PATH=$PATH:/usr/sbin
	start_redis_pair BENCH_REDIS "$1/redis" redis-server
	if command -v valkey-server >/dev/null; then
		start_redis_pair BENCH_VALKEY "$1/valkey" valkey-server
	fi
	start_peer BENCH_NATS "$1/nats" 'Server is ready' \
		nats-server --jetstream --store_dir . --addr 127.0.0.1 --port
	versions+=("$(nats-server --version | sed 's/: v/ /')")
}
