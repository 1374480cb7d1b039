"""Every threshold of the diagnosis. docs/findings.md explains each."""

# Severity, by the share of the fit that a cause costs.
WARNING_SHARE = 0.10
CRITICAL_SHARE = 0.30

# Input wait, as a share of a step.
INPUT_WARNING = 0.10
INPUT_CRITICAL = 0.20

STRAGGLER_SHARE = 0.10
