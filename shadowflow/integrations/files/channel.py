"""The channel of `@.files`. A request is a dict, whose `action` is one of these.

- `initial`: the `state` of a `path` before the serving function changed it.
- `listing`: the `names` in the directory `path`, joined by `/`, before one of them was removed.
- `final`: the `states` of the paths that a function changed, as they were when it returned.
- `save`, `write` or `delete`: a change to the file `name` in a Django `storage`.
- The name of any other method of a storage, which is a read.
"""

from collections.abc import Sequence
from typing import Any

from ..._context import get_context
from ..._recording.allowlist import ALLOW_ALL, Allowlist
from ..._recording.channel import Channel, Interaction, MatchedWrite, Target, Write
from ..._values.paths import declare_field_names
from ..._values.tree import Deferred
from .content import describe_content

declare_field_names(["action", "files", "mode", "name", "permissions", "storage"])


def _describe_change(path: str, state: dict[str, Any]) -> Write:
    action = "write" if "content" in state else "mkdir" if state else "delete"
    change: dict[str, object] = {"action": action, "name": path}
    if "content" in state:
        change["content"] = describe_content(state["content"])
    if "permissions" in state:
        change["permissions"] = oct(state["permissions"])
    return Write(("files",), change, part=("", path), sort_key=path)


class LocalStorageNames(set[str]):
    """The storages that a shadow reads through its private copies of the changed files."""


class _FileChannel(Channel):
    name = "files"

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        match action := request["action"]:
            case "initial" | "listing":
                return []
            case "final":
                return [_describe_change(*item) for item in request["states"].items()]
            case "save":
                change = request | {"content": describe_content(request["content"])}
            case "write":  # the function appends to `chunks` after this call
                content = Deferred(lambda: describe_content(b"".join(request["chunks"])))
                change = {key: request[key] for key in request if key != "chunks"}
                change["content"] = content
            case "delete":
                change = request
            case _:
                return None
        part = request["storage"], request["name"]
        return [Write(("files",), change, (action, *part), part, sort_key=" ".join(part))]

    def is_affected_by(self, request: Any, target: Target) -> bool:
        if target[:2] != ("files", request["storage"]):
            return False
        return request["action"] == "listdir" or target[2].startswith(request["name"])

    def is_isolated(self, read: Interaction) -> bool:
        shadow = get_context().shadow
        return shadow is not None and read.request["storage"] in shadow.get_state(LocalStorageNames)

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        """A storage never overwrites a file, so each shadow's real `save` would leave an orphan."""
        return allowlist is ALLOW_ALL

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        if matches and matches[0]:
            return matches[0].interaction.response
        return request["name"] if request["action"] == "save" else None


FILES = _FileChannel()
