# Sourced in a clean root by a variant's script, which sets $file, $sources and $mode, and defines run_rpm.
# $1 is the step: query, check-architecture, build, or shell with the command $2.

[[ $1 != shell ]] || exec bash "${BASH_SOURCE%/*}/build_directory.sh" "$TOP" "$TOP/tmp" "$2"
[[ $1 != query ]] || echo "Entered the root"
[[ -e $TOP/paths ]] || {
    . "${BASH_SOURCE%/*}/spec.sh" "$file" "$sources"
    declare -p spec sources >"$TOP/paths"
}
. "$TOP/paths"

case $1 in
query)
    format='\n[Requires: %{REQUIRENEVRS}\n][Conflicts: %{CONFLICTNEVRS}\n]'
    run_rpm rpmspec -q --srpm --qf "$format" "$spec" || exit
    for generated in "$TOP"/SRPMS/*.buildreqs.nosrc.rpm; do
        [[ ! -e $generated ]] || { rpm -qp --nosignature --qf "$format" "$generated" && rm "$generated"; } || exit
    done
    ;;
check-architecture)
    run_rpm rpmbuild -bb --nobuild --nodeps "$spec"
    ;;
build)
    # %prep runs again in each round.
    [[ ! -e $TOP/BUILD ]] || { chmod -R u+rwX "$TOP/BUILD" && rm -rf "$TOP/BUILD"; }
    run_rpm rpmbuild "$mode" --noclean "$spec"
    ;;
esac
