"""The names that a model gives its own classes."""

import ast

from int8doctor.graph.network import Network


def names_in(network: Network) -> dict[int, str]:
    """Ultralytics writes them into the model's metadata, as a Python dict. Anything else there is not ours to read."""
    text = next((entry.value for entry in network.shell.metadata_props if entry.key == "names"), "{}")
    try:
        return {int(number): str(name) for number, name in ast.literal_eval(text).items()}
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError, RecursionError):
        return {}
