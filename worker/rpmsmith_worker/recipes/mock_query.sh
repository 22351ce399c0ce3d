# Runs the function $1 of query.sh in a root of mock. The remaining arguments are mock's.

config=$PWD/job/mock/@query.cfg
{ cat "$CHROOT_CONFIG" && printf "\nuploads = '%s'\n" "$IN" && cat job/mock/query; } >"$config" || exit
# mock discards a cached root that is older than its configuration.
touch -r "$CHROOT_CONFIG" "$config"
# A spec could write to the package cache, which later roots would be made from.
mock -r "$config" --resultdir "$OUT" --disable-plugin=yum_cache "${@:2}" --unpriv --chroot -- \
    env LANG=C.UTF-8 "TOP=$INPUTS/.top" "IN=$INPUTS/.in" bash "$INPUTS/.job/query.sh" "$1"
status=$?
mock -q -r "$config" "${@:2}" --clean &>/dev/null && rm "$config"
exit $status
