# Runs the function $1 for each script of queries/, as many at once as there are cores, in the build's root.
# Such a script sets $spec and $sources, and defines run_rpm. spec_query.py reads the output, in $TOP/.output.

# The fields are separated by NUL.
describe_spec() {
    local status=failed tags
    local format='\nname %{NAME}\nepoch %{EPOCH}\nversion %{VERSION}\nrelease %{RELEASE}\n'
    format+='[source %{SOURCE}\n][patch %{PATCH}\n][arch %{EXCLUSIVEARCH}\n][arch %{EXCLUDEARCH}\n]'
    if run_rpm rpmspec -P "$spec" >"$TOP/expanded" 2>"$TOP/stderr"; then
        tags=$(run_rpm rpmspec -q --srpm --qf "$format" "$spec" 2>/dev/null) && status=parsed
    fi
    if [[ $tags == *$'\narch '* ]] && run_rpm rpmbuild -bb --nobuild --nodeps "$spec" 2>&1 |
        grep -qaE '^error: (Architecture is|No compatible arch)'; then
        status=excluded
    fi
    printf '%s\0' "$sources" $status "$tags"
    LC_ALL=C sed '/^%changelog/Q' "$TOP/expanded"
    printf '\0'
    [[ ! -s $TOP/stderr ]] || cat "$TOP/stderr"
}

list_capabilities() {
    run_rpm rpmspec -P "$spec" 2>/dev/null | grep -aiE '^\s*(%package\s|(Name|Provides|BuildRequires)\s*:)'
}

run_query() {
    local output=$TOP/.output/$2
    TOP=$TOP/$2 OUT=
    . "$SCRIPTS/queries/$2" >&2
    "$1" >"$output"
    return 0
}

export SCRIPTS=${0%/*}
export -f describe_spec list_capabilities run_query
mkdir -p "$TOP/.output" || exit
# The status of xargs depends on the specs, which cannot fail the other specs' queries.
queries=("$SCRIPTS"/queries/*) core_count=$(nproc)
printf '%s\n' "${queries[@]##*/}" | xargs -P "$core_count" -n $((${#queries[@]} / (16 * core_count) + 1)) \
    bash -c 'for name; do (run_query "$0" "$name"); done; exit 0' "$1"
exit 0
