#   build NAME  runs job/variants/NAME
#   queue       does so for each line that the worker adds to job/queue/names, until it adds ".", as many at once
#               as there are cores. It moves job/queue/started/NAME to succeeded/ or failed/, for dispatcher.py.
#   chain       runs job/query, and then the queue
#   query       only runs job/query
# Each has its own $TOP to work in, its output in $LOG, and leaves what is to be kept in $OUT.

export LANG=C.UTF-8 HOME=$PWD/home IN=$PWD/in
umask 022

run_variant() {
    export TOP=$PWD/top/$1 OUT=$PWD/results/variants/$1
    mkdir -p "$HOME" "$TOP" "$OUT"
    bash "job/variants/$1"
    local status=$?
    echo $status >"$OUT/status"
    return $status
}

# Copies what is new in the variant's log to the live log, in one piece, so that lines never interleave.
show() {
    local size
    size=$(stat -c %s "$LOG")
    ((size > shown)) || return 0
    ((size - shown <= LOG_LIMIT)) || shown=$((size - LOG_LIMIT / 2))
    {
        flock 8
        echo "==> output of variant $1"
        tail -c "+$((shown + 1))" "$LOG" | head -c $((size - shown))
        echo
    } 8>>job/turn
    shown=$size
    ((size <= LOG_LIMIT)) || bash job/control trim "$LOG" $((LOG_LIMIT / 2)) $((LOG_LIMIT / 2)) 2>/dev/null
}

run_beside_others() {
    export LOG=$PWD/job/$1.log
    flock job/turn echo "==> variant $1: running"
    : >"$LOG"
    { run_variant "$1" >>"$LOG" 2>&1; } | {
        shown=0
        while read -rt 2; (($? > 128)); do show "$1"; done
        show "$1"
    }
    local status=${PIPESTATUS[0]} state=succeeded
    ((status == 0)) || state=failed
    # The worker may start it again, once another member has been built.
    [[ ! -e job/chain || $state == succeeded ]] || ! grep -qsx missing_dependency "results/variants/$1/root.error" || state=pending
    if (($(stat -c %s "$LOG") > LOG_LIMIT)); then
        head -c $((LOG_LIMIT / 2)) "$LOG"
        printf '\n[rpmsmith: the log was cut here (limits.log_size)]\n'
        tail -c $((LOG_LIMIT / 2)) "$LOG"
    else
        cat "$LOG"
    fi >"results/variants/$1/build.log"
    rm -f "$LOG"
    # Or the build trees pile up, and get written to disk. Only a chain's private layers have such a path.
    local remove_trees=(rm -rf "top/$1" "job/private-layers/$1")
    [[ $state == succeeded || ($state == failed && -e job/shells) ]] || "${remove_trees[@]}" 2>/dev/null
    chmod -R u+rX "results/variants/$1"
    mv "job/queue/started/$1" "job/queue/${state/pending/failed}"
    flock job/turn echo "==> variant $1: $state"
    # It will not be started again, so its dependents need not wait for this.
    [[ $state != succeeded ]] || "${remove_trees[@]}" 2>/dev/null
    ((status == 0))
}

run_query() {
    mkdir -p "$HOME" results top/.query/.output job/query.out && TOP=$PWD/top/.query OUT=$PWD/job/query.out bash job/query
}

run_queue() {
    mkdir -p results job/queue/{started,succeeded,failed} && : >job/queue/names && mkdir -p "job/queue/cores/$(nproc)" || return
    echo "==> waiting for variants"
    export -f show run_variant run_beside_others
    xargs -P "$(nproc)" -n 1 -E . bash -c 'run_beside_others "$0"' \
        < <(exec tail -n +1 -f --pid=$$ job/queue/names 2>/dev/null)
}

case $1 in
build) LOG=$PWD/job/log run_variant "$2" ;;
queue) run_queue ;;
chain) : >job/chain && run_query && run_queue ;;
query) run_query ;;
esac
status=$?
chmod -R u+rX results 2>/dev/null # the worker may be removing a variant
exit $status
