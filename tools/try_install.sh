#!/usr/bin/env bash
# Installs the last commit in each way named, and runs tests/install against it outside the checkout.
# Every way compiles the library anew. docs/install.md describes them.
set -euo pipefail

if [ $# -lt 2 ]; then
  echo "usage: $0 VENV wheel|git|git-isolated|cmake..." >&2
  echo "VENV is a scratch virtual environment that has torch and scikit-build-core." >&2
  exit 2
fi
root=$(realpath "$(dirname "$0")/..")
bin=$(realpath "$1")/bin
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

try_cpp() {
  "$1" schedule zb-v --ranks 2 --microbatches 4
  cmake -S source/tests/install -B outside -DHeadrace_DIR="$("$1" info --cmake-dir)"
  cmake --build outside
  outside/main_job
}

try_package() {
  local job=source/tests/install/main_job.py
  "$bin/python" $job threads
  "$bin/python" -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 $job gloo --launched
  if [[ $("$bin/headrace" info) == *MPI* ]]; then
    mpirun --allow-run-as-root --oversubscribe -n 2 "$bin/python" $job mpi --launched
  fi
  try_cpp "$bin/headrace"
}

for way in "$@"; do
  mkdir "$scratch/$way"
  cd "$scratch/$way"
  git clone --quiet "$root" source
  case $way in
    wheel)  # by way of a source archive
      (cd source && "$bin/python" -c "import scikit_build_core.build as b; b.build_sdist('..')")
      "$bin/pip" wheel --no-cache-dir --no-build-isolation --no-deps headrace-*.tar.gz
      "$bin/pip" install --no-deps --force-reinstall headrace-*.whl
      try_package ;;
    git)
      "$bin/pip" install --no-cache-dir --no-build-isolation --no-deps --force-reinstall "git+file://$PWD/source"
      try_package ;;
    git-isolated)  # puts the pinned PyTorch into VENV
      "$bin/pip" uninstall --yes headrace
      "$bin/pip" install --no-cache-dir "git+file://$PWD/source"
      try_package ;;
    cmake)
      cmake -S source -B build -DCMAKE_UNITY_BUILD=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
        -DPython_EXECUTABLE="$bin/python"
      cmake --build build
      cmake --install build --prefix prefix
      rm -r build source/headrace
      try_cpp prefix/bin/headrace ;;
    *) echo "$0: $way is none of wheel, git, git-isolated and cmake." >&2; exit 2 ;;
  esac
  echo "$way: in order"
done
