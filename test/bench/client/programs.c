/*
 * programs.c
 *	  The two things done by other programs: pgbench's workload, and a restart.
 */
#include "programs.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * Run a program from PATH, which must succeed, and return all that it printed.
 */
static char *
run_program(const char *const *arguments)
{
	posix_spawn_file_actions_t actions;
	FILE *file = tmpfile();
	Buffer output = {0};
	pid_t child;
	int status;
	size_t length;

	if (file == NULL)
		fail("could not make a temporary file: %s", strerror(errno));
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, fileno(file), STDOUT_FILENO);
	posix_spawn_file_actions_adddup2(&actions, fileno(file), STDERR_FILENO);
	if (posix_spawnp(&child, arguments[0], &actions, NULL,
					 (char *const *) arguments, environ) != 0 ||
		waitpid(child, &status, 0) < 0)
		fail("could not run %s", arguments[0]);
	posix_spawn_file_actions_destroy(&actions);

	length = (size_t) lseek(fileno(file), 0, SEEK_END);
	if (pread(fileno(file), buffer_extend(&output, length), length, 0) < 0)
		fail("could not read the output of %s", arguments[0]);
	fclose(file);
	if (status != 0)
		fail("%s failed: %s", arguments[0], output.data);
	return output.data;
}

static double
number_after(const char *output, const char *label)
{
	const char *found = strstr(output, label);

	if (found == NULL)
		fail("pgbench did not print \"%s\"", label);
	return strtod(found + strlen(label), NULL);
}

/* Make pgbench's tables, with a branch for each client, unless they exist. */
void
pgbench_initialize(const Server *server, const Shape *shape)
{
	char *scale = shape_expand(shape, "--scale={clients}");

	if (server->driver->ask(server_connect(server, shape),
							"SELECT count(to_regclass('pgbench_accounts'))") ==
		0)
		free(run_program((const char *[]){"pgbench", "--initialize", "--quiet",
										  scale, server_address(server, shape),
										  NULL}));
	free(scale);
}

/* pgbench runs for whole seconds, so the time is rounded up. */
Tally
pgbench_run(const Server *server, const Shape *shape, double seconds)
{
	char clients[32];
	char jobs[32];
	char duration[32];
	char *output;
	Tally tally = {0};

	snprintf(clients, sizeof(clients), "--client=%" PRId64, shape->clients);
	snprintf(jobs, sizeof(jobs), "--jobs=%ld", sysconf(_SC_NPROCESSORS_ONLN));
	snprintf(duration, sizeof(duration), "--time=%.0f", ceil(seconds));
	output = run_program((const char *[]){
		"pgbench", "--no-vacuum", "--protocol=prepared", clients, jobs,
		duration, server_address(server, shape), NULL});

	tally.calls = tally.events =
		(int64_t) number_after(output, "actually processed: ");
	tally.seconds = (double) tally.calls / number_after(output, "\ntps = ");
	free(output);
	return tally;
}

void
restart_postgres(void)
{
	const char *command = getenv("BENCH_RESTART");

	if (command == NULL)
		fail("BENCH_RESTART does not hold a command that restarts PostgreSQL");
	free(run_program((const char *[]){"bash", "-c", command, NULL}));
}
