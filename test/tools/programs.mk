# Builds test/model/NAME.c or test/fuzz/NAME.c as OUT/model/NAME or
# OUT/fuzz/NAME, with the parts of src that need no server.

plain_sources := $(wildcard src/format/*.c)
# A program may also include a source file.
included := $(wildcard src/*.h src/*/*.[ch] test/model/*.h test/fuzz/*.h)

flags := $(CFLAGS) -D_GNU_SOURCE -DFRONTEND -DUSE_ASSERT_CHECKING -iquote src \
	$(addprefix -isystem ,$(shell $(PG_CONFIG) --includedir-server --includedir))
libraries := $(addprefix -L,$(shell $(PG_CONFIG) --pkglibdir --libdir)) \
	-lpgcommon -lpgport -lm $(filter -llz4 -lzstd,$(shell $(PG_CONFIG) --libs))

$(OUT)/%: test/%.c $(plain_sources) $(included) test/tools/programs.mk
	@mkdir -p $(@D)
	$(CC) $(flags) -o $@ $< $(plain_sources) $(libraries)
