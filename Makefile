# make, make install and make installcheck are plain PGXS.  Each target in
# TOOLS runs a script that installs what it needs and works outside the
# checkout; test/tools/README.md describes them.

here := $(patsubst %/,%,$(dir $(firstword $(MAKEFILE_LIST))))
sources = $(sort $(patsubst $(here)/%,%,$(wildcard $(addprefix $(here)/,$(1)))))

TOOLS = accept bench coverage deb demo dist format fuzz lint psql sanitize soak \
	test test-all test-package test-targets torture

# The tools must start on a machine that has no pg_config yet.
ifneq ($(filter-out $(TOOLS),$(or $(MAKECMDGOALS),all)),)

EXTENSION = stream_ring
EXTVERSION := $(shell $(here)/test/tools/version)
INSTALL_SQL = $(EXTENSION)--$(EXTVERSION).sql
UPGRADE_SQL = $(patsubst sql/upgrade/%,$(EXTENSION)--%--$(EXTVERSION).sql,$(call sources,sql/upgrade/[0-9]*))
DATA_built = $(INSTALL_SQL) $(UPGRADE_SQL)

MODULE_big = stream_ring
OBJS = $(patsubst %.c,%.o,$(call sources,src/*.c src/*/*.c))
PG_CPPFLAGS = -iquote $(here)/src -MMD -MP
EXTRA_CLEAN = $(OBJS:.o=.d)
override with_llvm = no

REGRESS = $(basename $(notdir $(call sources,sql/*.sql)))
REGRESS_OPTS = --load-extension=$(EXTENSION) --encoding=UTF8 --no-locale
ISOLATION = $(basename $(notdir $(call sources,test/specs/*.spec)))
ISOLATION_OPTS = $(REGRESS_OPTS) --inputdir=$(here)/test

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
ifeq ($(wildcard $(PGXS)),)
$(error PostgreSQL's server development files are missing; install them or set PG_CONFIG)
endif
include $(PGXS)

# The codecs that the server was built with.
SHLIB_LINK += $(filter -llz4 -lzstd,$(LIBS))

ifeq ($(PORTNAME),linux)
SHLIB_LINK += -Wl,--version-script=$(here)/src/exports.map
endif

$(INSTALL_SQL): $(call sources,sql/install/*.sql) sql/install
	cat $(filter %.sql,$^) >$@

$(UPGRADE_SQL): $(EXTENSION)--%--$(EXTVERSION).sql: \
		$(call sources,sql/install sql/install/*.sql sql/upgrade/* sql/upgrade/*/*.sql test/tools/upgrade-script)
	$(here)/test/tools/upgrade-script $* >$@

$(OBJS): %.o: %.c Makefile
	@$(MKDIR_P) $(@D)
	$(CC) $(CFLAGS) $(CPPFLAGS) -c -o $@ $<

-include $(OBJS:.o=.d)

endif

.PHONY: $(TOOLS)

accept coverage deb dist format fuzz lint sanitize test test-all test-package test-targets torture:
	@$(here)/test/tools/$@

bench demo soak:
	@$(here)/test/$@/run

psql:
	@$(here)/test/tools/with-server psql
