# Removes one lease from a host: its work directory $1, and the processes whose file-lock limit is its marker $2.
# The recipe's stop script gets $3 seconds. Safe to repeat.

directory=$1 marker=$2

list_marked_pids() {
    local pid
    for pid in $(grep -ls "^Max file locks  *[0-9]*  *$marker " /proc/[0-9]*/limits | cut -d/ -f3); do
        # A zombie has exited, unless its other threads are still running.
        grep -qs '^State:.[^Z]' /proc/"$pid"/task/*/status && echo "$pid"
    done
}

[[ -e $directory/job/session ]] && (cd "$directory" && bash job/control stop "$3") </dev/null &>/dev/null

attempts=0
while pids=$(list_marked_pids); [[ $pids ]]; do
    ((attempts++ < 100)) || { echo "these processes survive SIGKILL:" $pids; exit 1; }
    kill -KILL $pids 2>/dev/null
    sleep 0.02
done

[[ -e $directory/job/clean ]] && (cd "$directory" && timeout 120 bash job/clean) </dev/null &>/dev/null
rm -rf "$directory" 2>/dev/null || { chmod -R u+rwX "$directory"; rm -rf "$directory"; } 2>&1 | tail -n 3
[[ ! -e $directory ]]
