"""Which connections a script may make, and the switches that keep libraries from trying."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterable, Mapping

import psutil

# A tracker is off even with `--allow-network`, or each launch would open a run in it.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# With these a library uses what it has downloaded before, or gives up at once.
_HUBS_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
}
# The GPU's driver, and the services that look up users and groups.
_SYSTEM_SOCKETS = re.compile(r"/(.*/)?(nvidia|nscd/|sss/pipes/nss|systemd/userdb/|nslcd/)")


def switches(environment: Mapping[str, str], scratch: str, allow_network: bool) -> dict[str, str]:
    """Return the variables to add to a script's environment."""
    added = dict(_TRACKERS_OFF)
    if not allow_network:
        added.update(_HUBS_OFFLINE)
    if environment.get("MLFLOW_TRACKING_URI", "").startswith(("http", "databricks")):
        added["MLFLOW_TRACKING_URI"] = f"sqlite:///{os.path.join(scratch, 'mlflow.db')}"
    return added


def is_system_socket(path: str, environment: Mapping[str, str]) -> bool:
    """Return whether any program may need it, and it takes no orders."""
    sharing_service = environment.get("CUDA_MPS_PIPE_DIRECTORY")
    if sharing_service and os.path.dirname(path) == os.path.abspath(sharing_service):
        return True
    return bool(_SYSTEM_SOCKETS.match(path))


def is_served_by(address: str, script: Iterable[psutil.Process]) -> bool:
    """Return whether "host:port" is a port on this machine that the script itself has opened."""
    host, _, port = address.rpartition(":")
    if not _is_this_machine(host):
        return False
    for process in script:
        with contextlib.suppress(psutil.Error, OSError):
            listing = getattr(process, "net_connections", None) or process.connections
            for connection in listing("inet"):
                if connection.laddr and not connection.raddr and str(connection.laddr[1]) == port:
                    return True
    return False


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.removeprefix("::ffff:"))
    except ValueError:
        return host in ("", "localhost")
    return address.is_loopback or address.is_unspecified
