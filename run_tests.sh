#!/usr/bin/env bash
# Run the tests: ./run_tests.sh [--slow] [pytest's arguments]
set -euo pipefail
root=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
source "$root/scripts/environment.sh"
find_python dev

cd "$root"
exec "$PYTHON" -m pytest "$@"
