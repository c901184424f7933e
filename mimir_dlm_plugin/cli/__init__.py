"""The `mimir-dlm` command. Slow imports are deferred until a subcommand needs them."""

import io
import logging
import os
import shlex
import sys
from collections.abc import Sequence

from mimir_dlm_plugin.cli.parser import parse_arguments
from mimir_dlm_plugin.core.errors import AuditError, redact_credentials
from mimir_dlm_plugin.utils.distributed import is_main_process
lazy from mimir_dlm_plugin.cli import commands

EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    raw_arguments = list(sys.argv[1:] if argv is None else argv)
    arguments = parse_arguments(raw_arguments)
    # Silence the libraries' load-time warnings: the loader checks the same conditions and raises where they matter.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    log, handler = logging.getLogger("mimir_dlm"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(
        logging.ERROR if not is_main_process() else logging.WARNING if arguments.get("quiet") else logging.INFO
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path may hold characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    command_name = arguments.pop("command")
    try:
        command_line = redact_credentials(shlex.join(["mimir-dlm", *raw_arguments]))
        return int(getattr(commands, command_name)(arguments, command_line) or 0)
    except AuditError as error:
        print(f"mimir-dlm: error: {error}", file=sys.stderr)
        return EXIT_INVALID_INPUT
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout, or the flush at exit raises again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_INTERRUPTED
    except KeyboardInterrupt:
        saved_state = "any saved training state" if command_name == "finetune" else "the finished work"
        print(f"\nmimir-dlm: stopped. The same command resumes from {saved_state}.", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        log.removeHandler(handler)
