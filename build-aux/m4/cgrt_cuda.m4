# CGRT_CUDA: finds the toolkit. Sets have_cuda, cuda_summary, NVCC, CUDA_CPPFLAGS, CUDA_LIBDIR
# and NVCC_ARCH_FLAGS.
AC_DEFUN([CGRT_CUDA], [
AC_ARG_WITH([cuda],
  [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
    [use the CUDA toolkit in DIR (default: CUDA_PATH, then nvcc on PATH, else none)])],
  [], [with_cuda=auto])
AC_ARG_WITH([cuda-arch],
  [AS_HELP_STRING([--with-cuda-arch=LIST],
    [GPU architectures to compile for (default: 80,90a,100,120)])],
  [], [with_cuda_arch=80,90a,100,120])
AC_ARG_VAR([CUDA_PATH], [the CUDA toolkit's folder])
AC_ARG_VAR([NVCCFLAGS], [flags for nvcc (default: -O3)])
: "${NVCCFLAGS=-O3}"

have_cuda=no
cuda_summary="no (--without-cuda)"
AS_IF([test "$with_cuda" != no], [
  AC_MSG_CHECKING([for the CUDA toolkit])
  cuda_required=yes
  AS_CASE([$with_cuda],
    [yes|auto], [
      cuda_root=$CUDA_PATH
      AS_IF([test -z "$cuda_root"], [
        test "$with_cuda" = auto && cuda_required=no
        NVCC=`command -v nvcc` && cuda_root=`readlink -f "$NVCC" | sed 's,/bin/nvcc$,,'`])],
    [cuda_root=$with_cuda])
  NVCC=$cuda_root/bin/nvcc
  CUDA_LIBDIR=
  for folder in lib64 lib "lib/$host_cpu-linux-gnu"; do
    test -z "$CUDA_LIBDIR" && test -f "$cuda_root/$folder/libcudart_static.a" &&
      CUDA_LIBDIR=$cuda_root/$folder
  done
  cuda_version=`"$NVCC" --version 2>/dev/null | sed -n 's/.*release \(@<:@0-9.@:>@*\).*/\1/p'`
  AS_IF([test -z "$cuda_root"], [cuda_problem="no nvcc on PATH, and CUDA_PATH is not set"],
    [test -z "$cuda_version"], [cuda_problem="$NVCC does not run"],
    [test "${cuda_version%%.*}" -lt 13], [cuda_problem="$cuda_root is CUDA $cuda_version; 13.0 is needed"],
    [test -z "$CUDA_LIBDIR"], [cuda_problem="$cuda_root has no libcudart_static.a"],
    [have_cuda=yes])
  AS_IF([test $have_cuda = yes], [AC_MSG_RESULT([$cuda_root])], [
    AC_MSG_RESULT([no])
    cuda_summary="no ($cuda_problem)"
    AS_IF([test $cuda_required = yes], [AC_MSG_ERROR([$cuda_problem; or use --without-cuda])])])
])

AS_IF([test $have_cuda = yes], [
  test "$cuda_root" = /usr || CUDA_CPPFLAGS="-isystem $cuda_root/include"
  oldest=
  for arch in `echo "$with_cuda_arch" | sed 's/sm_//g; s/\.//g; s/@<:@,;@:>@/ /g'`; do
    number=${arch%@<:@af@:>@}
    AS_IF(["$NVCC" --list-gpu-code | grep -qx "sm_$number" && test "$number" -ge 80], [],
      [AC_MSG_ERROR([--with-cuda-arch has "$arch"; list architectures from 80 on that nvcc knows, such as 80,90a,100,120])])
    # Every sm_90 card runs sm_90a code, and the hopper path needs it.
    test "$arch" = 90 && arch=90a
    NVCC_ARCH_FLAGS="$NVCC_ARCH_FLAGS -gencode=arch=compute_$arch,code=sm_$arch"
    test -n "$oldest" && test "$oldest" -lt "$number" || oldest=$number
  done
  AS_IF([test -z "$oldest"], [AC_MSG_ERROR([--with-cuda-arch is empty])])
  NVCC_ARCH_FLAGS="$NVCC_ARCH_FLAGS -gencode=arch=compute_$oldest,code=compute_$oldest"
  cuda_summary="$cuda_version in $cuda_root, for $with_cuda_arch and PTX $oldest"
])
AC_SUBST([NVCC])
AC_SUBST([NVCC_ARCH_FLAGS])
AC_SUBST([CUDA_CPPFLAGS])
AC_SUBST([CUDA_LIBDIR])
AC_SUBST([have_cuda])
AM_CONDITIONAL([WITH_CUDA], [test $have_cuda = yes])
])

# CGRT_CUDA_LIBRARY(name, NAME, header): an optional library that is opened at run time, so only
# its header is needed here. Sets have_<name>, and defines CG_<NAME>_FOLDER.
AC_DEFUN([CGRT_CUDA_LIBRARY], [
AC_ARG_WITH([$1],
  [AS_HELP_STRING([--with-$1@<:@=DIR@:>@], [require $1, in DIR or the toolkit (default: use it if found)])],
  [], [with_$1=auto])
have_$1=no
AS_IF([test "$with_$1" != no && test $have_cuda = yes], [
  library_flags=
  library_folder=$CUDA_LIBDIR
  AS_CASE([$with_$1], [yes|auto], [], [
    library_flags="-isystem $with_$1/include"
    library_folder=$with_$1/lib
    test -d "$with_$1/lib64" && library_folder=$with_$1/lib64])
  saved_CPPFLAGS=$CPPFLAGS
  CPPFLAGS="$CPPFLAGS $library_flags $CUDA_CPPFLAGS"
  AC_CHECK_HEADER([$3], [have_$1=yes])
  CPPFLAGS=$saved_CPPFLAGS
  AS_CASE([$with_$1], [yes|auto], [], [test -f "$with_$1/include/$3" || have_$1=no])
  AS_IF([test $have_$1 = yes], [
    CUDA_CPPFLAGS="$library_flags $CUDA_CPPFLAGS"
    AC_DEFINE_UNQUOTED([CG_$2_FOLDER], ["$library_folder"], [Where else to look for $1.])])
])
AS_IF([test $have_$1 = no && test "$with_$1" != no && test "$with_$1" != auto],
  [AC_MSG_ERROR([--with-$1 needs the CUDA toolkit and $3])])
AC_SUBST([have_$1])
])
