# Runs copr-rpmbuild with the arguments given, and prints its log until it ends.

state=/var/lib/copr-rpmbuild
started=$(date +%s)
mkdir -p results

# On a builder that was used before, these would be mistaken for this build's.
rm -rf $state/{pid,logger_pid,main.log} $state/results/*
copr-rpmbuild "$@" || exit 1
# copr-rpmbuild-log looks for these only every five seconds.
for _ in {1..200}; do
    [[ -s $state/logger_pid && -e $state/main.log ]] && break
    sleep 0.05
done
copr-rpmbuild-log || exit "$LOG_FAILED"

[[ $USER_SSH ]] || exit 0
cp -t results $state/results/success $state/results/*.spec 2>/dev/null
echo "The builder is kept until its expiry; \`copr-builder release\` gives it back now."
expiry=$((started + FIRST_EXPIRY))
while now=$(date +%s); ((now < started + LONGEST)); do
    # The file is empty for a moment while it is rewritten.
    seen=$(grep -om1 '^[0-9]\{1,12\}' /run/copr-builder-expiration 2>/dev/null) && expiry=$((10#$seen))
    ((now < expiry)) || break
    sleep 1
done
exit 0
