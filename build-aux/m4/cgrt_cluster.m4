# CGRT_UCX: UCX is opened at run time, so only its header is needed here. Sets have_ucx and
# UCX_CPPFLAGS, and defines CG_UCX_FOLDER.
AC_DEFUN([CGRT_UCX], [
AC_ARG_WITH([ucx],
  [AS_HELP_STRING([--with-ucx@<:@=DIR@:>@], [require UCX 1.13 or later (default: use it if found)])],
  [], [with_ucx=auto])
have_ucx=no
ucx_folder=NULL
AS_CASE([$with_ucx], [yes|no|auto], [], [
  UCX_CPPFLAGS="-isystem $with_ucx/include"
  ucx_folder="\"$with_ucx/lib\""])
AS_IF([test "$with_ucx" != no], [
  saved_CPPFLAGS=$CPPFLAGS
  CPPFLAGS="$CPPFLAGS $UCX_CPPFLAGS"
  AC_CHECK_DECL([UCP_OP_ATTR_FIELD_MEMH], [have_ucx=yes], [], [[#include <ucp/api/ucp.h>]])
  CPPFLAGS=$saved_CPPFLAGS
  test -z "$UCX_CPPFLAGS" || test -f "$with_ucx/include/ucp/api/ucp.h" || have_ucx=no])
AS_IF([test $have_ucx = yes],
  [AC_DEFINE_UNQUOTED([CG_UCX_FOLDER], [$ucx_folder], [Where else to look for UCX, or NULL.])],
  [test "$with_ucx" != no && test "$with_ucx" != auto],
  [AC_MSG_ERROR([--with-ucx needs ucp/api/ucp.h from UCX 1.13 or later])])
AC_SUBST([UCX_CPPFLAGS])
AC_SUBST([have_ucx])
])

# CGRT_MPI: finds MPI through pkg-config, unless MPI_CFLAGS and MPI_LIBS say where it is. Sets
# have_mpi.
AC_DEFUN([CGRT_MPI], [
AC_ARG_WITH([mpi],
  [AS_HELP_STRING([--with-mpi], [require MPI, for libcgrt-mpi and cgrt-mpi (default: use it if found)])],
  [], [with_mpi=auto])
AC_ARG_VAR([MPI_CFLAGS], [compiler flags for MPI (default: from pkg-config)])
AC_ARG_VAR([MPI_LIBS], [linker flags for MPI (default: from pkg-config)])
have_mpi=no
AS_IF([test "$with_mpi" != no], [
  AC_MSG_CHECKING([for MPI])
  for package in mpi-c ompi-c mpich; do
    AS_IF([test -z "$MPI_LIBS" && ${PKG_CONFIG-pkg-config} --exists $package 2>/dev/null], [
      MPI_CFLAGS=`${PKG_CONFIG-pkg-config} --cflags $package`
      MPI_LIBS=`${PKG_CONFIG-pkg-config} --libs $package`])
  done
  saved_CPPFLAGS=$CPPFLAGS
  saved_LIBS=$LIBS
  CPPFLAGS="$CPPFLAGS $MPI_CFLAGS"
  LIBS="$MPI_LIBS $LIBS"
  AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <mpi.h>]], [[return MPI_Finalize();]])], [have_mpi=yes])
  CPPFLAGS=$saved_CPPFLAGS
  LIBS=$saved_LIBS
  AC_MSG_RESULT([$have_mpi])
  AS_IF([test $have_mpi = no && test "$with_mpi" != auto],
    [AC_MSG_ERROR([--with-mpi found no MPI; install one, or set MPI_CFLAGS and MPI_LIBS])])])
AM_CONDITIONAL([WITH_MPI], [test $have_mpi = yes])
])
