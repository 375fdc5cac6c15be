"""Strict YAML: duplicate keys and excessive alias expansion are rejected, and 1e6 is a number."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from idkrun.errors import InputError
from idkrun.storage import decode_text

_MAX_FILE_BYTES = 250_000
_MAX_EXPANDED_NODES = 100_000  # With every alias expanded.

_TAG_PREFIX = "tag:yaml.org,2002:"
_INHERITED_IMPLICIT_TYPES = ("bool", "null", "merge")
_NUMBER_PATTERN_BY_TYPE = {
    "int": r"[-+]?[0-9][0-9_]*$",
    "float": r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN|NAN)$",
}
_NUMBER_FIRST_CHARACTERS = "-+.0123456789"


class _SettingsLoader(yaml.SafeLoader):
    """A loader whose numbers are all decimal: 010 is ten, and 1:30 and dates are strings."""


class _SettingsDumper(yaml.SafeDumper):
    """A dumper that writes lists inline, and quotes the strings that `_SettingsLoader` would read as another type."""


def _configure_loader_and_dumper() -> None:
    """Replace the number syntax of YAML 1.1 with `_NUMBER_PATTERN_BY_TYPE`, and select the inline style for lists."""
    _SettingsLoader.yaml_implicit_resolvers = {
        first_character: [
            (tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG_PREFIX) in _INHERITED_IMPLICIT_TYPES
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    for type_name, pattern in _NUMBER_PATTERN_BY_TYPE.items():
        tag = _TAG_PREFIX + type_name
        first_characters = list(_NUMBER_FIRST_CHARACTERS)
        yaml.add_implicit_resolver(tag, re.compile(pattern), first_characters, _SettingsLoader, _SettingsDumper)
    _SettingsLoader.add_constructor(_TAG_PREFIX + "int", lambda _, node: int(node.value.replace("_", "")))
    _SettingsDumper.add_representer(
        list, lambda dumper, items: dumper.represent_sequence(_TAG_PREFIX + "seq", items, flow_style=True)
    )


_configure_loader_and_dumper()


@dataclass(frozen=True)
class YamlDocument:
    """A parsed YAML document, with the line number of each top-level key."""

    value: Any
    line_numbers: dict[str, int]


def read_yaml(path: Path) -> YamlDocument:
    """Read and parse the YAML file at `path`, which may have at most `_MAX_FILE_BYTES` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {_MAX_FILE_BYTES:,} bytes. Specify a config file.")
    return parse_yaml(decode_text(content, str(path)), str(path))


def parse_yaml(text: str, source: str) -> YamlDocument:
    """Parse `text`, or raise an `InputError` that names `source`, the file or option that supplied it."""
    try:
        return _build_document(text, source)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        raise InputError(_format_syntax_error(error, text, source)) from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply, or has a recursive alias. Flatten it.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        # An explicit tag such as !!int on an invalid value raises one of the built-in exceptions.
        raise InputError(f"{source} is not valid YAML ({error}). Write plain `key: value` lines.") from None


def dump_yaml(value: Any) -> str:
    """Return `value` as YAML text, with its keys in order and no line wrapping."""
    return yaml.dump(value, Dumper=_SettingsDumper, sort_keys=False, allow_unicode=True, width=_MAX_FILE_BYTES)


def dump_inline_yaml(value: Any) -> str:
    """Return `value` as one line of YAML, as `--set` accepts it."""
    inline_list = dump_yaml([value]).strip()
    return inline_list[1:-1]  # Without the brackets.


def _build_document(text: str, source: str) -> YamlDocument:
    """Parse `text` to a node graph, validate the graph, and only then construct the Python values."""
    loader = _SettingsLoader(text)
    root = loader.get_single_node()
    if root is None:
        return YamlDocument(None, {})
    if _count_expanded_nodes(root, {}, source) > _MAX_EXPANDED_NODES:
        raise InputError(f"{source} expands to more than {_MAX_EXPANDED_NODES:,} values. Use fewer aliases (*name).")
    top_level_pairs = root.value if isinstance(root, yaml.MappingNode) else []
    line_numbers = {str(key.value): key.start_mark.line + 1 for key, _ in top_level_pairs}
    return YamlDocument(loader.construct_document(root), line_numbers)


def _format_syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    """Return a message that names the lines of `error` in `text`, and the likely fix."""
    # An unclosed bracket is detected some lines after it opens, so report both lines.
    line_numbers = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
    location = " to ".join(f"line {line_number}" for line_number in line_numbers)
    if "\N{NO-BREAK SPACE}" in text:
        hint = "It contains no-break spaces, as text copied from a web page can. Replace them with regular spaces."
    else:
        hint = "Write `key: value`, indent with spaces, and close every bracket and quote."
    return f"{source}, {location}: this is not valid YAML ({error.problem}). {hint}"


def _count_expanded_nodes(node: yaml.Node, count_by_node_id: dict[int, int], source: str) -> int:
    """Return the size of `node` with all aliases expanded, and check the keys of each mapping in it.

    `count_by_node_id` memoizes the sizes, so the aliases are never actually expanded.
    """
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in count_by_node_id:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, source)
            children = [child for pair in node.value for child in pair]
        descendant_count = sum(_count_expanded_nodes(child, count_by_node_id, source) for child in children)
        count_by_node_id[id(node)] = 1 + descendant_count
    return count_by_node_id[id(node)]


def _check_keys(mapping: yaml.MappingNode, source: str) -> None:
    """Raise `InputError` if `mapping` has a duplicate key or a key that is not a scalar."""
    line_number_by_key: dict[str, int] = {}
    for key, _ in mapping.value:
        line_number = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{source}, line {line_number}: a key must be a name. Write `key: value`.")
        if key.value in line_number_by_key:
            raise InputError(
                f"{source}, line {line_number}: {key.value!r} is repeated from line {line_number_by_key[key.value]}. "
                "Remove one of the two."
            )
        line_number_by_key[key.value] = line_number
