#!/usr/bin/env bash
# Run the tests: ./run_tests.sh [--slow] [pytest's arguments]
set -euo pipefail
root=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
source "$root/scripts/environment.sh"
find_python dev

export AWS_EC2_METADATA_DISABLED=true  # no S3 client in a test may look for an instance's credentials
cd "$root"
exec "$PYTHON" -m pytest "$@"
