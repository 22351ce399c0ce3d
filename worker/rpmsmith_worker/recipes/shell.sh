# Runs the command $2, or else an interactive shell, where the variant $1 was built on this kept builder.

export LANG=C.UTF-8 HOME=$PWD/home IN=$PWD/in TOP=$PWD/top/$1 OUT=$PWD/results/variants/$1
umask 022
[[ -d $TOP ]] || { echo "rpmsmith: variant $1 has no build directory, since it has not failed" >&2; exit 1; }
exec bash "job/shells/$1" "$2"
