# Runs QEMU, whose command line is given, in the VM's directory and in a process group of its own.
# Standard input closes when the process that booted the VM exits. A VM without a lease is then destroyed.

echo $$ >group.new && mv group.new group
{
    cat
    if ln -s nobody lease || [[ ! -L lease ]]; then
        rm -rf "$PWD"
        kill -KILL 0
    fi
} <&0 &>/dev/null &

"$@" </dev/null 2>errors | dd bs=1 count=200K of=console status=none
kill -KILL 0
