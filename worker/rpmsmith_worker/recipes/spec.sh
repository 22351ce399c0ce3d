# Sourced by a variant's script. Sets $spec and $sources from the uploaded file $1 and source directory $2.

# rpmbuild leaves a failed section's script in %_tmppath, which must not outlive the build on a reused host.
mkdir -p "$TOP/SPECS" "$TOP/SOURCES" "$TOP/tmp"
if [[ ${1,,} == *.rpm ]]; then
    rpm -i --nodeps --nosignature --dbpath "$TOP/db" --define "_topdir $TOP" \
        --define "_sourcedir $TOP/SOURCES" --define "_specdir $TOP/SPECS" "$1" 2>"$TOP/unpack.log" ||
        { cat "$TOP/unpack.log"; exit 1; }
    [[ -z $2 ]] || cp -an "$2"/. "$TOP/SOURCES"
    specs=("$TOP"/SPECS/*)
    original=$TOP/original.spec name=${specs[0]##*/} sources=$TOP/SOURCES
    mv "${specs[0]}" "$original" || exit
else
    original=$1 name=${1##*/} sources=${2:-$TOP/SOURCES}
fi
spec=$TOP/SPECS/${name%.[sS][pP][eE][cC]}.spec
# Editors add a byte order mark and carriage returns, which rpmbuild takes literally.
LC_ALL=C sed '1s/^\xef\xbb\xbf//; s/\r$//' "$original" >"$spec"
[[ -z $OUT ]] || cp "$spec" "$OUT/"
