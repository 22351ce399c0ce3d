# Runs the program $2 with the remaining arguments, in the sources directory $1, for every native recipe.
# Run it, or source it in a subshell, by its absolute path.
# $environment and $rpmbuild_options are set above this text, from the request.

# %(...) always runs /bin/sh, which specs expect to be bash. A sandbox and an rpm distribution need no namespace.
BIND_BASH=(unshare --map-current-user --mount --keep-caps
    sh -c 'mount --bind /bin/bash /bin/sh && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"' sh)
launcher=(${environment:+env} "${environment[@]}") lacks_bash=
if [[ ! /bin/sh -ef /bin/bash ]]; then
    "${BIND_BASH[@]}" true 2>/dev/null && launcher=("${BIND_BASH[@]}" "${launcher[@]}") || lacks_bash=yes
fi

# A plain spec starts no process for the checks.
run_checked() {
    local spec spec_text= status
    for spec; do [[ $spec != *.spec || ! -f $spec ]] || read -rd '' spec_text <"$spec"; [[ -z $spec_text ]] || break; done
    . "$scripts/spec_checks.sh"
    [[ ! "$spec_text ${rpm_options[*]}" =~ getenv|%include|%\{?load|%\([^$'\n']*\$\{?[A-Z] ]] || check_variables >&2 || return
    [[ -z $lacks_bash || $spec_text != *%\(* ]] || check_shell >&2 || return
    "${launcher[@]}" "$program" "$@" && return
    status=$?
    [[ $program != *rpmbuild || ! ${spec_text,,} =~ %include|(exclusive|buildarch)[a-z\ ]*:[^$'\n']*% ]] ||
        print_unexpanded_architectures
    return $status
}

redact_values() {
    LC_ALL=C stdbuf -oL sed -f "$scripts/redactions.sed"
}

cd "$1" || exit
scripts=${BASH_SOURCE%/*} program=$2
shift 2
[[ $program == *rpmbuild || $program == *rpmspec ]] || exec "${launcher[@]}" "$program" "$@"
[[ $program != *rpmbuild ]] || set -- "${rpmbuild_options[@]}" "$@"
if [[ ! -s $scripts/redactions.sed ]]; then
    run_checked "$@"
elif [[ $program == *rpmbuild ]]; then
    run_checked "$@" 2>&1 | redact_values
    exit "${PIPESTATUS[0]}"
else # its standard output is data
    { run_checked "$@" 2>&1 >&3 | redact_values >&2; exit "${PIPESTATUS[0]}"; } 3>&1
fi
