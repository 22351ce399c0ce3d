# Add this job to .gitlab-ci.yml. docs/ci.md explains the variables.
rpm:
  image: python:3.14
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  variables:
    GIT_DEPTH: "0"
    GIT_SUBMODULE_STRATEGY: recursive
    PROJECT: acme/tools
    CHROOT: fedora-43-x86_64
  before_script:
    - pip install "$RPMSMITH_PACKAGE"
  script:
    - >-
      rpmsmith build . -p "$PROJECT${CI_MERGE_REQUEST_IID:+:pr:$CI_MERGE_REQUEST_IID}" -r "$CHROOT"
      --label "job=$CI_JOB_ID" --cancel-on-exit
  after_script:
    - >-
      id=$(rpmsmith status --owner "${PROJECT%/*}" --label "job=$CI_JOB_ID" --json |
      python -c 'import json, sys; print(json.load(sys.stdin)["builds"][0]["id"])')
    - rpmsmith download "$id" -o rpms
  artifacts:
    when: always
    paths: [rpms]
