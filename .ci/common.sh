# What the scripts for other versions and platforms share. Each installs into a scratch folder, and deletes it at the end.
set -euo pipefail
cd "$(dirname "$0")/.."

skip() {
    echo "SKIPPED: $0 needs $1." >&2
    exit 0
}

conda=$(command -v micromamba mamba conda | head -n 1 || true)
[ -n "$conda" ] || skip "micromamba, mamba or conda"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export OMP_NUM_THREADS=1

# Usage: within SECONDS COMMAND...
within() { timeout --kill-after=10 "$@" </dev/null; }

# Scripts that run side by side take turns, since they share the installers' caches. A failure gets a second try.
download() {
    local once=(flock --close .ci/common.sh timeout --kill-after=10 300 "$@")
    "${once[@]}" </dev/null || "${once[@]}" </dev/null
}

# Usage: from_conda_forge FOLDER ARGUMENT...
from_conda_forge() {
    download "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# Usage: from_pypi PYTHON ARGUMENT...
from_pypi() {
    download "$1" -m pip install --quiet --quiet --disable-pip-version-check --only-binary=:all: "${@:2}"
}

# Usage: emulator FILE PACKAGE...    Installs Debian's packages, unless that file of theirs is there.
emulator() {
    [ "$(uname -sm)" = "Linux x86_64" ] || skip "Linux on x86-64"
    [ -e "$1" ] && return
    command -v apt-get >/dev/null && [ "$(id -u)" = 0 ] || skip "Debian's ${*:2}"
    download apt-get update --quiet=2
    download apt-get install --quiet=2 --yes --no-install-recommends "${@:2}" >/dev/null
}

# Usage: foreign_python SUBDIR "CONDA PACKAGES" --platform=TAG...
# Puts another platform's Python in $scratch/python and its wheels in $scratch/site, by way of $scratch/native.
foreign_python() {
    from_conda_forge "$scratch/native" python=3.12 pip
    from_conda_forge "$scratch/python" --platform "$1" python=3.12 $2
    from_pypi "$scratch/native/bin/python" --no-compile --no-deps --requirement .ci/wheels.txt --target "$scratch/site" "${@:3}"
}

# For pytest under an emulator: derivatives, the factorisation, a sparse solve and a batch on threads.
SHORT_SELECTION=(
    -p no:cacheprovider
    "tests/compiler/test_random_programs.py::test_each_operator[native]"
    "tests/linalg/test_ldl.py::test_inertia_and_residuals[native-8-saddle_point]"
    "tests/linalg/test_sequence.py::test_inertia_and_residuals_along_a_sequence[8-saddle_point]"
    tests/test_platform.py
)
