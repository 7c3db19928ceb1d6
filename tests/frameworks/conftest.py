# Each of those tests needs its framework's own environment: see .ci/hosts.
collect_ignore = ["real"]
