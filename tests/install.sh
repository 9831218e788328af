#!/usr/bin/env bash
# Installs the given wheel or folder into an empty environment, and uses it outside the checkout.
set -euo pipefail
package=$(realpath "$1")
tests=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "$package"

PATH=$work/env/bin:$PATH bash "$tests/first_use.sh"
