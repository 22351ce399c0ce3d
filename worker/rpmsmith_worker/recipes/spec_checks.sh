# Sourced by run_rpm.sh. Finds the faults after which rpm continues with an empty or a literal value.

PROBE_VALUE=90817263
rpm_options=() arguments=("$@")
for ((index = 0; index < $#; index++)); do
    case ${arguments[index]} in
    --define | --undefine | --with | --without | --target) rpm_options+=("${arguments[@]:index++:2}") ;;
    --target=*) rpm_options+=("${arguments[index]}") ;;
    esac
done

# Prints the versions of the spec's packages. The arguments are additional variables, as NAME=VALUE.
query_versions() {
    "${launcher[@]}" env "$@" rpmspec "${rpm_options[@]}" -q --qf '%{NAME}-%{EVR}\n' "$spec" 2>/dev/null
}

# Prints the spec, the options, and the sources that it may include, without comments.
print_macro_text() {
    {
        printf '%s\n' "$spec_text" "${rpm_options[@]}"
        [[ $spec_text != *%include* && $spec_text != *load[:\ ]* ]] ||
            find . -maxdepth 1 -type f -size -256k ! -name '*.spec' ! -name '*.patch' ! -name '*.py' \
                -exec grep -Ih 'getenv\|%(' {} +
    } | grep -av '^\s*#'
}

# Succeeds if the variable $1 is pasted into a name or a version, which has no default for it.
is_part_of_version() {
    local probed
    probed=$(query_versions "$1=$PROBE_VALUE") && [[ $probed == *$PROBE_VALUE* ]] || return
    [[ -z $versions || ${probed//$PROBE_VALUE/} == "$versions" ]]
}

check_variables() {
    local text macro_names shell_names name versions status=0
    text=$(print_macro_text)
    macro_names=$(grep -aoP '(%\{?getenv[: ]|os\.getenv[( ]*["'\''])\K[A-Za-z_]\w*' <<<"$text" | sort -u)
    shell_names=$(grep -aoP '%\(.*' <<<"$text" | grep -aoP '\$\{?\K[A-Z][A-Z0-9_]+\b' | sort -u)
    for name in $(printf '%s\n' $macro_names $shell_names | sort -u | head -n 20); do
        "${launcher[@]}" printenv "$name" >/dev/null && continue
        [[ -v versions ]] || versions=$(query_versions)
        if is_part_of_version "$name"; then
            echo "error: The spec takes its name or version from the variable $name, which is not passed on." \
                "Pass --env $name=VALUE, or --env $name= to leave it empty"
            status=1
        elif [[ $program == *rpmbuild ]] && grep -qx "$name" <<<"$macro_names"; then
            echo "warning: The spec reads the variable $name, which is not passed on. --env $name does that"
        fi
    done
    return $status
}

# Fails if a %(...) needs bash on a host where /bin/sh cannot be replaced.
check_shell() {
    "${launcher[@]}" rpmspec "${rpm_options[@]}" -P "$spec" 2>&1 >/dev/null |
        grep -aE '^sh: [0-9]+: (Bad substitution|Syntax error|(\[\[|source): not found)' || return 0
    echo "error: A %(...) of the spec needs bash. The builder's /bin/sh is another shell, and its user may not" \
        "create the user namespace in which rpmsmith replaces that"
    return 1
}

# rpm takes an undefined macro for an architecture's name. diagnosis.py reads this, and the tab hides it from others.
print_unexpanded_architectures() {
    local copy
    # rpmspec fails at an unknown BuildArch, so the copy has that line as the value of a harmless tag.
    copy=$(mktemp) && sed -E 's/^\s*BuildArch\w*\s*:/ExcludeOS: BuildArch:/I' "$spec" >"$copy" || return
    "${launcher[@]}" rpmspec "${rpm_options[@]}" -P "$copy" 2>/dev/null |
        sed -nE 's/^(ExcludeOS: |\s*)((ExclusiveArch|BuildArch)\s*:.*%.*)/\tunexpanded \2/Ip'
    rm "$copy"
}
