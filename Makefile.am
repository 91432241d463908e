ACLOCAL_AMFLAGS = -I build-aux/m4

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h \
	-I$(srcdir)/include -I$(srcdir)/src -I$(srcdir)/kernels
# No contraction: the kernels ask for each fused multiply-add that they want.
COMMON_CFLAGS = -std=c11 -pthread -ffp-contract=off -fno-math-errno -fvisibility=hidden \
	-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
AM_CFLAGS = $(COMMON_CFLAGS)
SOURCE_CFLAGS = $(COMMON_CFLAGS) -Wconversion
AM_NVCCFLAGS = -std=c++17 -I$(srcdir)/include -I$(srcdir)/kernels $(NVCC_ARCH_FLAGS) --compress-mode=size \
	--compiler-options=-fvisibility=hidden,-fno-exceptions,-Wall,-Wextra
if WERROR
SOURCE_CFLAGS += -Werror
AM_NVCCFLAGS += --Werror=all-warnings --compiler-options=-Werror
endif

pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = pkgconfig/cgrt.pc pkgconfig/cgrt-torch.pc pkgconfig/cgrt-usrbio.pc
EXTRA_DIST = CONTRIBUTING.md \
	bootstrap build-aux/cargo build-aux/nvcc-wrapper build-aux/packages.sh docs

include include/headers.am
include src/library.am
include kernels/kernels.am
include kernels/index/index.am
include src/cli/cli.am
include ffi/ffi.am
include tests/tests.am

# Folders in EXTRA_DIST are copied whole, with whatever was built in them.
dist-hook:
	find $(distdir) \( -name target -o -name __pycache__ -o -name .deps -o -name .dirstamp \
		-o -name '*.o' \) -prune -exec rm -rf {} +
