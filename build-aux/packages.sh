# shellcheck shell=sh
# Sourced by the scripts that need Debian or Ubuntu packages.

# Installs whichever of the named packages are missing, and says which those are.
need_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu; assuming that you have the equivalents of: $*"
        return
    fi
    missing=
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    echo "Installing missing packages:$missing"
    as_root=
    if [ "$(id -u)" -ne 0 ]; then
        as_root=sudo
        command -v sudo >/dev/null || {
            echo "Run this as root first: apt-get install$missing" >&2
            exit 1
        }
    fi
    $as_root apt-get update -qq
    # shellcheck disable=SC2086 # a list of names
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing >/dev/null
}
