"""Which tools a request offers, and the grammar of calls that it forces."""

import json
from typing import Any, NamedTuple

from anyshard.chat.grammars import json_rule
from anyshard.server.bodies import ChatBody, Function
from anyshard.server.errors import ApiError

MAX_FORCED_CALLS = 16  # a small model may go on calling without end
BEFORE_NAME, BEFORE_ARGUMENTS = '{"name": ', ', "arguments": '


class Tools(NamedTuple):
    offered: list[Function]  # to the model, in its prompt
    forced: list[Function]  # one of which it must call. With none, it may choose.
    allows_several: bool

    def for_template(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": each.model_dump(exclude={"strict"})} for each in self.offered]

    def grammar(self) -> str | None:
        """Forced calls are a JSON list of names and arguments, whatever the model's own syntax."""
        if not self.forced:
            return None
        more = f'(", " call){{0,{MAX_FORCED_CALLS - 1}}}' if self.allows_several else ""
        calls = "\n  | ".join(map(_call_rule, self.forced))
        return f'start: "[" call {more} "]"\ncall: {calls}'


def _call_rule(function: Function) -> str:
    """The grammar of one call. The schema stays a rule of its own, so that its references keep their root."""
    if function.parameters.get("type", "object") != "object":
        raise ApiError(400, f"the parameters of {function.name!r} must have the type object", param="tools")
    opening = BEFORE_NAME + json.dumps(function.name) + BEFORE_ARGUMENTS
    return f'{json.dumps(opening)} {json_rule({"type": "object"} | function.parameters)} "}}"'


def tools_of(body: ChatBody) -> Tools:
    functions = [tool.function for tool in body.tools]
    if len({each.name for each in functions}) < len(functions):
        raise ApiError(400, "two tools have the same name", param="tools")
    match body.tool_choice:
        case "none":
            return Tools([], [], allows_several=False)
        case "auto":
            return Tools(functions, [], body.parallel_tool_calls)
        case "required" if functions:
            return Tools(functions, functions, body.parallel_tool_calls)
        case {"type": "function"} as named:
            return Tools(functions, _find_functions([named], functions), allows_several=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [*allowed]}}:
            return Tools(_find_functions(allowed, functions), [], body.parallel_tool_calls)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [*allowed]}} if allowed:
            return Tools(functions, _find_functions(allowed, functions), body.parallel_tool_calls)
    message = 'tool_choice must be "none", "auto", a named function, allowed_tools, or "required" with some tools'
    raise ApiError(400, message, param="tool_choice")


def _find_functions(references: list[Any], functions: list[Function]) -> list[Function]:
    """The functions that a tool_choice names."""
    known, names = {each.name for each in functions}, set()
    for reference in references:
        match reference:
            case {"type": "function", "function": {"name": str(name)}} if name in known:
                names.add(name)
            case _:
                raise ApiError(400, f"tool_choice has {reference}, which is not in tools", param="tool_choice")
    return [each for each in functions if each.name in names]
