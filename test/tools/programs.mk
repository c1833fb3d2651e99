# Builds test/model/NAME.c or test/fuzz/NAME.c as OUT/model/NAME or
# OUT/fuzz/NAME, with the parts of src that need no server.

plain_sources := $(wildcard src/storage/page.c src/storage/window.c)
headers := $(wildcard src/*.h src/*/*.h test/model/*.h test/fuzz/*.h)

flags := -g -O2 -Wall -fno-strict-aliasing -fwrapv $(COPT) \
	-D_GNU_SOURCE -DFRONTEND -DUSE_ASSERT_CHECKING -iquote src \
	$(addprefix -isystem ,$(shell $(PG_CONFIG) --includedir-server --includedir))
libraries := $(addprefix -L,$(shell $(PG_CONFIG) --pkglibdir --libdir)) \
	-lpgcommon -lpgport -lm

$(OUT)/%: test/%.c $(plain_sources) $(headers) test/tools/programs.mk
	@mkdir -p $(@D)
	$(CC) $(flags) -o $@ $< $(plain_sources) $(libraries)
