"""NVFlare's settings. They are written anew at each start, so that none of its own defaults can come back."""

import json
import shutil
from pathlib import Path
from typing import Any

from fl_lightning.deploy.kits import COORDINATOR, Kit

HUB, SPOKE = "fl_lightning.deploy.relay.Hub", "fl_lightning.deploy.relay.Spoke"
SILENCE_SECONDS = 60  # after which a transfer or a site is given up, and the request goes out again
POLL_SECONDS = 0.1  # between a site's requests for work
_COMMON = "nvflare.app_common"
# Whoever is not named may do nothing. "byoc" is the right to ship code.
_RIGHTS = dict.fromkeys(("submit_job", "manage_job", "view"), "any")
_RIGHTS |= dict.fromkeys(("byoc", "shell_commands", "operate"), "none")
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"timed": {"format": "%(asctime)s %(name)s: %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "timed"}},
    "root": {"level": "WARNING", "handlers": ["console"]},
}


def make_workspace(kit: Kit) -> Path:
    """It holds nothing that must last, so the jobs of an earlier start are forgotten."""
    workspace = kit.folder / "nvflare"
    shutil.rmtree(workspace, ignore_errors=True)
    shutil.copytree(kit.startup, workspace / "startup")
    (workspace / "transfer").mkdir()
    own = _coordinators_resources(kit, workspace) if kit.name == COORDINATOR else _sites_resources()
    files = {
        "resources.json": {"format_version": 2, "class_list_enforcement_mode": "enforce", **own},
        "authorization.json": {"format_version": "1.0", "permissions": {"lead": _RIGHTS}},
        "log_config.json": _LOGGING,
        "comm_config.json": {"streaming_read_timeout": SILENCE_SECONDS, "streaming_ack_wait": SILENCE_SECONDS},
    }
    _write(workspace / "local", files)
    return workspace


def _sites_resources() -> dict[str, Any]:
    return {
        "class_allow_list": [SPOKE],
        "allow_log_streaming": False,
        "client": {"retry_timeout": 30, "communication_timeout": SILENCE_SECONDS},
        "components": [
            _component("resource_manager", "resource_managers.list_resource_manager.ListResourceManager", resources={}),
            _component("process_launcher", "job_launcher.client_process_launcher.ClientProcessJobLauncher"),
        ],
    }


def _coordinators_resources(kit: Kit, workspace: Path) -> dict[str, Any]:
    storage = f"{_COMMON}.storages.filesystem_storage.FilesystemStorage"
    snapshots = {"path": storage, "args": {"root_dir": str(workspace / "snapshots"), "uri_root": "/"}}
    server = {"admin_storage": "transfer", "max_num_clients": len(kit.sites) + 1, "heart_beat_timeout": SILENCE_SECONDS}
    return {
        "class_allow_list": [HUB],
        "servers": [server],
        "snapshot_persistor": {
            "path": f"{_COMMON}.state_persistors.storage_state_persistor.StorageStatePersistor",
            "args": {"uri_root": "/", "storage": snapshots},
        },
        "components": [
            # A site's new job may begin while its last ones are still ending.
            _component(
                "job_scheduler", "job_schedulers.job_scheduler.DefaultJobScheduler", max_jobs=10 * len(kit.sites)
            ),
            _component("process_launcher", "job_launcher.server_process_launcher.ServerProcessJobLauncher"),
            {"id": "job_store", "path": storage},
            {
                "id": "job_manager",
                "path": "nvflare.apis.impl.job_def_manager.SimpleJobDefManager",
                "args": {"uri_root": str(workspace / "jobs"), "job_store_id": "job_store"},
            },
        ],
    }


def _component(name: str, path: str, **arguments: Any) -> dict[str, Any]:
    return {"id": name, "path": f"{_COMMON}.{path}", "args": arguments}


def write_job(folder: Path, site: str) -> Path:
    """The relays for one site, so that its failures touch no other. It names two classes, and ships no code."""
    meta = {"name": "relay", "deploy_map": {"app": ["server", site]}, "min_clients": 1, "mandatory_clients": [site]}
    hub = {"server": {"task_request_interval": POLL_SECONDS}, "workflows": [{"id": "hub", "path": HUB}]}
    spoke = {"executors": [{"tasks": ["*"], "executor": {"path": SPOKE}}]}
    configs: dict[str, Any] = {"config_fed_server.json": hub, "config_fed_client.json": spoke}
    _write(folder, {"meta.json": meta})
    _write(folder / "app/config", {name: {"format_version": 2, **config} for name, config in configs.items()})
    return folder


def _write(folder: Path, files: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))
