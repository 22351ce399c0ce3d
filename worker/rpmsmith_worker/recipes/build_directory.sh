# Runs the command $3, or else an interactive shell, in the directory and with the variables of the spec's section
# that failed. $1 is rpm's %_topdir, and $2 its %_tmppath, where rpmbuild has left that section's script.

cd "$1/BUILD" 2>/dev/null || cd "$1" || exit
FAILED_SCRIPT=$(ls -t "$2"/rpm-tmp.* 2>/dev/null | head -n 1)
if [[ $FAILED_SCRIPT ]]; then
    export FAILED_SCRIPT
    # rpm's preamble sets the variables, and ends with umask. In rpm 6 it sources them from rpmbuild.env.
    # %setup's subdirectory is the first relative cd.
    eval "$(sed -nE '/^\s*(umask |set -x)/q; /^\s*(export |unset |[A-Za-z_]+=|\. .*\/rpmbuild\.env)/p' "$FAILED_SCRIPT")" 2>/dev/null
    eval "$(sed -nE "/^\s*cd ('[^']*'|\"[^\"]*\")\s*\$/{p; /cd .\//!q}" "$FAILED_SCRIPT")" 2>/dev/null
else # %files has no script. From rpm 4.20, each package has a directory NAME-VERSION-build.
    for pattern in '*-build' '!(BUILDROOT|*SPECPARTS)'; do
        shopt -s extglob nullglob
        directories=($pattern/)
        ((${#directories[@]} != 1)) || cd "$directories" || exit
    done
fi

[[ -z $3 ]] || exec bash "${0%/*}/run_rpm.sh" . bash --norc -c "$3"
[[ ! -t 0 || -z $FAILED_SCRIPT ]] || echo 'bash -e "$FAILED_SCRIPT" runs the section that failed again.'
exec bash "${0%/*}/run_rpm.sh" . env PS1='[builder \W]\$ ' bash --norc
