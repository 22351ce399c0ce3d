# Builds the spec or source RPM $2, with the sources in $3, under the mock configuration job/mock/$1.in.
# The remaining arguments are mock's. $SOURCE_RPM is not empty if the source RPM is requested.
# $CHROOT_CONFIG is the path of the chroot's configuration.

PACKAGE_MANAGER_FAILED=30
config=$PWD/job/mock/$1.cfg file=$2 sources=$3
shift 3
options=("$@")
# A copy, since mock's include() does not search ~/.config/mock and expands the backslashes of what it includes.
{ cat "$CHROOT_CONFIG" && printf "\nuploads = '%s'\n" "$IN" && cat "${config%.cfg}.in"; } >"$config" || exit

# mock's build.log without what mock adds to rpmbuild's output, and without rpmbuild's repetitions.
rpmbuild_output() {
    LC_ALL=C sed -E '
        /^(Mock Version: |ENTER |Executing command: |Using nspawn |Child return code was: 0| # )/d
        /^(EXCEPTION: |Child return code was: [1-9])/,/^mockbuild.exception/d
        /^RPM build (errors|warnings):/,/^[^ R]/{/^( |RPM build )/d}
    ' "$1"
}

# Leaves rpmbuild.log only if rpmbuild, and not mock or dnf, determined the exit status.
run() {
    local results=$TOP/$1 status log
    mock -r "$config" --resultdir "$results" "${options[@]}" "${@:2}"
    status=$?
    for log in root.log state.log installed_pkgs.log; do
        [[ -e $results/$log ]] && cat "$results/$log" >>"$OUT/$log"
    done
    if ((status == 0)); then
        [[ $1 == rpms ]]
    else
        ((status != PACKAGE_MANAGER_FAILED)) && grep -qs '^Child return code was: [1-9]' "$results/build.log"
    fi && rpmbuild_output "$results/build.log" >"$OUT/rpmbuild.log"
    return $status
}

build() {
    if [[ ${file,,} != *.rpm ]]; then
        . job/spec.sh "$file" "$sources"
        run srpm --no-cleanup-after --buildsrpm --spec "$spec" --sources "$sources" || return
        file=$(echo "$TOP"/srpm/*src.rpm)
        options+=(--no-clean)
    fi
    [[ ! -e job/shells ]] || options+=(--no-cleanup-after)
    run rpms --rebuild "$file" || return
    # mock makes the source RPM first. Repeated at the end, it counts among the results.
    if [[ $SOURCE_RPM ]]; then
        grep -am1 '^Wrote: .*/SRPMS/' "$TOP/rpms/build.log" >>"$OUT/rpmbuild.log"
    else
        rm -f "$TOP"/rpms/*.{src,nosrc}.rpm
    fi
    find "$TOP/rpms" -maxdepth 1 -type f -name '*.rpm' -exec mv -t "$OUT" {} +
}

build
status=$?
((status)) && [[ -e job/shells ]] && exit $status # job/clean scrubs a kept root
mock -q -r "$config" --scrub=all &>/dev/null && rm "$config"
exit $status
