"""Writes mimir_dlm_plugin/__init__.pyi, from which editors and type checkers read the API's keyword parameters.

Run it after changing a public name, a public signature or an option: python tests/generate_stub.py
"""

import ast
import builtins
import inspect
import subprocess
import sys
from pathlib import Path

import mimir_dlm_plugin as dlm

STUB_PATH = Path(__file__).parents[1] / "mimir_dlm_plugin/__init__.pyi"
_HEADER = "# Generated from the signatures and the settings classes by tests/generate_stub.py. Do not edit.\n"
_MODULE_BY_TYPE_NAME = {"Any": "typing", "Literal": "typing", "Path": "pathlib", "Sequence": "collections.abc"}
_MODULE_BY_TYPE_NAME |= {"Source": "mimir_dlm_plugin.data.sources"} | dict.fromkeys(
    ("Attacks", "PathLike"), "mimir_dlm_plugin.api"
)


def format_parameters(signature):
    return signature.format(quote_annotation_strings=False)


def iterate_annotation_names(signature):
    annotations = [signature.return_annotation, *(parameter.annotation for parameter in signature.parameters.values())]
    for annotation in filter(lambda annotation: annotation is not signature.empty, annotations):
        yield from (node.id for node in ast.walk(ast.parse(annotation)) if isinstance(node, ast.Name))


def create_stub():
    """Return the unformatted source. Each name that has no expanded signature is imported from its module."""
    module_by_name = {
        alias.name: node.module
        for node in ast.parse(Path(dlm.__file__).read_text()).body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    module_by_name |= _MODULE_BY_TYPE_NAME
    used_names, imports, definitions = set(), [], []
    for name in dlm.__all__:
        value = getattr(dlm, name)
        function = value.__init__ if inspect.isclass(value) else value
        if "__signature__" not in getattr(function, "__dict__", ()):
            used_names.add(name)
            continue
        for annotation_name in set(iterate_annotation_names(function.__signature__)) - set(vars(builtins)):
            module_by_name.setdefault(annotation_name, value.__module__)
            used_names.add(annotation_name)
        definition = f"def {function.__name__}{format_parameters(function.__signature__)}:\n"
        if inspect.isclass(value):
            imports.append(f"from {value.__module__} import {name} as _{name}\n")
            definitions.append(
                f'class {name}(_{name}):\n    """{inspect.getdoc(value)}"""\n    {definition}        ...\n'
            )
        else:
            definitions.append(f'{definition}    """{inspect.getdoc(value)}"""\n')
    defined_names = {name for name in dlm.__all__ if name not in used_names}
    imports += [f"from {module_by_name[name]} import {name}\n" for name in sorted(used_names - defined_names)]
    return "".join([_HEADER, *imports, f"__all__ = {dlm.__all__!r}\n", *definitions])


if __name__ == "__main__":
    STUB_PATH.write_text(create_stub())
    for arguments in (["check", "--fix", "--select", "I"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *arguments, "--quiet", STUB_PATH], check=True)
