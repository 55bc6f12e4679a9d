"""From a JSON value to a conversation: OpenAI's and Anthropic's logs, ShareGPT, LLaMA-Factory, MT-bench
and Ollama."""

import json
from collections import Counter
from typing import Any

from pydantic import ValidationError

from kvlens.errors import InputError, describe_invalid
from kvlens.inputs.conversation import MOST_MESSAGES, Call, Conversation, Message, Role, Tool
from kvlens.inputs.textfiles import normalize_line_ends

_MESSAGE_FIELDS = ("messages", "conversations", "conversation", "turns", "prompt", "input")
_SYSTEM_FIELDS = ("system", "system_prompt", "instructions")
_REPLY_FIELDS = ("response", "completion", "output")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        ("role" in value and ("content" in value or "tool_calls" in value))
        or ("from" in value and "value" in value)
    )


def is_chat(value: Any) -> bool:
    fields = _fields(value)
    return _turns(fields) is not None or (
        isinstance(fields.get("prompt"), str) and any(fields.get(name) for name in (*_SYSTEM_FIELDS, "tools"))
    )


def read_chat(value: Any, left_out: Counter[str]) -> Conversation:
    """`left_out` counts, by kind, what a text model cannot be given."""
    fields, dropped = _fields(value), Counter[str]()
    try:
        conversation = _conversation(fields, dropped)
        conversation.model_dump_json()  # fails on half of a surrogate pair, which JSON can spell
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from error
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError("it holds something that is not text") from error
    left_out.update(dropped)
    return conversation


def _fields(value: Any) -> dict[str, Any]:
    """A request's own fields, also from inside the line of a log or a batch."""
    if not isinstance(value, dict):
        return {"messages": value} if isinstance(value, list) else {}
    fields = {name.strip().casefold(): each for name, each in value.items()}
    inner = [fields[name] for name in ("request", "body") if isinstance(fields.get(name), dict)]
    return fields | inner[0] if inner else fields


def _turns(fields: dict[str, Any]) -> list[Any] | None:
    return next((fields[name] for name in _MESSAGE_FIELDS if isinstance(fields.get(name), list)), None)


def _conversation(fields: dict[str, Any], left_out: Counter[str]) -> Conversation:
    turns, follow_ups = _turns(fields), []
    if turns is None:
        turns = [fields.get("prompt")]
    if len(turns) > MOST_MESSAGES:
        raise InputError(f"it has over {MOST_MESSAGES:,} messages")
    if turns and all(isinstance(turn, str) for turn in turns):  # only the user's side
        turns, follow_ups = [{"role": "user", "content": turns[0]}], turns[1:]
    system = [{"role": "system", "content": fields[name]} for name in _SYSTEM_FIELDS if fields.get(name)]
    if system and turns and turns[0] == system[0]:
        system = []
    messages = [each for turn in (*system, *turns) for each in _messages(turn, left_out)]
    if messages and messages[-1].role != "assistant" and not follow_ups:
        messages += _logged_reply(fields, left_out)
    if not any(message.role == "user" and message.content.strip() for message in messages):
        raise InputError("it has no text from a user")
    if isinstance(fields.get("images"), list):
        left_out.update(["image"] * len(fields["images"]))
    tools = _decoded(fields.get("tools") or fields.get("functions") or [])
    return Conversation(messages=messages, tools=list(map(_tool, _listed(tools))), follow_ups=follow_ups)


def _logged_reply(fields: dict[str, Any], left_out: Counter[str]) -> list[Message]:
    reply = next((fields[name] for name in _REPLY_FIELDS if fields.get(name)), fields)
    match reply.get("body", reply) if isinstance(reply, dict) else reply:
        case {"choices": [{"message": message}, *_]} | {"message": dict(message)} | [dict(message)]:
            return _messages(message, left_out)
        case {"role": "assistant"} as message:
            return _messages(message, left_out)
        case str(content):
            return _messages({"role": "assistant", "content": content}, left_out)
    return []


def _messages(turn: Any, left_out: Counter[str]) -> list[Message]:
    """One, unless the turn holds tools' results among its parts."""
    if not isinstance(turn, dict):
        raise InputError("one of its messages is not an object with a role and a content")
    speaker = str(turn.get("role", turn.get("from", ""))).strip().casefold()
    if speaker not in _ROLES:
        raise InputError(f"the role {speaker[:30]!r} is none of system, user, assistant and tool")
    content = turn.get("content", turn.get("value"))
    calls = _listed(turn.get("tool_calls") or turn.get("function_call"))
    if speaker == "function_call":
        content, calls = None, _listed(_decoded(content))
    elif _ROLES[speaker] == "tool" and not _is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    texts, results = [], []
    for part in _listed(content):
        match part:
            case str(text) | {"text": str(text)} | {"type": "text", "value": str(text)}:
                texts.append(normalize_line_ends(text))
            case {"type": "tool_use"}:
                calls.append(part)
            case {"type": "tool_call" | "tool_calls", "value": value}:
                calls += _listed(_decoded(value))
            case {"type": "tool_result"}:
                result = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
                results += _messages(result | {"content": part.get("content")}, left_out)
            case {"type": str(kind)}:
                left_out["image" if "image" in kind else f"{kind[:20]!r} part"] += 1
            case _:
                raise InputError("a message's content is neither text nor a list of parts")
    left_out.update(["image"] * len(_listed(turn.get("images"))))
    if turn.get("reasoning_content") or turn.get("thinking"):
        left_out["'reasoning' part"] += 1
    message = Message(
        role=_ROLES[speaker],
        content="\n".join(texts),
        calls=list(map(_call, calls)),
        call_id=str(turn.get("tool_call_id") or ""),
    )
    return results if results and not texts else [*results, message]


def _is_text_or_parts(content: Any) -> bool:
    return all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in _listed(content)
    )


def _call(call: Any) -> Call:
    function = _tool(call)
    arguments = next(
        (function[name] for name in ("arguments", "input", "parameters") if name in function), {}
    )
    return Call(name=str(function["name"]), arguments=_decoded(arguments), id=str(call.get("id") or ""))


def _tool(tool: Any) -> Tool:
    match tool:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            return dict(function)
    raise InputError("a tool or a call to one has no name")


def _decoded(value: Any) -> Any:
    """Arguments and tools are often JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]
