# Runs job/main detached from SSH, exactly once, with its log and its exit status in files.
# A lock on job/running is held for as long as it runs.

# Frees the disk space of the file $1, except for its first $2 and its last $3 bytes. No offset changes.
# Sets $size to the file's size.
trim_log() {
    size=$(stat -c %s "$1") && ((size > $2 + $3)) && fallocate -p -o "$2" -l $((size - $2 - $3)) "$1"
}

# Trims the job's log while it grows. It starts no process while the log is unchanged.
keep_log_trimmed() {
    local interval=0.5 size=0 previous_size fast_polls=0
    exec 9>&- 8<> <(:)
    while read -rt $interval -u 8; (($? > 128)); do
        previous_size=$size
        [[ job/trimmed -nt job/log ]] || { : >job/trimmed; trim_log job/log "$@"; }
        ((size - previous_size > 2 ** 20)) && fast_polls=50
        ((fast_polls-- > 0)) && interval=0.02 || interval=0.5
    done
}

# Prints the job's exit status, or "running" or "killed", and the size of its log.
print_state() {
    local state=running
    if flock -sn 9; then read -r state 2>/dev/null <job/status || state=killed; fi
    printf '%s ' "$state" && stat -c %s job/log
}

case $1 in
start) # $2 and $3 are the sizes of the log's head and tail.
    exec 9>>job/running
    flock -n 9 && [[ ! -e job/started ]] && : 2>/dev/null >job/started || exit 0
    : >job/log
    setsid -f bash "$0" run "$2" "$3" </dev/null >>job/log 2>&1
    ;;
run)
    echo $$ >job/session
    keep_log_trimmed "$2" "$3" &>/dev/null &
    set -m # a process group of its own, since build scripts do run `kill 0`
    (
        # The remaining processes are for sshd and for the other commands of this script.
        [[ -z $RESERVED_PROCESSES ]] || ulimit -u $(($(ulimit -u) - RESERVED_PROCESSES))
        unset RESERVED_PROCESSES
        exec bash job/main 9>&-
    )
    echo $? >job/status
    exec 2>/dev/null # or bash may report the killed job in the log
    kill $!
    ;;
trim)
    trim_log "${@:2}"
    ;;
follow) # The log from byte $2, until the job ends. Its last bytes may be missing. The state goes to stderr.
    tail -c "+$(($2 + 1))" -f job/log 2>/dev/null &
    exec 9<job/running
    flock -s 9
    print_state >&2
    kill $!
    ;;
wait)
    flock -s job/running true
    ;;
read) # $3 bytes of the log from byte $2.
    tail -c "+$(($2 + 1))" job/log | head -c "$3"
    ;;
state)
    print_state 9<job/running
    ;;
stop) # Runs the recipe's stop script for at most $2 seconds, then kills the job's session.
    flock -sn job/running true && exit 0
    [[ -e job/stop ]] && timeout "${2:-1}" bash job/stop
    pkill -KILL -s "$(<job/session)"
    ;;
esac
