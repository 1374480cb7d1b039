"""Every private name of a framework that the package reads, sets or imports.

`private.check` looks each up in the installed versions, and turns off the feature of one that has
gone. `tests/test_layout.py` fails on a private name that the source uses and this table lacks.
"""

import enum
from typing import NamedTuple


class Feature(enum.Enum):
    """What goes off when a name has gone. The value is the subject of a sentence for the user."""

    WATCHING = "Watching"
    FLAG = "Watching calls that have no GPUWatch callback"
    BACKEND = "Support for this backend, which input wait and placement need,"
    INPUT_WAIT = "Input wait"
    INPUT = "Describing the input"
    MODEL = "Describing the model"
    PLACEMENT = "Device placement"
    STEP_AXIS = "Continuing the step axis"
    COMPILING = "Timing compilation"
    EAGER_CHECK = "The check for an eager step"
    PROFILING = "Profiling"
    TRYING = "Measuring with `try` and `verify`"
    MODEL_TRIALS = "Trying changes to how the model is compiled"
    PIPELINE_COPY = "Copying a tf.data pipeline"


class Row(NamedTuple):
    """Names that one class, function or module has.

    Attributes:
        owner: `module:attribute`, or a module. The first that exists counts, of several that `|`
            divides. `keras` stands for `tf_keras` too.
        names: Divided by spaces. `a|b` is content with either. An attribute that a class sets on
            its instances counts, and so does a function's variable or keyword.
        feature: What needs them.
        since: The first release of the owner's package that has them.
        before: The first release that is known not to have them.
        backend: The one backend on which the feature needs them.
        if_imported: The owner's module is slow to import, and matters only once a program has.
    """

    owner: str
    names: str
    feature: Feature
    since: tuple[int, ...] = ()
    before: tuple[int, ...] | None = None
    backend: str | None = None
    if_imported: bool = False


def _keras2(owner: str, names: str, feature: Feature, since: tuple[int, ...] = ()) -> Row:
    return Row(owner, names, feature, since, before=(3,))


def _keras3(owner: str, names: str, feature: Feature, backend: str | None = None) -> Row:
    return Row(owner, names, feature, since=(3,), backend=backend)


def _in_keras2(path: str) -> str:
    """Keras 2.13 moved its modules into `src`."""
    return f"keras.src.{path}|keras.{path}"


def _stage(module: str, name: str) -> str:
    """TensorFlow 2.11 and 2.12 moved each stage of tf.data into a module of its own."""
    homes = (f"{_DATA}.{module}", f"{_DATA}.dataset_ops")
    return "|".join(f"{home}:_{name}|{home}:{name}" for home in homes)


_LIST = "keras.callbacks:CallbackList"
_MODEL = "keras:Model"
_LAYER = "keras.layers:Layer"
_TRAINERS = "keras.src.trainers"
_EPOCHS = f"{_TRAINERS}.epoch_iterator:EpochIterator"
_TF = "tensorflow.python"
_DATA = f"{_TF}.data.ops"
_CONTEXT = f"{_TF}.eager.context"
_TRACING = f"{_TF}.eager.polymorphic_function"

_KERAS3 = (
    _keras3("keras.src.backend.config", "backend", Feature.WATCHING),
    _keras3(_LIST, "_model", Feature.FLAG),
    _keras3(_LIST, "_async_train _async_test", Feature.INPUT_WAIT),
    _keras3(f"{_MODEL}.fit", "epoch_iterator", Feature.INPUT_WAIT),
    _keras3(_EPOCHS, "data_adapter catch_stop_iteration", Feature.INPUT_WAIT),
    _keras3(_EPOCHS, "_current_iterator", Feature.INPUT_WAIT, "torch"),
    _keras3(_EPOCHS, "_num_batches", Feature.INPUT),
    _keras3("keras.utils:PyDataset", "_workers _use_multiprocessing", Feature.INPUT),
    _keras3("keras:Variable", "_value", Feature.PLACEMENT),
    _keras3(_MODEL, "_jax_state _jax_state_synced", Feature.PLACEMENT, "jax"),
    _keras3(_MODEL, "_distribute_strategy", Feature.PLACEMENT, "tensorflow"),
    _keras3(_LAYER, "_called", Feature.EAGER_CHECK, "jax"),
    _keras3(_LAYER, "_trainable_variables _build_shapes_dict", Feature.MODEL),
    _keras3(_MODEL, "_compile_metrics", Feature.MODEL),
    _keras3(f"{_TRAINERS}.compile_utils:CompileMetrics", "_user_metrics", Feature.MODEL),
    _keras3("keras:Sequential", "_functional", Feature.MODEL),
    _keras3("keras:Function", "_nodes_by_depth", Feature.MODEL),
    _keras3("keras.src.ops.node:Node", "_keras_history", Feature.MODEL),
    _keras3("keras.layers:MultiHeadAttention", "num_heads|_num_heads", Feature.MODEL),
    _keras3(f"{_TRAINERS}.trainer", "model_supports_jit", Feature.MODEL),
    _keras3("keras.src.backend.jax.rnn", "lstm", Feature.MODEL, "jax"),
    _keras3("keras.src.backend.torch.rnn", "lstm gru", Feature.MODEL, "torch"),
    _keras3("keras.optimizers:Optimizer", "_iterations", Feature.STEP_AXIS),
    _keras3("keras.optimizers:Optimizer", "_learning_rate", Feature.TRYING),
    _keras3("keras:Variable", "_value", Feature.TRYING),
    _keras3(_MODEL, "_compile_loss _eval_epoch_iterator _run_eagerly", Feature.TRYING),
    _keras3("keras.src.backend.common.global_state", "GLOBAL_STATE_TRACKER", Feature.TRYING),
    _keras3("keras.utils:PyDataset", "_max_queue_size", Feature.TRYING),
    _keras3(_LAYER, "_inbound_nodes", Feature.TRYING),
    _keras3("keras.metrics:MeanMetricWrapper", "_fn", Feature.TRYING),
    _keras3(
        f"{_TRAINERS}.compile_utils:CompileLoss", "_flat_losses _user_loss_weights", Feature.TRYING
    ),
    Row("keras.callbacks:EarlyStopping", "_set_monitor_op", Feature.TRYING, since=(3, 8)),
    _keras3(_MODEL, "_jit_compile _dtype_policy", Feature.MODEL_TRIALS),
    _keras3(f"{_TRAINERS}.trainer", "model_supports_jit", Feature.MODEL_TRIALS),
    Row("keras.src.utils.rng_utils", "get_random_seed", Feature.TRYING, since=(3, 10)),
)

_KERAS2_HANDLER = _in_keras2("engine.data_adapter:DataHandler")
_KERAS2_OLD_OPTIMIZER = (
    _in_keras2("optimizers.legacy.optimizer_v2:OptimizerV2")
    + "|keras.optimizers.optimizer_v2.optimizer_v2:OptimizerV2"
)
_KERAS2 = (
    _keras2(_LIST, "_supports_tf_logs", Feature.WATCHING),
    _keras2(_MODEL, "_steps_per_execution", Feature.WATCHING),
    _keras2(f"{_MODEL}.fit", "data_handler", Feature.INPUT_WAIT),
    _keras2(_KERAS2_HANDLER, "_adapter catch_stop_iteration", Feature.INPUT_WAIT),
    _keras2(_in_keras2("engine.training:_TestFunction"), "_function", Feature.INPUT_WAIT, (2, 13)),
    _keras2(_MODEL, "_distribution_strategy", Feature.PLACEMENT),
    _keras2(_LAYER, "_trainable_weights", Feature.MODEL),
    _keras2(_in_keras2("engine.functional:Functional"), "_nodes_by_depth", Feature.MODEL),
    _keras2(_in_keras2("engine.node:Node"), "_keras_history", Feature.MODEL),
    _keras2(_in_keras2("engine.compile_utils:LossesContainer"), "_losses", Feature.MODEL),
    _keras2(_in_keras2("engine.compile_utils:MetricsContainer"), "_user_metrics", Feature.MODEL),
    _keras2("keras.layers:MultiHeadAttention", "_num_heads", Feature.MODEL),
    _keras2(_KERAS2_OLD_OPTIMIZER, "_name", Feature.MODEL),
    _keras2(_KERAS2_OLD_OPTIMIZER, "_iterations _hyper _deferred_dependencies", Feature.STEP_AXIS),
    _keras2(
        "keras.src.optimizers.optimizer:_BaseOptimizer|keras.optimizers.optimizer:_BaseOptimizer",
        "_built _learning_rate",
        Feature.TRYING,
        since=(2, 12),
    ),
    _keras2(_MODEL, "_eval_data_handler _run_eagerly", Feature.TRYING),
    _keras2(_KERAS2_HANDLER, "_insufficient_data", Feature.TRYING),
    _keras2(_in_keras2("backend"), "_SEED_GENERATOR", Feature.TRYING),
    _keras2(_MODEL, "_jit_compile", Feature.MODEL_TRIALS),
)

_EITHER_KERAS = (
    Row(f"{_MODEL}.fit", "_use_cached_eval_dataset callbacks", Feature.WATCHING),
    Row(f"{_MODEL}.evaluate", "use_cached_eval_dataset", Feature.WATCHING),
    Row(f"{_MODEL}.fit", "val_x", Feature.INPUT),
    Row("keras.callbacks:TensorBoard", "_stop_batch", Feature.PROFILING),
    Row(_LAYER, "_flatten_layers", Feature.MODEL),
    Row(_LAYER, "_flatten_layers", Feature.TRYING),
)

_FETCHES_ON_TENSORFLOW = (
    (f"{_DATA}.iterator_ops:OwnedIterator", "_iterator_resource _next_internal"),
    (f"{_TF}.distribute.input_lib:DistributedIterator", "_type_spec"),
    (
        "tensorflow:TypeSpec",
        "_component_specs _to_components _from_components _serialize _deserialize",
    ),
    ("tensorflow:__internal__.EagerTensor", "_shape_tuple"),
    (_CONTEXT, "anonymous_name executing_eagerly global_seed"),
)
_IMPORTED_ON_TENSORFLOW = (
    (_CONTEXT, "context context_safe"),
    (f"{_CONTEXT}:Context", "_context_handle"),
    (f"{_TF}.framework.config", "is_op_determinism_enabled"),
    (f"{_TF}.ops.gen_resource_variable_ops", "read_variable_op"),
    (f"{_TF}.pywrap_tfe", "TFE_Py_UID"),
    (
        f"{_TF}.data.util.structure",
        "from_compatible_tensor_list get_flat_tensor_shapes get_flat_tensor_types",
    ),
)
_STAGES = (
    ("tensorflow:data.Dataset", "_inputs"),
    (f"{_DATA}.iterator_ops:OwnedIterator", "_dataset"),
    (f"{_TF}.distribute.input_lib:DistributedDataset", "_original_dataset"),
    (f"{_DATA}.structured_function:StructuredFunctionWrapper", "_func"),
    (_stage("map_op", "ParallelMapDataset"), "_map_func _num_parallel_calls _name"),
    (_stage("filter_op", "FilterDataset"), "_predicate"),
    (_stage("batch_op", "BatchDataset"), "_batch_size _drop_remainder"),
    (_stage("prefetch_op", "PrefetchDataset"), "_buffer_size"),
    (_stage("shuffle_op", "ShuffleDataset"), "_buffer_size _reshuffle_each_iteration"),
    (_stage("skip_op", "SkipDataset"), "_count"),
    (_stage("shard_op", "ShardDataset"), "_num_shards"),
)
_COPIED_STAGES = (
    (f"{_DATA}.structured_function:StructuredFunctionWrapper", "_input_structure"),
    (_stage("map_op", "ParallelMapDataset"), "_deterministic"),
    (f"{_TF}.data.experimental.ops.prefetching_ops:_CopyToDeviceDataset", "_source_device_string"),
    (_stage("cache_op", "CacheDataset"), "_filename"),
    (_stage("snapshot_op", "SnapshotDataset"), "_path"),
    (_stage("repeat_op", "RepeatDataset"), "_count"),
    (_stage("shuffle_op", "ShuffleDataset"), "_seed _seed2"),
    (_stage("interleave_op", "InterleaveDataset"), "_cycle_length _block_length"),
)
_TENSORFLOW = (
    Row(
        "tensorflow:__internal__.function.Function",
        "_list_all_concrete_functions",
        Feature.PROFILING,
        backend="tensorflow",
    ),
    *(Row(*row, Feature.INPUT_WAIT, backend="tensorflow") for row in _FETCHES_ON_TENSORFLOW),
    *(Row(*row, Feature.BACKEND, backend="tensorflow") for row in _IMPORTED_ON_TENSORFLOW),
    *(Row(*row, Feature.INPUT) for row in _STAGES),
    *(Row(*row, Feature.PIPELINE_COPY) for row in (*_STAGES, *_COPIED_STAGES)),
    Row(
        f"{_TRACING}.tracing_compilation|{_TRACING}.tracing_compiler|{_TF}.eager.function",
        "_graph_building_time_counter",
        Feature.COMPILING,
        backend="tensorflow",
    ),
    Row(f"{_TF}.distribute.values:DistributedValues", "_values", Feature.PLACEMENT),
    Row(f"{_TF}.pywrap_tfe", "TFE_ContextListDevices TF_DeleteDeviceList", Feature.PLACEMENT),
    Row(
        f"{_TF}.client.pywrap_tf_session", "TF_DeviceListCount TF_DeviceListName", Feature.PLACEMENT
    ),
    Row(f"{_TF}.profiler.profiler_v2", "_profiler_lock", Feature.PROFILING),
    Row(_CONTEXT, "_context", Feature.TRYING),
    Row(f"{_CONTEXT}:Context", "_rng _seed", Feature.TRYING),
    Row(f"{_TF}.ops.stateful_random_ops", "global_generator", Feature.TRYING),
    Row(f"{_TF}.ops.resource_variable_ops:ResourceVariable", "_handle", Feature.TRYING),
    Row(f"{_TF}.ops.script_ops:_internal_py_func", "_py_funcs_used_in_graph", Feature.TRYING),
    Row(f"{_DATA}.dataset_ops:DatasetV2._GeneratorState", "_generator", Feature.TRYING),
    Row(f"{_DATA}.dataset_ops:UnaryDataset", "_input_dataset", Feature.TRYING),
    Row(
        f"{_TF}.lib.io._pywrap_file_io",
        "WritableFile CopyFile RenameFile DeleteFile DeleteRecursively CreateDir",
        Feature.TRYING,
    ),
    Row(f"{_TF}.lib.io.tf_record", "TFRecordWriter", Feature.TRYING),
    Row(f"{_TF}.checkpoint.checkpoint", "TrackableSaver", Feature.TRYING),
    Row(f"{_TF}.ops.gen_summary_ops", "create_summary_file_writer", Feature.TRYING),
)

_JAX = (
    Row("jax._src.xla_bridge", "backends_are_initialized", Feature.BACKEND, backend="jax"),
    Row("jax._src.distributed", "global_state", Feature.BACKEND, backend="jax"),
    Row("jax._src.profiler", "_profile_state", Feature.PROFILING),
    Row("jax._src.profiler:_profile_state", "lock", Feature.PROFILING),
)

_TORCH_LOADERS = "torch.utils.data.dataloader"
_TORCH = (
    Row(f"{_TORCH_LOADERS}:_MultiProcessingDataLoaderIter", "_data_queue", Feature.INPUT_WAIT),
    Row("torch.autograd", "_profiler_enabled", Feature.PROFILING),
    Row("torch.autograd.profiler", "_is_profiler_enabled _prepare_profiler", Feature.PROFILING),
    Row("torch:_C._profiler", "_ExperimentalConfig", Feature.PROFILING, backend="torch"),
    Row("torch._dynamo.utils", "compilation_time_metrics", Feature.COMPILING, if_imported=True),
    Row("torch._dynamo.convert_frame", "_compile", Feature.COMPILING, if_imported=True),
    Row("torch.utils.data:DataLoader", "_iterator", Feature.TRYING),
    Row("torch.serialization", "_open_zipfile_writer", Feature.TRYING),
)

_OTHER_LIBRARIES = (Row("h5py._hl.files", "make_fid", Feature.TRYING),)

TABLE = (*_KERAS3, *_KERAS2, *_EITHER_KERAS, *_TENSORFLOW, *_JAX, *_TORCH, *_OTHER_LIBRARIES)
