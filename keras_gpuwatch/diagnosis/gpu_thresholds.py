"""The thresholds of the findings about hardware. docs/gpu-findings.md explains each."""

MIN_SAMPLES = 3  # of a reading, before anything is concluded from it

BUSY_PCT = 70  # utilization
UTILIZATION_FALL = 0.25  # from the run's first third to its last

BULK_COPY_MS = 2.0  # from here a copy's cost is its bytes, which a larger batch does not spread
COPY_SHARE = 0.10  # of a step

THROTTLED_SHARE = 0.20  # of the samples
THROTTLED_SAMPLES = 2  # since the hardware flag can flicker on a clock change
POWER_CAPPED_SHARE = 0.50
POWER_CAPPED_CLOCK = 0.60  # of the card's top clock

OTHERS_UTILIZATION_PCT = 10
OTHERS_MEMORY_SHARE = 0.25

MEMORY_PEAK_SHARE = 0.90  # of what the allocator may take
MEMORY_HELD_SHARE = 0.50  # so that a passing peak from kernel autotuning does not count

WEIGHTS_ON_CPU_PCT = 1

# Rough shares of compute time that a cause wastes. They rank findings and predict nothing.
LOSS_CPU_FOR_GPU = 0.8
LOSS_OFF_CUDNN = 0.7
LOSS_WRONG_PRECISION = 0.5
LOSS_NO_MIXED_PRECISION = 0.3
LOSS_NO_XLA = 0.3
LOSS_THROTTLED = 0.3  # while throttled, where the clocks are unknown
LOSS_MEMORY_RETRIES = 0.1
