AC_PREREQ([2.69])
AC_INIT([cgrt], [0.3.0])
AC_CONFIG_SRCDIR([include/cgrt/cgrt.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([build-aux/m4])
AC_CONFIG_HEADERS([config.h])
AC_REQUIRE_AUX_FILE([tap-driver.sh])
AM_INIT_AUTOMAKE([1.16 foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_AWK
AM_PROG_AR
LT_INIT([disable-static])
AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([cgrt runs on Linux only])])

CGRT_CUDA
CGRT_CUDA_LIBRARY([cublas], [CUBLAS], [cublas_v2.h])
CGRT_CUDA_LIBRARY([cudnn], [CUDNN], [cudnn.h])
CGRT_UCX
CGRT_MPI

AC_ARG_ENABLE([werror],
  [AS_HELP_STRING([--enable-werror], [treat warnings in the library and command as errors])],
  [], [enable_werror=no])
AM_CONDITIONAL([WERROR], [test "$enable_werror" = yes])

AC_ARG_VAR([PYTHON], [a Python 3 with NumPy, for the tests of the command])
AC_CACHE_CHECK([for a Python with NumPy], [ac_cv_path_PYTHON],
  [AC_PATH_PROGS_FEATURE_CHECK([PYTHON], [python3],
    ["$ac_path_PYTHON" -c 'import numpy' 2>/dev/null && ac_cv_path_PYTHON=$ac_path_PYTHON ac_path_PYTHON_found=:],
    [ac_cv_path_PYTHON=python3])])
PYTHON=$ac_cv_path_PYTHON

AC_CONFIG_FILES([Makefile pkgconfig/cgrt.pc pkgconfig/cgrt-mpi.pc pkgconfig/cgrt-torch.pc
  pkgconfig/cgrt-usrbio.pc])
AC_OUTPUT

AC_MSG_RESULT([
cgrt $PACKAGE_VERSION
  prefix    $prefix
  compiler  $CC $CFLAGS
  CUDA      $cuda_summary
  cuBLAS    $have_cublas
  cuDNN     $have_cudnn
  UCX       $have_ucx
  MPI       $have_mpi
])
AS_IF([test $have_cuda = no && test "$with_cuda" != no],
  [AC_MSG_WARN([building WITHOUT CUDA, so cgrt will never use a GPU: $cuda_problem.
Name the toolkit with --with-cuda=DIR, or silence this with --without-cuda.])])
