"""Every threshold of the diagnosis. docs/findings.md explains each."""

# Severity, by the share of the fit that a cause costs.
WARNING_SHARE = 0.10
CRITICAL_SHARE = 0.30

# Input wait, as a share of a step.
INPUT_WARNING = 0.10
INPUT_CRITICAL = 0.20

STRAGGLER_SHARE = 0.10

# Below this share of the fit, a cause or a fix is not worth the reader's time.
MENTION_SHARE = 0.05
LEAST_STEPS = 10  # after the first, for a verdict
LEAST_STEADY_STEPS = 3  # for a finding about steps

# Loaders and pipelines.
CPU_SATURATED = 0.85  # of the cores
CPU_USABLE = 0.92  # of the cores: what parallel work can fill
CPU_IDLE_CORES = 0.5
LOADER_SLEEPS = 0.25  # of their time on a core, below which the loader's threads need none each
LOADER_NEVER_RESTS = 0.8  # of its threads' time; below that, a wait is for a few slow batches
LOADER_CROWDS = 0.6  # of the cores
QUEUE_BATCHES = 10  # Keras's default `max_queue_size`
QUEUE_MIB = 1024  # of batches: a longer queue is cut to this, but keeps one per worker
SPARE_MIB = 64  # a second batch per worker gains too little to be worth more memory
LONGEST_QUEUE = 128
REPLAYED_STEPS = 512  # to learn what slow batches would cost with workers
BATCHES_IN_FLIGHT = QUEUE_BATCHES + 2  # with one on its way in and one on its way out
STOP_POOL_S, STOP_ITERATOR_S = 0.1, 0.03  # what ending an epoch costs the quickest input
PROCESS_S = 0.02  # forking and ending one worker, which Keras does in every epoch
PREFETCH_FACTOR = 2  # a DataLoader's default: batches queued per worker
HANDOVER_MS = 2.0  # receiving a batch from a DataLoader's worker
PICKLING_MS_PER_MIB = 4.0  # at each end of the pipe from a PyDataset's worker process
FRESH_MS_PER_MIB = 2.0  # filling memory for the first time; benchmarks/fresh_memory.py measures it
LARGE_BATCH_MIB = 1.0
MOVING_LIMITS_GAIN = 0.2  # of a step
GROWTH_OF_WAIT = 0.67  # from here, a wait that grows is a slowdown and no lack of workers
GIL_BOUND = 0.4  # of the time
GIL_TURN_MS = 5.0  # Python's switch interval: about the most that a step adds to a busy GIL's time
GIL_LIMITS_GAIN = 1.5  # times the step that workers would otherwise allow
WORKER_HEADROOM = 1.25
MAX_WORKERS = 16
MOST_CALLS = 32  # of a parallel map, where some are slow
OTHER_STAGES = 0.2  # of tf.data's time, from which they need a thread beside the slow stage's
LARGER_POOL = 1.2  # calls at once per core, from which tf.data has more than its default threads
HEAVY_READ_MIB_PER_S = 2.0
REFILL_STEPS = 4  # an epoch's first wait, in ordinary steps
REFILL_OF_WAIT = 0.5
SLOW_START_S = 0.15  # where no shuffle buffer explains it
SLOW_TURNOVER_S = 0.3  # per epoch
LEAST_STALLS = 3  # fewer are bad luck
LATER_EPOCHS_WAIT = 0.2  # of the first epoch's, below which the wait has passed

# What a pause adds to the next step on a CPU. benchmarks/cold_steps.py measures it.
COLD_MS = (2.0, 4.0)  # after a long pause: the least and the most
COLD_GROWTH = 0.17  # of the step, between those
COLD_HALF_PAUSE_MS = 12.0  # adds half of that
COLD_SHARE = 0.25  # of the step, at most: this bounds the error on a host that stays warm

# What a worker's CPU time adds to a step that fills the cores, as a multiple of that time spread
# over them all. benchmarks/crowding.py measures it.
CROWDING, CROWDING_ON_TORCH = 1.3, 2.0

# TensorFlow's stalls as it frees an iterator. benchmarks/iterator_stalls.py measures them.
STALL_SHARE = 0.2  # of an epoch, on average
STALL_BUSY = 0.5  # of the cores, below which none are expected
FIRST_SLEEP_S, LONGEST_STALL_S = 0.02, 60.0  # the autotuner's, in `Model::OptimizeLoop`
EPOCH_SPREAD = 1.2  # an epoch may be that much longer or shorter than predicted

# What starting one step costs, in ms, whatever its size: per call and per weight tensor.
DISPATCH_MS = {"tensorflow": (0.9, 0.015), "jax": (0.35, 0.004), "torch": (1.5, 0.15)}
EAGER_MS = (2.0, 1.5)
USUAL_LOOP_NS = 45.0  # the `python_loop_ns` at which those hold
HOST_SLOWNESS = (0.5, 2.5)  # bounds on scaling them: a debugger slows the loop far more than a step
DISPATCH_DOMINATES = 0.5  # of a step
GPU_IDLE_IN_COMPUTE = 0.75  # in place of those estimates, where NVML gives the utilization

LEAST_RECOMPILES = 3
VALIDATION_HEAVY = 0.25  # of the fit
VALIDATION_GOAL = 0.10

SLOWDOWN_FACTOR = 1.3  # the last quarter against the first
SLOWDOWN_LEAST_WINDOWS = 24
SLOWDOWN_LEAST_S = 1.5
MACHINE_DRIFT, MACHINE_DRIFT_S = 2.0, 30.0  # in so short a fit, compute can drift by this factor
QUEUE_STEPS = 200  # the most that a prefetch queue is taken to hold
MOVED_WITH_IT = 0.10  # relative change of a reading
