# Creates a lease's work directory $1, and checks that recipe $2 can build in it. Otherwise it removes the
# directory, prints "PROBLEM|REMEDY" and exits with 1, or with 28 (ENOSPC) if the disk is full.

directory=$1 recipe=$2 work_dir=${1%/*}

fail() {
    rm -rf "$directory"
    echo "$1|$2"
    exit "${3:-1}"
}

fail_write() {
    [[ $2 =~ No\ space\ left|quota\ exceeded ]] && fail "the disk of $1 is full" "free space there" 28
    fail "its user cannot write to $1 (${2##*: })" "make that directory writable"
}

for program in flock pkill setsid tar timeout; do
    type -P $program >/dev/null || fail "it has no $program" "install GNU tar, coreutils, procps and util-linux"
done

# Only a write finds an exceeded quota.
error=$({ mkdir -p -m 700 "$directory" && head -c 1M /dev/zero >"$directory/probe"; } 2>&1) ||
    fail_write "$work_dir" "$error"

if [[ $recipe == rpmbuild ]]; then # the other recipes build in mock's directory
    chmod +x "$directory/probe" && [[ -x $directory/probe ]] ||
        fail "$work_dir (work_dir) is mounted noexec" "remount it with exec, or set work_dir"
fi
rm "$directory/probe"
