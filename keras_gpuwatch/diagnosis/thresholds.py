"""Every threshold of the diagnosis. They decide what is said, and none of them enters a gain."""

# Severity, by the share of the fit, without first compilation, that a cause costs.
MENTION_SHARE = 0.05
WARNING_SHARE = 0.10
CRITICAL_SHARE = 0.30
INPUT_CRITICAL_SHARE = 0.20
SAME_LOSS = 0.95  # of the largest, from which causes count as equal and their order decides

LEAST_STEPS = 10  # after the first, for a verdict
LEAST_STEADY_STEPS = 3  # for a finding about steps
STANDSTILL_S = 20.0
STRAGGLER_SHARE = 0.10  # of a step

# The input.
STARVED = 0.10  # of a step
CPU_SATURATED = 0.85  # of the cores
LOADER_SLEEPS = 0.25  # of its working time on a core, below which it mostly waits
SHARES_CORES = 0.20  # the loader's part of the CPU time
CORES_IN_USE = 0.70  # of the cores, busy
GIL_BOUND = 0.4  # of the time
GIL_COMPETES = 0.25
WORKER_HEADROOM = 1.25
MAX_WORKERS = 16
QUEUE_BATCHES = 10  # Keras's default `max_queue_size`
QUEUE_MIB = 1024  # a longer queue is cut to this, but keeps a batch per worker
CACHE_MEMORY_SHARE = 0.5  # of the free memory
SMALL_CACHE_MIB = 64  # one that is preferred to any other remedy
HEAVY_READ_MIB_PER_S = 2.0
WASTED_READS = 8  # bytes read for each one delivered
CHEAP_ITEM_MS = 0.25  # up to here, the call for an item is most of its cost
MANY_ITEMS = 32  # in a batch, from which those calls add up
REPEATED_SHARE = 0.4  # of an epoch's samples; drawing with replacement repeats 37%
DISCARDED_SHARE = 0.25  # of the elements
REFILL_STEPS = 4  # an epoch's first wait, in ordinary steps
SLOW_START_S = 0.15  # where no stage explains it
LATER_EPOCHS_WAIT = 0.2  # of the first epoch's, below which the wait has passed
GROWTH_OF_WAIT = 0.67  # from here, a wait that grows is a slowdown and no lack of workers
LEAST_STALLS = 3  # fewer are bad luck

# Roughly what starting one step costs, in ms: per call and per weight tensor.
DISPATCH_MS = {"tensorflow": (0.9, 0.015), "jax": (0.35, 0.004), "torch": (1.5, 0.15)}
EAGER_MS = (2.0, 1.5)
USUAL_LOOP_NS = 45.0  # the `python_loop_ns` at which those hold
HOST_SLOWNESS = (0.5, 2.5)  # bounds on scaling them: a debugger slows the loop far more than a step
SHORT_STEP_MS = 8.0  # up to here, time outside any layer is the cost of starting the step
DISPATCH_DOMINATES = 0.5  # of a step
DISPATCH_EXPLAINS = 4  # times that estimate: a GPU that is idle for longer has another cause

LEAST_RECOMPILES = 3
VALIDATION_HEAVY = 0.25
VALIDATION_GOAL = 0.10  # of the training time
MANY_CALLS = MANY_EPOCHS = 10
MOST_PASSES = 50  # that are advised for one epoch
SHORT_EPOCHS_SHARE = 0.20

COSTLY_PART = 0.25  # of a step's compute
LOOP_TURNS = 8  # the least batch size at which a loop over its items can be told
MANY_OPS = 200  # in one layer's step
SMALL_OP_MS = 0.03  # the mean op, at most
PARTS_OF_AN_OP = 16  # ops in a layer that could be one, forward and backward
LONG_SEQUENCE = 256  # time steps
FROZEN_SHARE = 0.30  # of a step's compute
PADDING_SHARE = 0.40  # of a batch
MANY_PASSES = 4
MANY_CLASSES = 256

SLOWDOWN_FACTOR = 1.3  # the last quarter against the first
SLOWDOWN_LEAST_WINDOWS = 24
SLOWDOWN_LEAST_S = 1.5
MACHINE_DRIFT = 2.0  # the factor by which compute can drift in a short fit
MACHINE_DRIFT_S = 30.0  # up to here, a fit is that short
QUEUE_STEPS = 200  # the most that a prefetch queue is taken to hold
MOVED_WITH_IT = 0.10  # relative change of a reading

# The GPU.
MIN_SAMPLES = 3  # of a reading, before anything is concluded from it
MIN_UTILIZATION_SAMPLES = 2  # each is already a mean over many steps
BUSY_PCT = 70
UTILIZATION_FALL = 0.25  # from the run's first third to its last
LARGE_BATCH_MIB = 8
BULK_COPY_MS = 2.0  # from here a copy's cost is its bytes, which a larger batch does not spread
THROTTLED_SHARE = 0.20  # of the samples
THROTTLED_SAMPLES = 2  # since the hardware flag can flicker on a clock change
POWER_CAPPED_SHARE = 0.50
POWER_CAPPED_CLOCK = 0.60  # of the card's top clock
OTHERS_UTILIZATION_PCT = 10
OTHERS_MEMORY_SHARE = 0.25
MEMORY_PEAK_SHARE = 0.90  # of what the allocator may take
MEMORY_HELD_SHARE = 0.50  # so that a passing peak from kernel autotuning does not count
WEIGHTS_ON_CPU_PCT = 1

# Rough shares of compute that a cause wastes, for ranking.
LOSS_CPU_FOR_GPU = 0.8
LOSS_OFF_CUDNN = 0.7
LOSS_WRONG_PRECISION = 0.5
LOSS_NO_MIXED_PRECISION = LOSS_NO_XLA = LOSS_THROTTLED = 0.3
LOSS_MEMORY_RETRIES = 0.1
