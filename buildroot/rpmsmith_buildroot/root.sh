# Installs layers and enters roots, without privileges. It needs bash, util-linux and bubblewrap.
# LAYERS is a colon-separated list of directories, the top one first. No path may contain a comma.
#
#   install-base DIR                  DIR/root from DIR/rpms, with the rpm that is unpacked in DIR/bootstrap
#   install DIR LAYERS                DIR/root as a layer on LAYERS, from DIR/rpms and DIR/erase
#   run DIR LAYERS OPTION... COMMAND  COMMAND as the user builder, in a read-only root, with bubblewrap's OPTIONs
#   probe DIR                         fails if this system does not permit the others
#
# DIR/rpms/nevras lists the packages beside it. $SECCOMP_FILTER is set above this text, in printf's escapes.

directory=$2 layers=$3
SANDBOX=(bwrap --unshare-all --unshare-user --disable-userns --die-with-parent --cap-drop ALL
    --hostname builder --clearenv --setenv PATH /usr/bin:/bin:/usr/sbin:/sbin --setenv LANG C.UTF-8)
# An interactive shell needs its controlling terminal, which nothing outside the root reads.
[[ $KEEP_TERMINAL ]] || SANDBOX+=(--new-session)
AS_ROOT=(--uid 0 --gid 0 --setenv HOME /root --seccomp 3
    --cap-add CAP_DAC_OVERRIDE --cap-add CAP_FOWNER --cap-add CAP_SETFCAP --cap-add CAP_SYS_CHROOT)
INSTALL_MOUNTS=(--proc /proc --dev /dev --tmpfs /tmp --ro-bind "$directory/rpms" /tmp/rpms --chdir /)

# Runs in the sandbox, with the target's sh and rpm. $1 is the root, and $2 the packages to erase.
# The signatures have been verified. As with dnf, a failed %post is only a warning, unless the disk is full.
# rpm cannot install and erase in one transaction, so a conflicting package is overwritten and then erased.
TRANSACTION='
root=$1 status=0
run_rpm() { rpm --root "$root" --noplugins --define "_netsharedpath /proc:/sys:/dev" "$@"; }
output=$(run_rpm -U --oldpackage --replacepkgs --nosignature --nodigest ${2:+--nodeps --replacefiles} \
    /tmp/rpms/*.rpm 2>&1) || status=$?
case $output in
*"No space left on device"* | *"Disk quota exceeded"* | *"install failed"* | *"failed, signal"*) status=1 ;;
*"scriptlet failed"*) run_rpm -q --quiet $(cat /tmp/rpms/nevras) && status=0 ;;
esac
[ $status = 0 ] || { printf "%s\n" "$output" >&2; exit 1; }
case $output in *"scriptlet failed"*) printf "%s\n" "$output" ;; esac
for name in $2; do
    ! run_rpm -q --quiet "$name" || run_rpm -e --nodeps --noscripts "$name" || exit
done
'
ADD_USER='
echo builder:x:1000:1000::/build/home:/bin/bash >>/target/etc/passwd && echo builder:x:1000: >>/target/etc/group
'

# Runs a command while $directory/merged is the overlay of $layers and the upper directory $directory/root.
# Without "volatile", unmounting would sync the whole filesystem.
run_with_overlay() {
    mkdir -p "$directory"/{root,work,merged} || return
    unshare -Urm sh -c 'mount -t overlay overlay -o "$0" "$1" && shift && exec "$@"' \
        "userxattr,volatile,lowerdir=$layers,upperdir=$directory/root,workdir=$directory/work" "$directory/merged" "$@"
}

case $1 in
install-base)
    mkdir "$directory/root" || exit
    "${SANDBOX[@]}" "${AS_ROOT[@]}" --ro-bind "$directory/bootstrap" / "${INSTALL_MOUNTS[@]}" \
        --tmpfs /run --tmpfs /var/tmp --bind "$directory/root" /target --proc /target/proc --dev /target/dev \
        sh -c "$TRANSACTION$ADD_USER" sh /target 3< <(printf "$SECCOMP_FILTER")
    ;;
install)
    run_with_overlay "${SANDBOX[@]}" "${AS_ROOT[@]}" --bind "$directory/merged" / "${INSTALL_MOUNTS[@]}" \
        sh -c "$TRANSACTION" sh / "$(<"$directory/erase")" 3< <(printf "$SECCOMP_FILTER")
    ;;
run)
    # The upper directory receives only bubblewrap's mount points. The caller ends its OPTIONs with --remount-ro /.
    run_with_overlay "${SANDBOX[@]}" --uid 1000 --gid 1000 --bind "$directory/merged" / --proc /proc --dev /dev "${@:4}"
    ;;
probe)
    layers=$directory/lower
    mkdir -p "$layers" && run_with_overlay "${SANDBOX[@]}" --ro-bind / / --proc /proc true
    ;;
esac
