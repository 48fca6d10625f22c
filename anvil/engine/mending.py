"""Mends a call that has one clear meaning, such as one in another agent's words. Pure.

It runs before the call is classified, shown or judged, so the gate and the card see what will run.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from anvil.core.errors import ToolError
from anvil.core.results import listed
from anvil.core.tool import Arguments, Tool

Schema = Mapping[str, Any]

# Names are compared without letter case, underscores and hyphens.
_TOOLS = {
    "read_file": "read view viewfile openfile cat",
    "list_directory": "ls list listdir listfiles",
    "glob": "findfiles",
    "grep_search": "grep ripgrep rg searchfilecontent grepfiles",
    "write_file": "write writetofile createfile",
    "edit": "multiedit editfile replace strreplace searchreplace replacestringinfile",
    "run_shell_command": "bash sh shell shellcommand execcommand executecommand executebash runcommand "
    "runterminalcmd runterminalcommand runinterminal",
    "update_plan": "todowrite writetodos",
    "web_search": "searchweb googlewebsearch",
    "web_fetch": "fetch fetchurl",
    "activate_skill": "skill",
    "task": "agent",
}
_FILE = "path file filename targetfile absolutepath"
_FOLDER = "directory dir folder dirpath directorypath targetdirectory"
_WORKING_FOLDER = "directory workdir cwd workingdirectory workingdir workingfolder dir dirpath folder path"
_ARGUMENTS = {
    "read_file": {"file_path": _FILE},
    "list_directory": {"path": f"{_FOLDER} filepath"},
    "glob": {"pattern": "glob globpattern", "path": _FOLDER},
    "grep_search": {
        "pattern": "query regex",
        "path": f"{_FOLDER} file filepath",
        "glob": "include includepattern filepattern",
        "limit": "headlimit maxresults",
        "ignore_case": "i caseinsensitive",
        "context": "contextlines",
        "files_only": "l fileswithmatches",
    },
    "git_inspect": {"revision": "rev ref commit", "path": "file filepath", "summary": "stat"},
    "write_file": {"file_path": _FILE, "content": "contents text filetext"},
    "edit": {
        "file_path": _FILE,
        "old_string": "oldstr oldtext old",
        "new_string": "newstr newtext new",
        "replace_all": "allowmultiple",
    },
    "run_shell_command": {
        "command": "cmd",
        "directory": _WORKING_FOLDER,
        "timeout": "timeoutms",
        "background": "runinbackground isbackground",
    },
    "update_plan": {"plan": "todos steps", "step": "content description"},
    "web_search": {"query": "q searchterm"},
    "activate_skill": {"name": "skill skillname"},
    "task": {"subagent_type": "agent agenttype subagent"},
}
# To ignore one of these would change or erase what the model meant to keep.
_NEVER_IGNORED = {
    "write_file": "append dryrun startline endline insertline offset",
    "edit": "dryrun",
    "run_shell_command": f"dryrun {_WORKING_FOLDER}",
}
_NAMESPACE = re.compile(r"\A(functions|tools|default_api)[.:]")
_OPERATOR = re.compile(r"\d*[;&|<>]+.*")


def tool_name(name: str, offered: Collection[str]) -> str:
    """The tool that is meant. A name that fits none, or several, is returned as it is."""
    if name in offered:
        return name
    key = _key(_NAMESPACE.sub("", name.strip()))
    meant = [each for each in offered if _key(each) == key]
    meant = meant or [each for each in offered if key in _TOOLS.get(each, "").split()]
    return meant[0] if len(meant) == 1 else name


def mend(tool: Tool, arguments: Arguments) -> tuple[Arguments, list[str]]:
    """The arguments, and the names of those that the tool will ignore. Raises ``ToolError``."""
    name, schema, ignored = tool.spec.name, tool.spec.parameters, list[str]()
    properties = schema.get("properties", {})
    if not getattr(tool, "ignores_unknown_arguments", False):  # Only its server knows what it takes.
        return {key: _decoded(value, properties.get(key)) for key, value in arguments.items()}, ignored
    if name in _TRANSLATORS and (arguments.keys() - properties.keys() or name == "run_shell_command"):
        translated = _TRANSLATORS[name](dict(arguments))
        if translated.keys() - arguments.keys() <= properties.keys():  # A host's tool may have the name.
            arguments = translated
    arguments = _object(arguments, properties, _ARGUMENTS.get(name, {}), "", ignored)
    is_strict = getattr(tool, "refuses_unknown_arguments", False)
    if is_strict and (unknown := [*_unknown(arguments, schema, schema)]):
        names = listed([f"{name:.60}" for name in unknown], 20)
        raise ToolError(f"This call was not run, because the tool has no argument {names}. {_takes(tool)}")
    for each in ignored:
        value = arguments.get(each)
        appends = name == "write_file" and each == "mode" and value in ("a", "append")
        if appends or (value and _key(each) in _NEVER_IGNORED.get(name, "").split()):
            raise ToolError(f"This call was not run, because {each} would be ignored. {_takes(tool)}")
    return arguments, ignored


def _unknown(value: object, schema: Schema, root: Schema, where: str = "") -> Iterator[str]:
    """Yield the names, at any depth, of the arguments that have a value and no place in the schema."""
    if "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
    if not isinstance(value, dict | list) or where.count(".") > 50:
        return
    if choices := [each for each in schema.get("anyOf", ()) if each.get("type") in (None, "object", "array")]:
        yield from min((list(_unknown(value, each, root, where)) for each in choices), key=len)
    elif isinstance(value, list):
        inner = schema.get("items")
        for each in value if isinstance(inner, dict) else ():
            yield from _unknown(each, inner or {}, root, where)
    else:
        others = schema.get("additionalProperties")
        for name, each in value.items():
            if (inner := schema.get("properties", {}).get(name, others)) is None or inner is False:
                if each is not None and ("properties" in schema or not where):
                    yield where + name
            elif isinstance(inner, dict):
                yield from _unknown(each, inner, root, f"{where}{name}.")


def ignored_note(tool: Tool, ignored: Sequence[str]) -> str:
    names = ", ".join(f"{name:.60}" for name in list(dict.fromkeys(ignored))[:20])
    return f"[Ignored arguments: {names}. {_takes(tool)}]"


def _takes(tool: Tool) -> str:
    return f"{tool.spec.name} takes {', '.join(tool.spec.parameters.get('properties', ())) or 'nothing'}."


def _key(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _object(
    given: Arguments, properties: Schema, aliases: Mapping[str, str], where: str, ignored: list[str]
) -> Arguments:
    mended = {name: value for name, value in given.items() if name in properties}
    renamed: dict[str, str] = {}
    for name in (name for name, value in given.items() if name not in properties and value is not None):
        meant = next(_meanings(_key(name), properties, aliases), None)
        if meant in renamed and mended[meant] != given[name]:
            raise ToolError(
                f"{renamed[meant]} and {name} differ, so this call was not run. Give {meant} alone."
            )
        if meant and (mended.get(meant, given[name]) == given[name] or _is_blank(meant, mended[meant])):
            mended[meant], renamed[meant] = given[name], name
        else:
            mended[name] = given[name]
            ignored.append(where + name)
    for name in mended.keys() & properties.keys():
        mended[name] = value = _decoded(mended[name], properties[name])
        if isinstance(value, list) and (inner := properties[name].get("items", {}).get("properties")):
            mended[name] = [
                _object(each, inner, aliases, f"{name}[].", ignored) if isinstance(each, dict) else each
                for each in value
            ]
    return mended


def _meanings(key: str, properties: Schema, aliases: Mapping[str, str]) -> Iterator[str]:
    yield from (name for name in properties if _key(name) == key)
    yield from (name for name in properties if key in aliases.get(name, "").split())


def _is_blank(name: str, value: object) -> bool:
    """Tell whether a model filled in an argument that it did not need. An empty ``content`` is meant."""
    return value is None or (value == "" and name in ("directory", "path", "file_path"))


def _decoded(value: Any, schema: object) -> Any:
    """Decode a list or an object that was sent as JSON text, where the schema takes no text."""
    if isinstance(value, str) and isinstance(schema, dict) and value.lstrip()[:1] in ("[", "{"):
        choices = [schema, *schema.get("anyOf", ())]
        kinds = str([choice.get("type") for choice in choices if isinstance(choice, dict)])
        with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            if "string" not in kinds and ("array" if value.lstrip()[0] == "[" else "object") in kinds:
                return msgspec.json.decode(value)
    return value


def _line_range(arguments: Arguments) -> Arguments:
    """Translate the ranges of other agents, which count lines from 1 and name the last."""
    names = {_key(name): name for name in arguments}
    start, end = arguments.get(names.get("startline", ""), 1), arguments.get(names.get("endline", ""))
    is_clear = type(start) is int and start >= 1 and (end is None or (type(end) is int and end >= start))
    if names.keys() & {"startline", "endline"} and is_clear and not arguments.keys() & {"offset", "limit"}:
        arguments = {
            name: value for name, value in arguments.items() if _key(name) not in ("startline", "endline")
        }
        arguments |= {"offset": start - 1} | ({"limit": end - start + 1} if end else {})
    return arguments


def _search_options(arguments: Arguments) -> Arguments:
    if arguments.get("output_mode") in ("content", "files_with_matches"):
        arguments.setdefault("files_only", arguments.pop("output_mode") != "content")
    if isinstance(arguments.get("case_sensitive"), bool):
        arguments.setdefault("ignore_case", not arguments.pop("case_sensitive"))
    if arguments.get("-n") is True:  # Lines are always numbered.
        del arguments["-n"]
    if around := [arguments.pop(flag) for flag in ("-A", "-B", "-C") if type(arguments.get(flag)) is int]:
        arguments.setdefault("context", max(around))
    return arguments


def _command_as_text(arguments: Arguments) -> Arguments:
    """Join a command given as a list of words. One that might be several commands is left to be refused."""
    for name in arguments.keys() & {"command", "cmd"}:
        if str(arguments[name]).split(maxsplit=1)[:1] == ["["] and '",' not in str(arguments[name]):
            continue  # The shell's test, as in [ "$CI" ], is also JSON.
        match _decoded(arguments[name], {"type": "array"}):
            case [str(script)] | ["bash" | "sh" | "/bin/bash" | "/bin/sh", "-c" | "-lc", str(script)]:
                arguments[name] = script
            case [str(program), *rest] if program.split() == [program] and all(
                isinstance(word, str) and not _OPERATOR.fullmatch(word) for word in rest
            ):
                import shlex

                arguments[name] = shlex.join([program, *rest])
    return arguments


_TRANSLATORS: dict[str, Callable[[Arguments], Arguments]] = {
    "read_file": _line_range,
    "git_inspect": _line_range,
    "grep_search": _search_options,
    "run_shell_command": _command_as_text,
}
