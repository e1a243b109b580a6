#!/bin/sh
# Installs the system packages that the library, the tests, the command line and the Python module
# need, where they are missing; with the argument "library", only the library's. Without root or apt
# it prints the command instead.
set -eu

missing=""

need_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    ${CXX:-c++} -E -x c++ - >/dev/null 2>&1 || missing="$missing $2"
}

need_header nlohmann/json.hpp nlohmann-json3-dev
if [ "${1:-}" != library ]; then
  python_headers=$(.venv/bin/python -c "import sysconfig; print(sysconfig.get_path('include'))")
  need_header "$python_headers/Python.h" python3-dev
  need_header gtest/gtest.h libgtest-dev
  need_header gmock/gmock.h libgmock-dev
  need_header CLI/CLI.hpp libcli11-dev
  command -v mpicxx >/dev/null || missing="$missing libopenmpi-dev"
  command -v mpirun >/dev/null || missing="$missing openmpi-bin"
  command -v ip >/dev/null || [ -x /sbin/ip ] || missing="$missing iproute2"
fi

if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  [ "${1:-}" = library ] || command -v ccache >/dev/null || missing="$missing ccache"
  if [ -n "$missing" ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing
  fi
elif [ -n "$missing" ]; then
  echo "Some system packages are missing. On Debian or Ubuntu, install them with" >&2
  echo "    sudo apt-get install$missing" >&2
  exit 1
fi
