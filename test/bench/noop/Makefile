# Builds the module that does nothing, for the benchmark's ceilings.

MODULES = noop

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
