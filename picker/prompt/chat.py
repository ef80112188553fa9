"""A chat request as the text that vLLM tokenizes. vLLM rebuilds messages and tools before the template
sees them, and every difference here would be a cache miss from that token on."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from picker.prompt.template import ChatTemplate, TemplateError

Json = dict[str, Any]
# Media is never fetched or decoded. It goes through the template as a digest between two noncharacters.
MEDIA_MARK = re.compile("\ufdd0([0-9a-f]{16})\ufdd1")
BILLING_LINE = "x-anthropic-billing-header"
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_CONTINUE_MARK = "\ufdd2continue\ufdd2"


def media_mark(part: Json) -> str:
    return f"\ufdd0{xxh3_64_hexdigest(msgspec.json.encode(part, order='sorted'))}\ufdd1"


def has_media(body: Json) -> bool:
    return any(
        isinstance(part, dict) and part.get("type") not in _TEXT_FIELDS
        for message in body["messages"]
        if isinstance(content := message.get("content"), list)
        for part in content
    )


def template_options(body: Json) -> Json:
    """The variables that a request sets for its template."""
    options = {k: v for k, v in (body.get("chat_template_kwargs") or {}).items() if v not in (None, "auto")}
    if (effort := body.get("reasoning_effort")) is not None:
        options["reasoning_effort"] = effort
        options.setdefault("enable_thinking", effort != "none")
    if body.get("documents") is not None:
        options["documents"] = body["documents"]
    return options


def render(template: ChatTemplate, special_tokens: Mapping[str, str], body: Json) -> str:
    messages = conversation(body["messages"], template.wants_parts)
    if not template.knows_developer and any(message["role"] == "developer" for message in messages):
        messages = _developer_as_system(messages)
    continuing = body.get("continue_final_message")
    if continuing:
        _mark_end(messages[-1])
    text = template.render(
        {
            **special_tokens,
            "tools": tools(body),
            "documents": None,
            **template_options(body),
            "messages": messages,
            "add_generation_prompt": body.get("add_generation_prompt", True),
        }
    )
    if not continuing:
        return text
    text, found, rest = text.rpartition(_CONTINUE_MARK)
    if not found:
        raise TemplateError("the chat template drops the message that is to be continued")
    # A template that trimmed our trailing space would have trimmed the message's own too.
    return text if rest.startswith(" ") else text.rstrip()


def tools(body: Json) -> list[Json] | None:
    if body.get("tools") is None:
        return None
    rebuilt = []
    for tool in body["tools"]:
        given = tool["function"]
        function = {key: given.get(key) for key in ("name", "description", "parameters")}
        function |= {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
        rebuilt.append({"type": "function", "function": function})
    return rebuilt


def conversation(messages: list[Json], wants_parts: bool) -> list[Json]:
    # Nearly every message of a long chat is a role and a string, which vLLM passes on as they are.
    plain = () if wants_parts else ("user", "assistant")
    return [
        {"role": m["role"], "content": m["content"]}
        if len(m) == 2 and m["role"] in plain and type(m.get("content")) is str
        else _message(m, wants_parts)
        for m in messages
    ]


def _message(given: Json, wants_parts: bool) -> Json:
    role = given["role"]
    texts = _texts(given.get("content"), role)
    content: str | list[Json]
    if not wants_parts:
        # In this format vLLM puts the media's placeholders before the text.
        content = "\n".join(sorted(filter(None, texts), key=lambda text: not MEDIA_MARK.match(text)))
    elif role == "tool":
        content = "\n".join(texts)
    else:
        content = [{"type": "text", "text": text} for text in texts]
    message: Json = {"role": role, "content": content}
    if role == "assistant":
        if given.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in given["tool_calls"]]
        reasoning = (
            given["reasoning"] if given.get("reasoning") is not None else given.get("reasoning_content")
        )
        if reasoning is not None:
            message["reasoning"] = message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    message |= {key: given[key] for key in ("name", "task") if isinstance(given.get(key), str)}
    if role == "developer":
        message["tools"] = given.get("tools")
    return message


def _texts(content: str | list[Any] | None, role: str) -> list[str]:
    texts = []
    for part in [content] if isinstance(content, str) else content or ():
        if isinstance(part, str):
            text = part
        elif (field := _TEXT_FIELDS.get(part.get("type"))) is None:
            text = media_mark(part)
        elif (text := part.get(field)) is None:
            continue
        if role == "system" and text.startswith(BILLING_LINE):
            text = text.partition("\n")[2]
            if not text:
                continue
        texts.append(text)
    return texts


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = {**call["function"], "arguments": arguments if isinstance(arguments, dict) else {}}
    return {**call, "function": function}


def _developer_as_system(messages: list[Json]) -> list[Json]:
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    contents = [m["content"] for m in messages if m["role"] == "system"]
    texts = [c if isinstance(c, str) else "\n".join(part["text"] for part in c) for c in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(m for m in messages if m["role"] != "system")]


def _mark_end(message: Json) -> None:
    holder, field = (
        (message, "content") if isinstance(message["content"], str) else (message["content"][-1], "text")
    )
    holder[field] += _CONTINUE_MARK + " "
