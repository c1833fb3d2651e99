# Builds the benchmark client into the current directory, which may be any:
#	make -f test/bench/client/Makefile

source_dir := $(dir $(lastword $(MAKEFILE_LIST)))
sources := $(wildcard $(source_dir)*.c)

CFLAGS ?= -O2 -g
override CFLAGS += -std=c11 -D_GNU_SOURCE -pthread -Wall -Wextra -Wshadow \
	-Wno-missing-field-initializers $(shell pkg-config --cflags libpq)
LDLIBS = $(shell pkg-config --libs libpq hiredis libnats) -lm

bench: $(sources) $(wildcard $(source_dir)*.h)
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $(sources) $(LDLIBS)
