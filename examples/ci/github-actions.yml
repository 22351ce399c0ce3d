# Copy this to .github/workflows/rpm.yml. docs/ci.md explains the variables.
name: RPM

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: rpm-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  build:
    # A pull request from a fork gets no secrets.
    if: ${{ !github.event.pull_request.head.repo.fork }}
    runs-on: ubuntu-latest
    env:
      RPMSMITH_URL: ${{ vars.RPMSMITH_URL }}
      RPMSMITH_PACKAGE: ${{ vars.RPMSMITH_PACKAGE }}
      PROJECT: acme/tools
      CHROOT: fedora-43-x86_64
      PULL_REQUEST: ${{ github.event.number }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"

      - name: Install the client
        run: pip install "$RPMSMITH_PACKAGE"

      - name: Build
        env:
          RPMSMITH_TOKEN: ${{ secrets.RPMSMITH_TOKEN }}
        # With exec, the signal that cancels the job reaches rpmsmith.
        run: >-
          exec rpmsmith build . -p "$PROJECT${PULL_REQUEST:+:pr:$PULL_REQUEST}" -r "$CHROOT"
          --label "run=$GITHUB_RUN_ID" --cancel-on-exit

      - name: Download the RPMs, or the logs of a failed build
        if: ${{ !cancelled() }}
        env:
          RPMSMITH_TOKEN: ${{ secrets.RPMSMITH_TOKEN }}
        run: |
          id=$(rpmsmith status --owner "${PROJECT%/*}" --label "run=$GITHUB_RUN_ID" --json | jq -e '.builds[0].id')
          rpmsmith download "$id" -o "$RUNNER_TEMP/rpms"

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: rpms
          path: ${{ runner.temp }}/rpms
