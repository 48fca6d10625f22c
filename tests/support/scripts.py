"""Shorthand for scripting the model server."""

from tests.support.model_server import says


def read(path):
    return "read_file", {"file_path": path}


def write(path, content="new"):
    return "write_file", {"file_path": path, "content": content}


def shell(command):
    return "run_shell_command", {"command": command}


def task(name, agent="general-purpose", **more):
    return "task", {"subagent_type": agent, "description": f"job {name}", "prompt": f"lane:{name}", **more}


def lane_of(request):
    """The name given to ``task``, or None for a request of the root."""
    first = request.said_by("user")[0]
    return first.removeprefix("lane:") if first.startswith("lane:") else None


def in_turn(*replies, lanes=lambda name, request: says(f"answer {name}")):
    """The root gives these replies in turn, and from then on says "done"."""

    def script(request):
        if (name := lane_of(request)) is not None:
            return lanes(name, request)
        return replies[request.turn] if request.turn < len(replies) else says("done")

    return script
