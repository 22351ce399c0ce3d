# Builds the variant $1 in a clean root. The remaining arguments are bubblewrap's options.
# With $QUERY, it only runs that function of query.sh, in the base.
#
# This script runs outside the root, and asks the worker for each root through a directory of job/roots:
# it writes `request`, and waits until the worker has added `response`. A build can write only to $TOP, $IN,
# $HOME and the temporary directories, so nothing here reads a script from them or mounts a path below them.

MAX_ROUND_COUNT=10 MISSING_BUILD_REQUIRES=11
variant=$1 options=("${@:2}") roots=$PWD/job/roots
layers=$(<"$roots/base.layers") script=variants/$variant

run_in_root() {
    local scratch=$roots/mount.$BASHPID.$RANDOM.$RANDOM
    [[ ! -e job/shells ]] || echo "$layers" >"$roots/$variant.last-layers"
    bash job/root.sh run "$scratch" "$layers" --setenv HOME "$HOME" --setenv USER builder --setenv LOGNAME builder \
        --setenv TOP "$TOP" --setenv IN "$IN" --bind "$HOME" "$HOME" --bind "$TOP" "$TOP" --bind "$IN" "$IN" \
        --bind /tmp /tmp --bind /var/tmp /var/tmp --bind /dev/shm /dev/shm --ro-bind /etc/hosts /etc/hosts \
        --ro-bind "$PWD/job/in-root" "$PWD/job/in-root" "${options[@]}" --remount-ro /dev --remount-ro / \
        --chdir "$TOP" bash "$PWD/job/in-root/$script" "$@"
}

if [[ -v SHELL_COMMAND ]]; then # on a kept builder
    [[ ! -e $roots/$variant.last-layers ]] || layers=$(<"$roots/$variant.last-layers")
    options+=(--setenv TERM "${TERM:-dumb}")
    KEEP_TERMINAL=yes run_in_root shell "$SHELL_COMMAND"
    exit
fi

# $1 is the reason's code, and standard input its explanation.
exit_with_reason() {
    { echo "$1" && tail -c 6000; } >"$OUT/root.error"
    tail -n +2 "$OUT/root.error" | tee -a "$OUT/root.log"
    exit 1
}

# Adds the spec's dependencies, as the current root's rpm sees them, to $dependencies.
query_dependencies() {
    local output status
    output=$(run_in_root query 2>"$roots/$variant.stderr")
    status=$?
    [[ $output == "Entered the root"* ]] || exit_with_reason build_root_failed <"$roots/$variant.stderr"
    find "$TOP/SPECS" -maxdepth 1 -type f -name '*.spec' -exec cp -t "$OUT" {} + 2>/dev/null
    ((status == 0)) || { tail -n +2 <<<"$output" | cat - "$roots/$variant.stderr" && exit 1; }
    dependencies=$(LC_ALL=C sort -u <<<"$dependencies"$'\n'"$output" | grep -aE '^(Requires|Conflicts): ' |
        grep -av '^Requires: rpmlib(')
}

# Sets $layers to a root that has $dependencies.
request_root() {
    local directory private
    directory=$(mktemp -d --suffix=".$variant" "$roots/XXXXXX") && mkfifo "$directory/wakeup" && exec 7<>"$directory/wakeup" || exit
    echo "$dependencies" >"$directory/request.new" && mv "$directory/request.new" "$directory/request" || exit
    flock job/turn echo "==> resolving BuildRequires" >>job/log
    until [[ -e $directory/response ]]; do read -rt 1 -u 7; done
    exec 7<&-
    if [[ -e $directory/problems ]]; then
        run_in_root check-architecture 2>&1 | grep -aE -A9 '^error: (Architecture is|No compatible arch)' && exit 1
        exit_with_reason missing_dependency <"$directory/problems"
    fi
    cp "$directory/root.log" "$OUT/root.log"
    layers=$(<"$directory/layers")
    rm "$directory/request" # or each of the worker's searches would visit it
    [[ -e $directory/private ]] || return 0
    private=$PWD/$(<"$directory/private")
    (
        flock 6
        [[ -e $private/status ]] || {
            bash job/root.sh install "$private" "$layers" &>"$private/log"
            echo $? >"$private/status"
        }
    ) 6>"$private/lock"
    [[ $(<"$private/status") == 0 ]] || exit_with_reason missing_dependency <"$private/log"
    [[ ! -s $private/log ]] || cat "$private/log" >>"$OUT/root.log"
    layers=$private/root:$layers
}

# Macro packages and %generate_buildrequires can add dependencies, which rpmbuild then reports as missing.
dependencies= installed= status=0
cp "$roots/base.log" "$OUT/root.log"
[[ -s $roots/base.log ]] || request_root
[[ -z $QUERY ]] || { script=query.sh run_in_root "$QUERY"; exit; }
[[ ! -e job/chain ]] || installed=unknown # another member may replace a package of the base
for ((round = 0; ; round++)); do
    query_dependencies
    [[ $dependencies == "$installed" ]] && ((status)) && exit "$status"
    ((round < MAX_ROUND_COUNT)) ||
        exit_with_reason missing_dependency <<<"the BuildRequires still grew after $MAX_ROUND_COUNT rounds"
    [[ $dependencies == "$installed" ]] || request_root
    installed=$dependencies
    run_in_root build
    status=$?
    ((status)) || exit 0
    # Before rpm 4.15 the status is 1.
    ((status == MISSING_BUILD_REQUIRES)) ||
        tail -n 1000 "$LOG" | grep -av $'^\t' | tail -n 1 | grep -qa '^error: Failed build dependencies' || exit "$status"
done
