"""Launchers that run the command line in subprocesses."""

import socket
import subprocess
import sys

MODULE_COMMAND = [sys.executable, "-m", "mimir_dlm_plugin"]
PROCESS_TIMEOUT_SECONDS = 200


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_process(*command, **subprocess_options):
    """Assert that `command` exits with status 0, and return its standard output."""
    options = {"capture_output": True, "text": True, "timeout": PROCESS_TIMEOUT_SECONDS} | subprocess_options
    completed = subprocess.run(list(map(str, command)), **options)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def run_torchrun(*arguments, process_count=2):
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    launcher += [f"--nproc_per_node={process_count}", f"--master_port={find_free_port()}"]
    return run_process(*launcher, *MODULE_COMMAND[1:], *arguments)


def run_hosted(run_py, *arguments, **subprocess_options):
    """Run the plugin inside the MIMIR checkout that contains `run_py`."""
    return run_process(*MODULE_COMMAND, run_py, *arguments, **subprocess_options)
